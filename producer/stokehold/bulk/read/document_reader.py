"""A Markdown, HTML, PDF, Word or text file is one row, with its text in the column `text`."""

from collections.abc import Iterator
from itertools import accumulate

import pyarrow as pa

from stokehold.bulk.read.chunks import Chunk
from stokehold.bulk.read.extractors import UnreadableFile, content_of, extracted
from stokehold.bulk.read.readers import Reader
from stokehold.bulk.read.sources import Source

PAGE = pa.field("page", pa.int64())

_BETWEEN_PAGES = "\n\n"
_LISTED_PAGES = 10


class DocumentReader(Reader):
    schema = pa.schema([pa.field("text", pa.string()), PAGE])

    def __init__(self, source: Source) -> None:
        self.name, self._source = source.name, source
        self.columns, self.rows = ["text", PAGE.name], 1
        self._notes: list[str] = []

    def chunks(self, columns: list[str]) -> Iterator[Chunk]:
        try:
            yield self._document()
        except UnreadableFile as error:
            yield Chunk([{}], {0: str(error)})

    def _document(self) -> Chunk:
        source, is_pdf = self._source, self._source.format == "pdf"
        read = extracted("read_document", content_of(source), format=source.format, encoding=source.encoding)
        pages = read["pages"]
        blank = [number for number, text in enumerate(pages, 1) if not text.strip()]
        if len(blank) == len(pages):
            advice = ": if the PDF is a scan, give its pages to a vision model with --images"
            raise UnreadableFile(f"it has no text{advice if is_pdf else ''}")
        losses = {
            "these pages have no text, and may be scans": _listed(blank),
            "pictures and attached files that were not read": read["objects"],
            "characters that have no known letter": is_pdf and sum(text.count("\ufffd") for text in pages),
        }
        self._notes = [f"{self.name}: {what}: {which}" for what, which in losses.items() if which]
        record = {"text": _BETWEEN_PAGES.join(pages), PAGE.name: 1 if is_pdf else None}
        starts = list(accumulate((len(text) + len(_BETWEEN_PAGES) for text in pages[:-1]), initial=0))
        return Chunk([record], page_starts=starts if is_pdf else None)

    def notes(self) -> list[str]:
        return self._notes


def _listed(pages: list[int]) -> str:
    more = f" and {len(pages) - _LISTED_PAGES} more" if len(pages) > _LISTED_PAGES else ""
    return ", ".join(map(str, pages[:_LISTED_PAGES])) + more
