"""The back end that runs a model with its own library: sentence-transformers, or transformers beneath it."""
