"""PDFium reads a page's text. Each call to it costs, so only characters that may need a mark are measured."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from ctypes import c_double, c_float, c_uint, c_ushort
from itertools import groupby, pairwise
from typing import Any

import pypdfium2.raw as pdfium
from pypdfium2 import PdfDocument, PdfiumError

from . import UnreadableFile, marks

_Box = tuple[float, float, float, float]  # left, bottom, right and top, in points

_LINE_END_HYPHEN = "\ufffe"  # PDFium puts it for the hyphen and the line's end
_OTHER_LINE_END_HYPHENS = re.compile(r"[\u2010\xad](?<=\w.)\n(?=\w)")
_SPLIT_WORD = re.compile(r"(?<![\w-])([\w-]++)\ufffe([\w-]*)")
_STARTS_OF_COMPOUNDS = {"well", "self", "non", "half", "cross", "third", "long", "short", "high", "low"}
_FROM_A_DIGIT = re.compile(r"[0-9]\S*")
_NO_LETTER = re.compile("[\0-\x08\x0b\x0e-\x1f]")
_THICKEST_LINE, _WIDEST_CHARACTER = 3, 72  # points
_UNSEEN = pdfium.FPDF_ANNOT_FLAG_HIDDEN | pdfium.FPDF_ANNOT_FLAG_NOVIEW


def open_pdf(file: bytes) -> Any:
    try:
        pdf = PdfDocument(file)
    except PdfiumError as error:
        if error.err_code == pdfium.FPDF_ERR_PASSWORD:
            raise UnreadableFile("it has a password: save it without one") from None
        raise
    if pdf.get_formtype() == pdfium.FORMTYPE_XFA_FULL:  # its one page says "Please wait..."
        raise UnreadableFile("it is an XFA form, which only Adobe's programs show: print it to a new PDF")
    pdf.init_forms()
    return closing(pdf)


def read_pdf(file: bytes) -> tuple[list[str], int]:
    """Each page's text, and how many files are attached."""
    pages = []
    with open_pdf(file) as pdf:
        for page in pdf:
            with closing(page):
                pages.append(_Page(page).text())
        attachments = pdf.count_attachments()
    if not any(_LINE_END_HYPHEN in page for page in pages):
        return pages, attachments
    words = Counter(re.findall(r"[\w\ufffe-]+", " ".join(pages).lower()))
    rejoined = (_SPLIT_WORD.sub(lambda split: _rejoined(split[1], split[2], words), page) for page in pages)
    return [page.replace(_LINE_END_HYPHEN, "-") for page in rejoined], attachments


def _rejoined(first: str, rest: str, words: Counter[str]) -> str:
    """A file does not say whether a word has the hyphen of its own. Its other words are the best guide."""
    whole, compound = first + rest, f"{first}-{rest}"
    if words[whole.lower()] != words[compound.lower()]:
        return max(whole, compound, key=lambda spelling: words[spelling.lower()])
    are_words = all(len(half) > 3 and words[half.lower()] for half in (first, rest))
    is_one_word = whole.isalpha() and (rest.islower() or whole.isupper())
    return compound if are_words or first.lower() in _STARTS_OF_COMPOUNDS or not is_one_word else whole


