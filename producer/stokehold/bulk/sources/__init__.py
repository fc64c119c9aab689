"""A run's input as batches of rows. A row that cannot be read keeps its place, with the reason."""

from stokehold.bulk.sources.file import Reading
from stokehold.bulk.sources.formats import kind_named_by
from stokehold.bulk.sources.lines import jsonl_cells
from stokehold.bulk.sources.source import Source

__all__ = ["Reading", "Source", "jsonl_cells", "kind_named_by"]
