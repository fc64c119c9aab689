"""The program that opens documents, images and workbooks. A library that crashes or hangs ends only it.

It is run by its path and imports nothing of Stokehold's, so that it starts quickly.
A request is two messages on its socket: a JSON object, then the file. The reply is one JSON object.
The request's action is a function here, or `module:function` of a module beside this one.
"""

import io
import json
import logging
import os
import resource
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from typing import Any

import pybase64

MAX_CHARACTERS = 2**25  # of one document's text
MAX_PIXELS = 100_000_000
IMAGE_SIDE = 2048  # pixels; a larger image is scaled down to this
PAGE_DPI = 144

_POINTS_PER_INCH = 72
_REPLY_BYTES = 2**23  # of page images, after which the rest wait for another request
_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"  # how Office saves a file with a password, and its old formats
_EXIF_ORIENTATION = 0x0112
_TIFF_SUBFILE_TYPE, _IS_THUMBNAIL = 254, 1


class Refused(Exception):
    """Its message is for the user."""


def read_document(file: bytes, format: str, encoding: str) -> dict[str, Any]:
    """The text of each page, of which only a PDF has several, and a count of the objects that have none."""
    objects = 0
    if format == "pdf":
        with _open_pdf(file) as pdf:
            pages, objects = resolve_name("visible_text.pdf:pdf_pages")(pdf), pdf.count_attachments()
    elif format == "word":
        if file.startswith(_OLE_SIGNATURE):
            raise Refused("it has a password, or is an old .doc file: save it as a .docx with no password")
        text, objects = resolve_name("visible_text.word:word_text")(file)
        pages = [text]
    elif format == "html":
        from w3lib.encoding import html_body_declared_encoding, read_bom

        declared = read_bom(file)[0] or html_body_declared_encoding(file)
        pages = [resolve_name("visible_text.html:html_text")(_decoded(file, declared or encoding))]
    else:
        pages = [_decoded(file, encoding)]
    if sum(map(len, pages)) > MAX_CHARACTERS:
        raise Refused(f"its text is over the limit of {MAX_CHARACTERS:,} characters: split it")
    return {"pages": pages, "objects": objects}


def _decoded(file: bytes, encoding: str) -> str:
    try:
        text = file.decode(encoding).removeprefix("\ufeff")
        if "\0" not in text:
            return text
    except UnicodeError:
        pass
    raise Refused(f"the text is not {encoding.upper()}: save the file as UTF-8, or name its encoding")


def _open_pdf(file: bytes) -> Any:
    import pypdfium2

    try:
        pdf = pypdfium2.PdfDocument(file)
    except pypdfium2.PdfiumError as error:
        if error.err_code == pypdfium2.raw.FPDF_ERR_PASSWORD:
            raise Refused("it has a password: save it without one") from None
        raise
    if pdf.get_formtype() == pypdfium2.raw.FORMTYPE_XFA_FULL:  # its one page says "Please wait..."
        raise Refused("it is an XFA form, which only Adobe's programs show: print it to a new PDF")
    pdf.init_forms()
    return closing(pdf)


def render_pages(file: bytes, first: int) -> dict[str, Any]:
    def draw(index: int) -> dict[str, Any]:
        with closing(pdf[index]) as page:
            scale = min(PAGE_DPI / _POINTS_PER_INCH, IMAGE_SIDE / max(page.get_size()))
            return {"url": _encoded(page.render(scale=scale).to_pil(), "PNG")}

    with _open_pdf(file) as pdf:
        return _drawn(draw, range(len(pdf)), first)


def _drawn(draw: Callable[[int], Any], pages: Sequence[int], first: int) -> dict[str, Any]:
    """Pages from the index `first`, as many as fill a reply, and the count of all. Each fails alone."""
    answers, size = [], 0
    for page in pages[first:]:
        answers.append(answer := _answer(draw, page))
        size += len(answer.get("value", {}).get("url", ""))
        if size >= _REPLY_BYTES:
            break
    return {"pages": answers, "count": len(pages)}


def read_image(file: bytes, first: int) -> dict[str, Any]:
    """Only a TIFF has several pages."""
    from PIL import Image, ImageSequence, UnidentifiedImageError

    Image.MAX_IMAGE_PIXELS = None  # checked below, with a plainer message
    try:
        image = Image.open(io.BytesIO(file), formats=("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"))
    except UnidentifiedImageError:
        raise Refused("it is not a PNG, JPEG, WebP, GIF, BMP or TIFF image") from None
    pages = [0]
    if image.format == "TIFF":
        kinds = (frame.getexif().get(_TIFF_SUBFILE_TYPE, 0) for frame in ImageSequence.Iterator(image))
        pages = [number for number, kind in enumerate(kinds) if not kind & _IS_THUMBNAIL] or pages
    return _drawn(partial(_frame, file, image), pages, first)


def _frame(file: bytes, image: Any, number: int) -> dict[str, Any]:
    image.seek(number)
    if image.width * image.height > MAX_PIXELS:
        raise Refused(f"it is over the limit of {MAX_PIXELS:,} pixels")
    if image.mode in ("I", "F"):
        raise Refused("it has 32-bit pixels, which have no set range: save it with 8 or 16 bits")
    is_animated = image.format in ("GIF", "PNG", "WEBP") and image.is_animated
    image.load()  # which finds a file that is cut short
    is_large = max(image.size) > IMAGE_SIDE
    is_plain = image.mode in ("RGB", "L") and not image.has_transparency_data
    is_upright = image.getexif().get(_EXIF_ORIENTATION, 1) == 1
    if image.format in ("PNG", "JPEG") and is_plain and is_upright and not is_large:
        url = _data_url(file, image.format)
    else:
        url = _encoded(_as_shown(image), "JPEG" if image.format in ("JPEG", "MPO") else "PNG")
    return {"url": url, "scaled": is_large, "animated": is_animated}


def _as_shown(image: Any) -> Any:
    from PIL import Image, ImageOps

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


_ACTIONS: dict[str, Callable[..., Any]] = {
    action.__name__: action for action in (read_document, read_image, render_pages)
}


def _answer(action: Callable[..., Any], *arguments: Any, **named: Any) -> dict[str, Any]:
    try:
        return {"value": action(*arguments, **named)}
    except (Refused, PermissionError, OverflowError) as error:  # the last two, from the modules beside
        return {"error": str(error)}
    except MemoryError:
        raise  # the process ends, and a fresh one takes the next file
    except Exception as error:
        return {"error": f"it is damaged, or not of the kind that its ending says ({str(error)[:200]})"}


def serve(connection: Connection, memory_bytes: int) -> None:
    logging.disable()
    sys.path.append(os.path.dirname(__file__))
    sys.setrecursionlimit(10_000)  # HTML is nested up to 512 deep
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        hard_limit = resource.getrlimit(resource.RLIMIT_DATA)[1]
        limit = memory_bytes if hard_limit == resource.RLIM_INFINITY else min(memory_bytes, hard_limit)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    while True:
        try:
            request, file = json.loads(connection.recv_bytes()), connection.recv_bytes()
        except EOFError:
            return
        # With no handler, the alarm ends the process even inside native code, and even if the run has gone.
        signal.alarm(request["seconds"])
        action = _ACTIONS.get(request["action"]) or resolve_name(request["action"])
        reply = _answer(action, file, **request["arguments"])
        signal.alarm(0)
        connection.send_bytes(json.dumps(reply, ensure_ascii=False).encode(errors="replace"))
        del file, reply


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
