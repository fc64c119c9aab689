"""A document's text. Each format's library is loaded when its first file comes."""

from contextlib import suppress
from pkgutil import resolve_name

from . import UnreadableFile

MAX_CHARACTERS = 2**25


def read_document(content: bytes, format: str, encoding: str) -> tuple[list[str], int]:
    """The text of each page, of which only a PDF has several, and a count of the objects that have none."""
    if format == "prose":
        pages, objects = [decoded(content, encoding)], 0
    elif format == "html":
        pages, objects = [resolve_name(f"{__package__}.html:read_html")(content, encoding)], 0
    else:
        pages, objects = resolve_name(f"{__package__}.{format}:read_{format}")(content)
    if sum(map(len, pages)) > MAX_CHARACTERS:
        raise UnreadableFile(f"its text is over the limit of {MAX_CHARACTERS:,} characters: split it")
    return pages, objects


def decoded(content: bytes, encoding: str) -> str:
    """A NUL is not text: with NULs, UTF-16 and many binary files would pass for UTF-8."""
    with suppress(UnicodeError):
        if "\0" not in (text := content.decode(encoding)):
            return text.removeprefix("\ufeff")
    raise UnreadableFile(f"the text is not {encoding.upper()}: save the file as UTF-8, or name its encoding")
