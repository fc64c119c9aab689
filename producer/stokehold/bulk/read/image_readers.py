"""Images for a vision model, from files, PDF pages or a column, and GeoTIFFs for TerraTorch's plugin."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import pyarrow as pa
import pybase64
from more_itertools import constrained_batches

from stokehold.bulk.read.chunks import CHUNK_BYTES, Chunk, find
from stokehold.bulk.read.document_reader import PAGE
from stokehold.bulk.read.extract import IMAGE_SIDE
from stokehold.bulk.read.extractors import UnreadableFile, content_of, extracted
from stokehold.bulk.read.prompts import IMAGE_URL
from stokehold.bulk.read.read_ahead import map_ahead
from stokehold.bulk.read.readers import Reader
from stokehold.bulk.read.sources import Source
from stokehold_core.extras import require_modules
from stokehold_core.jobs.errors import InvalidRequest
from stokehold_core.jobs.validation import unknown

MAX_GEOTIFF_BYTES = 47 * 2**20  # in base64, this fills a job

_CHANGES = {
    "scaled": f"scaled down to {IMAGE_SIDE} pixels on the longer side",
    "animated": "only the first frame was read",
}


class ImageReader(Reader):
    """An image file is one row, and so is each page of a PDF or a TIFF."""

    schema = pa.schema([pa.field(IMAGE_URL, pa.string()), PAGE])

    def __init__(self, source: Source) -> None:
        self.name, self._source = source.name, source
        self._is_pdf = source.format == "pages"
        self.columns = [IMAGE_URL, PAGE.name]
        self.rows = None if self._is_pdf or ".tif" in source.name.lower() else 1
        self._changes: dict[str, None] = {}

    def chunks(self, columns: list[str]) -> Iterator[Chunk]:
        action, done, count = "render_pages" if self._is_pdf else "read_image", 0, 1
        while done < count:
            try:
                read = extracted(action, content_of(self._source), first=done)
            except UnreadableFile as error:
                yield Chunk([{}], {0: f"from page {done + 1}: {error}" if done else str(error)})
                return
            count, chunk = read["count"], Chunk([])
            for index, page in enumerate(read["pages"]):
                image, done = page.get("value", {}), done + 1
                number = done if self._is_pdf or count > 1 else None
                chunk.data.append({IMAGE_URL: image.get("url"), PAGE.name: number})
                self._changes |= dict.fromkeys(_changes(image))
                if not image:
                    chunk.unreadable[index] = page["error"]
            yield chunk

    def notes(self) -> list[str]:
        return [f"{self.name}: {change}" for change in self._changes]


class GeotiffReader(Reader):
    """The file goes as it is. The worker checks and decodes it."""

    schema = pa.schema([pa.field("data", pa.string())])

    def __init__(self, source: Source) -> None:
        self.name, self._source = source.name, source
        self.columns, self.rows = ["data"], 1

    def chunks(self, columns: list[str]) -> Iterator[Chunk]:
        try:
            encoded = pybase64.b64encode_as_string(content_of(self._source, MAX_GEOTIFF_BYTES))
        except UnreadableFile as error:
            yield Chunk([{}], {0: str(error)})
        else:
            yield Chunk([{"data": {"data": encoded, "data_format": "b64_json"}}])


class _Decoded(NamedTuple):
    chunk: Chunk
    row: int
    url: str | None = None
    changes: Sequence[str] = ()
    error: str | None = None

    def size(self) -> int:
        return len(self.url or "")


class ImageColumnReader(Reader):
    """A table whose column holds image files' bytes, Hugging Face images, or URLs for the worker to open."""

    def __init__(self, reader: Reader, column: str) -> None:
        require_modules("PIL")
        if reader.columns and not find(column, reader.columns):
            raise InvalidRequest(f"{reader.name}: {unknown('column', column, map(str, reader.columns))}")
        self._reader, self._column = reader, column
        self.name, self.rows, self.schema = reader.name, reader.rows, reader.schema
        self.columns = [*reader.columns, IMAGE_URL] if reader.columns else []
        self._changed: Counter[str] = Counter()

    def chunks(self, columns: list[str]) -> Iterator[Chunk]:
        chunks = self._reader.chunks([*columns, self._column])
        cells = ((chunk, index, value) for chunk in chunks for index, value in enumerate(self._values(chunk)))
        for _, group in groupby(map_ahead(self._decode, cells), lambda decoded: id(decoded.chunk)):
            for some in constrained_batches(group, CHUNK_BYTES, get_len=_Decoded.size, strict=False):
                self._changed.update(change for decoded in some for change in decoded.changes)
                part = some[0].chunk.part(some[0].row, len(some))
                for index, decoded in enumerate(some):
                    if decoded.error:
                        part.unreadable.setdefault(index, f"{self._column}: {decoded.error}")
                yield _with_urls(part, [decoded.url for decoded in some])

    def preview(self, columns: list[str]) -> Iterator[Chunk]:
        return self._reader.preview(columns)

    def notes(self) -> list[str]:
        own = [f"{self.name}: {count:,} of its images: {change}" for change, count in self._changed.items()]
        return self._reader.notes() + own

    def _values(self, chunk: Chunk) -> list[Any]:
        array = chunk.array(self._column)
        return chunk.values(self._column) if array is None else list(array.to_pylist())

    def _decode(self, cell: tuple[Chunk, int, Any]) -> _Decoded:
        chunk, index, value = cell
        if isinstance(value, dict):
            value = value.get("bytes") or value.get("path")
        if isinstance(value, str) and (value.startswith("data:") or "://" in value):
            return _Decoded(chunk, index, value)
        if not (isinstance(value, bytes) and value):
            return _Decoded(chunk, index, error="it holds neither an image's bytes nor a URL")
        try:
            read = extracted("read_image", value, first=0)
        except UnreadableFile as error:
            return _Decoded(chunk, index, error=str(error))
        page = read["pages"][0]
        if read["count"] > 1:
            return _Decoded(chunk, index, error="it is a TIFF of several pages: give such files to --images")
        image = page.get("value", {})
        return _Decoded(chunk, index, image.get("url"), _changes(image), page.get("error"))


def _with_urls(chunk: Chunk, urls: list[str | None]) -> Chunk:
    if isinstance(chunk.data, list):
        data = [record | {IMAGE_URL: url} for record, url in zip(chunk.data, urls, strict=True)]
    else:
        data = chunk.data.append_column(IMAGE_URL, pa.array(urls, pa.large_string()))
    return Chunk(data, chunk.unreadable, chunk.lines)


def _changes(image: dict[str, Any]) -> list[str]:
    return [said for change, said in _CHANGES.items() if image.get(change)]