class _Page:
    def __init__(self, page: Any) -> None:
        self._page = page
        self._lines = _hide_unseen_text(page)
        self._characters = characters = page.get_textpage()
        self._raw = characters.raw
        self._text, count = characters.get_text_range(), characters.count_chars()
        if len(self._text) != count:  # an index into the text must be the character's own
            self._text = "".join(chr(pdfium.FPDFText_GetUnicode(self._raw, index)) for index in range(count))
            self._text = self._text.replace("\x02", _LINE_END_HYPHEN)
        self._edits: list[tuple[int, int, str]] = []  # a start, an end, and the text to put between them

    def text(self) -> str:
        self._mark_scripts()
        self._add_annotations()
        for line in self._lines:
            self._strike(line)
        parts, done = [], 0
        for start, end, text in sorted(self._edits, key=lambda edit: edit[:2]):
            parts += [self._text[done:start], text]
            done = max(done, end)
        text = ("".join(parts) + self._text[done:]).replace("\r\n", "\n")
        if not text.isascii():  # PDFium may give a character as two surrogates
            text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            text = _OTHER_LINE_END_HYPHENS.sub(_LINE_END_HYPHEN, text).replace("\xad", "")
        return marks.spelled(_NO_LETTER.sub("\ufffd", text))

    def _mark(self, start: int, end: int, mark: str) -> None:
        self._edits += [(start, start, mark[0]), (end, end, mark[-1])]

    def _mark_scripts(self) -> None:
        """In each word that has a digit."""
        text, marked = self._text, set()
        for found in _FROM_A_DIGIT.finditer(text):
            start, end = found.span()
            while start and not text[start - 1].isspace():
                start -= 1
            start = max(0, start - 3)  # what it stands on may be before a space, or PDFium's line break
            if pdfium.FPDFText_CountRects(self._raw, start, end - start) < 2:
                continue  # it was all written at once, in one size
            indices = [index for index in range(start, end) if not text[index].isspace()]
            steps = (after - before for before, after in pairwise(map(self._origin, indices)))
            if not any(step.imag and abs(step) < _WIDEST_CHARACTER for step in steps):
                continue  # it is level
            runs = [list(run) for _, run in groupby(indices, lambda index: self._setting(index)[:2])]
            for base, run in [*pairwise(runs), *pairwise(runs[1::-1])]:
                if run[0] not in marked and (mark := self._script(run, base)):
                    marked.update(run)
                    self._mark(run[0], run[-1] + 1, mark)
                    self._mend_line(base[-1], run[0])
                    self._mend_line(run[-1], run[-1] + 3)

    def _mend_line(self, before: int, after: int) -> None:
        """PDFium may take a step up or down for the end of a line."""
        if after < len(self._text) and "\n" in self._text[before:after]:
            (_, height, along), (size, next_height, next_along) = map(self._setting, (before, after))
            if 0 < next_along - along < 2 * size and abs(next_height - height) < size:
                self._edits.append((before + 1, after, ""))

    def _origin(self, index: int) -> complex:
        x, y = c_double(), c_double()
        pdfium.FPDFText_GetCharOrigin(self._raw, index, x, y)
        return complex(x.value, y.value)

    def _setting(self, index: int) -> tuple[float, float, float]:
        """A character's size, and where it is across its line and along it, however the line is turned."""
        matrix = pdfium.FS_MATRIX()
        pdfium.FPDFText_GetMatrix(self._raw, index, matrix)
        size = pdfium.FPDFText_GetFontSize(self._raw, index) * math.hypot(matrix.c, matrix.d)
        place = self._origin(index) * complex(matrix.a, -matrix.b) / (math.hypot(matrix.a, matrix.b) or 1)
        return round(size, 1), round(place.imag, 1), place.real

    def _script(self, run: list[int], base: list[int]) -> str | None:
        """The mark for a run of characters, if it is a little above or below the run beside it."""
        own, other = (run[0], base[-1]) if base[0] < run[0] else (run[-1], base[0])
        (size, height, along), (base_size, base_height, base_along) = map(self._setting, (own, other))
        if not base_size or abs(along - base_along) > 1.5 * base_size:
            return None
        rise, is_small = (height - base_height) / base_size, size < 0.9 * base_size
        is_attached_digit = size == base_size and own == other + 1 and self._text[own].isdigit()
        if 0.2 < rise < 0.7 and (is_small or is_attached_digit):
            return marks.RAISED
        return marks.LOWERED if is_small and -0.5 < rise < -0.07 else None

    def _strike(self, box: _Box) -> None:
        """If the middle of this box runs through a word or more, from end to end."""
        left, bottom, right, top = box
        height = (bottom + top) / 2
        first, last = (self._characters.get_index(x, height, 8, 0) for x in (left + 1, right - 1))
        if first is None or last is None or first > last:
            return
        for index in (first, last):
            size, origin = self._setting(index)[0], self._origin(index)
            if not (0.15 * size < height - origin.imag < 0.5 * size and left - 2 < origin.real < right):
                return
        self._mark(first, last + 1, marks.STRUCK)

    def _add_annotations(self) -> None:
        """Form values, typed text and comments go where they stand on the page."""
        found = []
        for number in range(pdfium.FPDFPage_GetAnnotCount(self._page)):
            annotation, box = pdfium.FPDFPage_GetAnnot(self._page, number), pdfium.FS_RECTF()
            pdfium.FPDFAnnot_GetRect(annotation, box)
            if not pdfium.FPDFAnnot_GetFlags(annotation) & _UNSEEN:
                if text := _text_of(annotation, self._page.formenv):
                    found.append((box.left, min(box.bottom, box.top), max(box.bottom, box.top), text))
                if pdfium.FPDFAnnot_GetSubtype(annotation) == pdfium.FPDF_ANNOT_STRIKEOUT:
                    self._lines += _marked_boxes(annotation)
            pdfium.FPDFPage_CloseAnnot(annotation)
        in_reading_order = sorted(found, key=lambda one: (-round(one[2] / 5), one[0]))
        for left, bottom, top, text in in_reading_order:
            self._insert(text, left, bottom, top)

    def _insert(self, text: str, left: float, bottom: float, top: float) -> None:
        """Beside the nearest word on its line, or else below the nearest line."""
        far = 2 * sum(self._page.get_size())
        beside = self._characters.get_index(left, (bottom + top) / 2, far, min(top - bottom, 12))
        if beside is None:
            near = self._characters.get_index(left, top, far, far) or 0
            at, text = (self._text + "\r").find("\r", max(0, near - 1)), f"\n{text}"
        elif self._origin(beside).real < left:
            at, text = len(self._text[: beside + 1].rstrip()), f" {text}"
        else:
            at, text = len(self._text) - len(self._text[beside:].lstrip()), f"{text} "
        self._edits.append((at, at, text))


