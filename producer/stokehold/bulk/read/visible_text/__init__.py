"""The text that a reader of a document sees. These modules run in extract.py, and import only each other."""
