"""Models that take turns on a GPU."""
