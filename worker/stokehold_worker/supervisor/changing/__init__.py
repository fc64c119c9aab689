"""Takes a running fleet from one set of models to another, on every machine."""