def _text_of(annotation: Any, form: Any) -> str:
    kind = pdfium.FPDFAnnot_GetSubtype(annotation)
    if kind in (pdfium.FPDF_ANNOT_LINK, pdfium.FPDF_ANNOT_POPUP):
        return ""
    if kind != pdfium.FPDF_ANNOT_WIDGET:
        text = _string(pdfium.FPDFAnnot_GetStringValue, annotation, b"Contents")
        return f"[Comment: {text}]" if text and kind != pdfium.FPDF_ANNOT_FREETEXT else text
    if not form:  # tools that merge PDFs often leave the fields and drop the form
        state, value = (_string(pdfium.FPDFAnnot_GetStringValue, annotation, key) for key in (b"AS", b"V"))
        return marks.check_box(state != "Off") if state else value
    field = pdfium.FPDFAnnot_GetFormFieldType(form, annotation)
    if field in (pdfium.FPDF_FORMFIELD_CHECKBOX, pdfium.FPDF_FORMFIELD_RADIOBUTTON):
        return marks.check_box(pdfium.FPDFAnnot_IsChecked(form, annotation))
    if pdfium.FPDFAnnot_GetFormFieldFlags(form, annotation) & pdfium.FPDF_FORMFLAG_TEXT_PASSWORD:
        return ""
    options = range(pdfium.FPDFAnnot_GetOptionCount(form, annotation))
    chosen = (option for option in options if pdfium.FPDFAnnot_IsOptionSelected(form, annotation, option))
    labels = ", ".join(_string(pdfium.FPDFAnnot_GetOptionLabel, form, annotation, one) for one in chosen)
    return labels or _string(pdfium.FPDFAnnot_GetFormFieldValue, form, annotation)


def _string(getter: Any, *arguments: Any) -> str:
    size = getter(*arguments, None, 0)
    buffer = (c_ushort * (size // 2))()
    getter(*arguments, buffer, size)
    return "\n".join(bytes(buffer)[:-2].decode("utf-16-le", "replace").splitlines())


def _marked_boxes(annotation: Any) -> Iterator[_Box]:
    for number in range(pdfium.FPDFAnnot_CountAttachmentPoints(annotation)):
        corners = pdfium.FS_QUADPOINTSF()
        pdfium.FPDFAnnot_GetAttachmentPoints(annotation, number, corners)
        yield corners.x1, corners.y3, max(corners.x2, corners.x4), corners.y1


def _hide_unseen_text(page: Any) -> list[_Box]:
    """Text is unseen if it is off the page, or leaves no ink and lies on nothing, such as a scan.

    Returns the level lines that are drawn, which this one pass over the page finds too.
    """
    edges, colour = [c_float() for _ in range(4)], [c_uint() for _ in range(4)]
    whole, drawn, inkless, raw = page.get_bbox(), [], [], page.raw
    for number in range(pdfium.FPDFPage_CountObjects(raw)):
        item = pdfium.FPDFPage_GetObject(raw, number)
        pdfium.FPDFPageObj_GetBounds(item, *edges)
        box = edges[0].value, edges[1].value, edges[2].value, edges[3].value
        mode = pdfium.FPDFTextObj_GetTextRenderMode(item)
        if mode == pdfium.FPDF_TEXTRENDERMODE_UNKNOWN:  # it is not text
            drawn.append(box)
        elif not _overlap(box, whole):
            pdfium.FPDFPageObj_SetIsActive(item, False)
        elif mode == pdfium.FPDF_TEXTRENDERMODE_INVISIBLE or (
            mode == pdfium.FPDF_TEXTRENDERMODE_FILL
            and pdfium.FPDFPageObj_GetFillColor(item, *colour)
            and colour[0].value == colour[1].value == colour[2].value == 255
        ):
            inkless.append((item, box))
    for item, box in inkless:
        pdfium.FPDFPageObj_SetIsActive(item, any(_overlap(box, other) for other in drawn))
    return [box for box in drawn if box[3] - box[1] < _THICKEST_LINE < box[2] - box[0]]


def _overlap(one: _Box, other: _Box) -> bool:
    return one[0] <= other[2] and other[0] <= one[2] and one[1] <= other[3] and other[1] <= one[3]
