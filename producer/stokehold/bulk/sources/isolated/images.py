"""Images and a PDF's pages as a vision model gets them: upright, on white, and of a bounded size."""

import io
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import pybase64
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError
from PIL.ExifTags import Base

from . import UnreadableFile, attempt

MAX_PIXELS = 100_000_000
IMAGE_SIDE = 2048  # pixels; a larger image is scaled down to this
PAGE_DPI = 144

_POINTS_PER_INCH = 72
_REPLY_BYTES = 2**23  # of page images, after which the rest wait for another request
_IS_THUMBNAIL = 1  # a flag of a TIFF's page

Image.MAX_IMAGE_PIXELS = None  # checked here, with a plainer message


def render_pages(file: bytes, first: int) -> tuple[list[Any], int]:
    from .pdf import open_pdf  # which other images do not need

    def draw(index: int) -> dict[str, Any]:
        with closing(pdf[index]) as page:
            scale = min(PAGE_DPI / _POINTS_PER_INCH, IMAGE_SIDE / max(page.get_size()))
            return {"url": _encoded(page.render(scale=scale).to_pil(), "PNG")}

    with open_pdf(file) as pdf:
        return _drawn(draw, range(len(pdf)), first)


def _drawn(draw: Callable[[int], Any], pages: Sequence[int], first: int) -> tuple[list[Any], int]:
    """Pages from the index `first`, as many as fill a reply, and the count of all. Each fails alone."""
    answers, size = [], 0
    for page in pages[first:]:
        answer = attempt(draw, page)
        answers.append(answer.get("value", answer))
        size += len(answers[-1].get("url", ""))
        if size >= _REPLY_BYTES:
            break
    return answers, len(pages)


def read_image(file: bytes, first: int) -> tuple[list[Any], int]:
    """Only a TIFF has several pages."""
    try:
        image = Image.open(io.BytesIO(file), formats=("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"))
    except UnidentifiedImageError:
        raise UnreadableFile("it is not a PNG, JPEG, WebP, GIF, BMP or TIFF image") from None
    pages = [0]
    if image.format == "TIFF":
        kinds = (frame.getexif().get(Base.NewSubfileType, 0) for frame in ImageSequence.Iterator(image))
        pages = [number for number, kind in enumerate(kinds) if not kind & _IS_THUMBNAIL] or pages
    return _drawn(partial(_frame, file, image), pages, first)


def _frame(file: bytes, image: Any, number: int) -> dict[str, Any]:
    image.seek(number)
    if image.width * image.height > MAX_PIXELS:
        raise UnreadableFile(f"it is over the limit of {MAX_PIXELS:,} pixels")
    if image.mode in ("I", "F"):
        raise UnreadableFile("it has 32-bit pixels, which have no set range: save it with 8 or 16 bits")
    is_animated = image.format in ("GIF", "PNG", "WEBP") and image.is_animated
    image.load()  # which finds a file that is cut short
    is_large = max(image.size) > IMAGE_SIDE
    is_plain = image.mode in ("RGB", "L") and not image.has_transparency_data
    is_upright = image.getexif().get(Base.Orientation, 1) == 1
    if image.format in ("PNG", "JPEG") and is_plain and is_upright and not is_large:
        url = _data_url(file, image.format)
    else:
        url = _encoded(_as_shown(image), "JPEG" if image.format in ("JPEG", "MPO") else "PNG")
    changes = {
        f"scaled down to {IMAGE_SIDE} pixels on the longer side": is_large,
        "only the first frame was read": is_animated,
    }
    return {"url": url, "changes": [change for change, was_made in changes.items() if was_made]}


def _as_shown(image: Any) -> Any:
    shown = ImageOps.exif_transpose(image)
    if shown.mode.startswith("I;16"):  # Pillow would clip its values, where they must be scaled
        shown = shown.point(lambda value: value / 257).convert("L")
    if shown.has_transparency_data:
        shown = Image.alpha_composite(Image.new("RGBA", shown.size, "white"), shown.convert("RGBA"))
    shown = shown.convert("RGB")
    across, down = image.info.get("dpi", (1, 1))
    if image.mode == "1" and 0 < down < across < 3 * down:  # a fax's pixels are not square
        shown = shown.resize((shown.width, round(shown.height * across / down)))
    shown.thumbnail((IMAGE_SIDE, IMAGE_SIDE))
    return shown


def _encoded(image: Any, format: str) -> str:
    file = io.BytesIO()
    image.save(file, format, quality=95, compress_level=1)
    return _data_url(file.getvalue(), format)


def _data_url(file: bytes, format: str) -> str:
    return f"data:image/{format.lower()};base64,{pybase64.b64encode_as_string(file)}"
