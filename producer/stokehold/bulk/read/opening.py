"""From files to their readers, and what the options for documents, images and chunks add to a run."""

from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

from stokehold.bulk.options import RunOptions
from stokehold.bulk.places import Place
from stokehold.bulk.read.chunked_reader import CHUNK_COLUMNS, ChunkedReader, ModelRoom, own_name
from stokehold.bulk.read.chunks import Chunk, find
from stokehold.bulk.read.document_reader import PAGE
from stokehold.bulk.read.extractors import UnreadableFile
from stokehold.bulk.read.formats import FORMATS, asking_for, format_of
from stokehold.bulk.read.image_readers import ImageColumnReader
from stokehold.bulk.read.readers import Reader, reading
from stokehold.bulk.read.sources import Source
from stokehold_core.extras import require_modules
from stokehold_core.jobs.errors import InvalidRequest

_SHAPE_THE_ROWS = {"documents", "images", "audio", "image_column", "chunk_tokens", "chunk_overlap"}
_DISTRIBUTIONS = {"PIL": "pillow", "anydoc": "firecrawl-anydoc"}  # by module, where the names differ


def with_named_kind(place: Place, options: RunOptions) -> RunOptions:
    if format_of(place.name, options) or place.fs.isdir(place.path):
        return options
    return asking_for(place.name, options)


def open_readers(sources: list[Source], options: RunOptions) -> list[Reader]:
    """The run is refused if every file is unreadable."""
    require_modules(*_modules_for(sources))
    readers: dict[str, Reader] = {}
    reasons: dict[str, str] = {}
    for source in sources:
        try:
            with reading(source.name):
                readers[source.name] = FORMATS[source.format].reader(source, options)
        except UnreadableFile as error:
            reasons[source.name] = str(error)
    columns = next((reader.columns for reader in readers.values() if reader.columns), None)
    for name, reason in reasons.items():
        if columns is None:
            raise InvalidRequest(f"{name}: {reason}")
        readers[name] = _UnreadableReader(name, reason, columns)
    return [readers[source.name] for source in sources]


class _UnreadableReader(Reader):
    """A table that cannot be opened is one failed row. It borrows the columns of one that can."""

    def __init__(self, name: str, reason: str, columns: list[str]) -> None:
        self.name, self._reason, self.columns, self.rows = name, reason, columns, 1

    def chunks(self, columns: list[str]) -> Iterator[Chunk]:
        yield Chunk([{}], {0: self._reason})


def with_images_or_chunks(readers: list[Reader], options: RunOptions, room: ModelRoom | None) -> list[Reader]:
    if options.image_column:
        return [ImageColumnReader(reader, options.image_column) for reader in readers]
    if options.chunk_tokens:
        return [ChunkedReader(reader, options, room) for reader in readers]
    return readers


def keeping_places(options: RunOptions, readers: list[Reader]) -> RunOptions:
    """A row's page and its chunk's offsets come through as kept columns do."""
    has_pages = options.documents or (options.images and options.task == "generate")
    keep = [PAGE.name] if has_pages else []
    if options.chunk_tokens:
        keep += CHUNK_COLUMNS
    if not keep:
        return options
    for name in options.keep:
        is_renamed = options.chunk_tokens and any(find(own_name(name), reader.columns) for reader in readers)
        keep.append(own_name(name) if is_renamed else name)
    return options.model_copy(update={"keep": tuple(dict.fromkeys(keep))})


def reading_settings(options: RunOptions) -> dict[str, Any]:
    """What else decides the rows. An unused option is left out, as it is in older checkpoints."""
    return options.model_dump(include=_SHAPE_THE_ROWS, exclude_defaults=True)


def reading_software(sources: list[Source]) -> dict[str, str]:
    """Another version of any of these may read other rows."""
    names = (_DISTRIBUTIONS.get(module, module) for module in ("stokehold", *_modules_for(sources)))
    return {name: version(name) for name in names}


def _modules_for(sources: list[Source]) -> list[str]:
    return sorted({module for source in sources for module in FORMATS[source.format].modules})
