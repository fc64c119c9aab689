"""Files that are read whole: documents, images, recordings and GeoTIFFs. And images in a table's column."""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import pyarrow as pa
from more_itertools import constrained_batches
from pybase64 import b64encode_as_string

from stokehold.bulk.cells import AUDIO_URL, BATCH_BYTES, IMAGE_URL, PAGE, Cells
from stokehold.bulk.child import map_ahead
from stokehold.bulk.sources.isolated import UnreadableFile
from stokehold.bulk.sources.reader import Reader, extracted
from stokehold_core.jobs.limits import MAX_RECORDING_BYTES

MAX_GEOTIFF_BYTES = 47 * 2**20  # in base64, this fills a job

_BETWEEN_PAGES = "\n\n"
_LISTED_PAGES = 10


class DocumentReader(Reader):
    """A Markdown, HTML, PDF, Word or text file is one row, with its text in the column `text`."""

    schema, rows = pa.schema([("text", pa.string()), PAGE]), 1

    def read(self, columns: list[str]) -> Iterator[Cells]:
        format, encoding, is_pdf = self.file.format, self.file.reading.encoding, self.file.format == "pdf"
        pages, objects = extracted("text:read_document", self.content(), format=format, encoding=encoding)
        blank = [str(number) for number, page in enumerate(pages, 1) if not page.strip()]
        if len(blank) == len(pages):
            advice = ": if the PDF is a scan, give its pages to a vision model with --images"
            raise UnreadableFile(f"it has no text{advice if is_pdf else ''}")
        more = f" and {len(blank) - _LISTED_PAGES} more" if len(blank) > _LISTED_PAGES else ""
        text = _BETWEEN_PAGES.join(pages)
        losses = {
            "these pages have no text, and may be scans": ", ".join(blank[:_LISTED_PAGES]) + more,
            "pictures and attached files that were not read": objects,
            "characters that have no known letter": text.count("\ufffd") if is_pdf else 0,
        }
        self.notes = {what: f"{what}: {which}" for what, which in losses.items() if which}
        starts = list(accumulate((len(page) + len(_BETWEEN_PAGES) for page in pages[:-1]), initial=0))
        yield Cells(
            [{"text": text, PAGE.name: 1 if is_pdf else None}], page_starts=starts if is_pdf else None
        )


class RecordingReader(Reader):
    """The file goes as it is. The worker checks and decodes it."""

    schema, rows = pa.schema([(AUDIO_URL, pa.string())]), 1

    def read(self, columns: list[str]) -> Iterator[Cells]:
        encoded = b64encode_as_string(self.content(MAX_RECORDING_BYTES))
        yield Cells([{AUDIO_URL: f"data:audio/*;base64,{encoded}"}])


class GeotiffReader(Reader):
    """The file goes as it is, in the form that TerraTorch's plugin takes."""

    schema, rows = pa.schema([("data", pa.string())]), 1

    def read(self, columns: list[str]) -> Iterator[Cells]:
        encoded = b64encode_as_string(self.content(MAX_GEOTIFF_BYTES))
        yield Cells([{"data": {"data": encoded, "data_format": "b64_json"}}])


class ImageReader(Reader):
    """An image file is one row, and so is each page of a PDF or a TIFF."""

    schema = pa.schema([(IMAGE_URL, pa.string()), PAGE])

    def open(self) -> None:
        self.rows = None if self.file.format == "pages" or ".tif" in self.name.lower() else 1

    def read(self, columns: list[str]) -> Iterator[Cells]:
        is_pdf, done, count = self.file.format == "pages", 0, 1
        action = "images:render_pages" if is_pdf else "images:read_image"
        while done < count:
            try:
                pages, count = extracted(action, self.content(), first=done)
            except UnreadableFile as error:
                raise UnreadableFile(f"from page {done + 1}: {error}" if done else error) from None
            records = [
                {IMAGE_URL: page.get("url"), PAGE.name: number if is_pdf or count > 1 else None}
                for number, page in enumerate(pages, done + 1)
            ]
            self.notes |= {change: change for page in pages for change in page.get("changes", ())}
            yield Cells(records, {at: page["error"] for at, page in enumerate(pages) if "error" in page})
            done += len(pages)


class _Image(NamedTuple):
    cells: Cells
    row: int
    page: dict[str, Any]  # its url and changes, or its error

    def size(self) -> int:
        return len(self.page.get("url", ""))


def with_images(batches: Iterator[Cells], column: str, notes: dict[str, str]) -> Iterator[Cells]:
    """From a column of image files' bytes, Hugging Face images, or URLs for the worker to open."""

    def values() -> Iterator[tuple[Cells, int, Any]]:
        for cells in batches:
            array = cells.array(column)
            own = cells.values(column) if array is None else array.to_pylist()
            yield from ((cells, row, value) for row, value in enumerate(own))

    changed: Counter[str] = Counter()
    images = map_ahead(lambda cell: _Image(cell[0], cell[1], _page_in(cell[2])), values())
    for _, of_batch in groupby(images, lambda image: id(image.cells)):
        for some in constrained_batches(of_batch, BATCH_BYTES, get_len=_Image.size, strict=False):
            cells, pages = some[0].cells.take([image.row for image in some]), [image.page for image in some]
            errors = {at: f"{column}: {page['error']}" for at, page in enumerate(pages) if "error" in page}
            cells.unreadable = errors | cells.unreadable
            changed.update(change for page in pages for change in page.get("changes", ()))
            notes |= {change: f"{count:,} of its images: {change}" for change, count in changed.items()}
            yield cells.with_columns({IMAGE_URL: [page.get("url") for page in pages]})


def _page_in(value: Any) -> Any:
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, str) and (value.startswith("data:") or "://" in value):
        return {"url": value}
    if not (isinstance(value, bytes) and value):
        return {"error": "it holds neither an image's bytes nor a URL"}
    try:
        pages, count = extracted("images:read_image", value, first=0)
    except UnreadableFile as error:
        return {"error": str(error)}
    return pages[0] if count == 1 else {"error": "it is a TIFF of several pages: give such files to --images"}
