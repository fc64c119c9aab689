"""anydoc reads a Word file, with its numbering and equations. What it would skip is first made plain text."""

import io
import posixpath
import re
import zipfile
from collections.abc import Iterator
from typing import Any

import anydoc
from lxml import etree
from mammoth.docx.dingbats import dingbats

from . import UnreadableFile, marks

MAX_XML_BYTES = 2**26

_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"  # how Office saves a file with a password, and its old formats
_SCRIPTS = {"superscript": marks.RAISED, "subscript": marks.LOWERED}
_OFF = ("0", "false", "off")
_SYMBOL_FONTS = {font for font, _ in dingbats}
_PART = r"(?!customXml/|docProps/|.*/(glossary/|media/|stylesWithEffects)).*\.(xml|rels)"
_TWO_DIGITS = "\ufdd6"  # stands before a number that Word pads, as in Section 1.01


def read_word(file: bytes) -> tuple[list[str], int]:
    """Its text as one page, and how many pictures and embedded objects it has."""
    if file.startswith(_OLE_SIGNATURE):
        raise UnreadableFile("it has a password, or is an old .doc file: save it as a .docx with no password")
    try:
        package = _Package(file)
        objects = len(package.find(package.body, ".//*[local-name()='pic']|.//w:object|.//w:altChunk"))
        document = anydoc.to_document(package.simplified(), "docx")
    except anydoc.ResourceLimitError as error:
        raise UnreadableFile(f"it is over a limit ({error}): split it") from None
    labels: dict[str, str] = {}
    paragraphs = list(_paragraphs(document.blocks, labels))
    notes = {note.id: note.blocks for note in document.notes}
    paragraphs += [f"{label} {_joined(notes.get(id, []), labels)}" for id, label in list(labels.items())]
    text = re.sub(rf"{_TWO_DIGITS}(\d*)", lambda number: number[1].zfill(2), "\n\n".join(paragraphs))
    return [marks.spelled(text)], objects


def _paragraphs(blocks: list[Any], labels: dict[str, str]) -> Iterator[str]:
    for block in blocks:
        if block.kind == "list":
            found, style = block.list, block.list.marker
            text = "\n".join(
                f"{item.marker_label or _marker(number, style)} {_joined(item.blocks, labels)}"
                if item.blocks and item.blocks[0].kind != "list"
                else _joined(item.blocks, labels)  # anydoc's stand-in for a level that is skipped
                for number, item in enumerate(found.items, found.start)
            )
        elif block.kind == "table":
            text = marks.table(_rows(block.table.grid, labels))
        elif block.kind == "math":
            text = f"${block.text}$"
        else:
            text = block.text or _joined(block.blocks or [], labels) or _line(block.content or [], labels)
        if text.strip():
            yield text.strip()


def _joined(blocks: list[Any], labels: dict[str, str]) -> str:
    return "\n".join(_paragraphs(blocks, labels))


def _marker(number: int, style: str) -> str:
    if style.endswith("alpha"):  # after z, Word counts aa, bb, cc
        return marks.numeral((number - 1) % 26 + 1, style) * ((number + 25) // 26) + "."
    return "*" if style == "bullet" else f"{marks.numeral(number, style)}."


def _rows(grid: list[list[Any]], labels: dict[str, str]) -> Iterator[list[str]]:
    """A merged cell stands in each of its rows, in the first of its columns."""
    for row in grid:
        slots = (
            grid[slot.origin_row][column] if slot.origin_col == column else slot
            for column, slot in enumerate(row)
        )
        yield [_joined(slot.cell.blocks, labels) if slot.cell else "" for slot in slots]


def _line(inlines: list[Any], labels: dict[str, str]) -> str:
    """`labels` gains the notes that it refers to."""
    parts = []
    for inline in inlines:
        match inline.kind:
            case "text":
                parts.append(marks.STRUCK.format(inline.text) if inline.style.strike else inline.text)
            case "link":
                parts.append(_line(inline.content, labels))
            case "note_ref":
                kind = inline.note_id[:2]
                number = 1 + sum(id.startswith(kind) for id in labels)
                label = marks.numeral(number, "lower-roman" if kind == "en" else "decimal")
                parts.append(labels.setdefault(inline.note_id, f"[{label}]"))
            case "math":
                parts.append(f"${inline.text}$")
            case "image" if inline.alt:
                parts.append(f"[{inline.alt}]")
            case "line_break":
                parts.append("\n")
    return "".join(parts)


class _Package:
    """The XML parts of a Word file. Pictures are left behind."""

    def __init__(self, file: bytes) -> None:
        parser = etree.XMLParser(resolve_entities=False, huge_tree=True, remove_comments=True)
        with zipfile.ZipFile(io.BytesIO(file)) as archive:
            names = [name for name in archive.namelist() if re.fullmatch(_PART, name)]
            if sum(archive.getinfo(name).file_size for name in names) > MAX_XML_BYTES:
                raise UnreadableFile(f"its XML is over the limit of {MAX_XML_BYTES >> 20} MiB: split it")
            self._parts = {name: etree.fromstring(archive.read(name), parser) for name in names}
        self._roots = {etree.QName(root).localname: root for root in self._parts.values()}
        self._namespace = etree.QName(self._roots["document"]).namespace
        self._w = f"{{{self._namespace}}}"
        self.body = self._roots["document"].find(f"{self._w}body")
        self._styles = {style.get(f"{self._w}styleId"): style for style in self._in("styles", "w:style")}

    def find(self, element: Any, path: str) -> Any:
        return element.xpath(path, namespaces={"w": self._namespace})

    def _in(self, part: str, path: str) -> Any:
        return self.find(self._roots[part], path) if part in self._roots else []

    def simplified(self) -> bytes:
        self._bring_margins_into_body()
        for kind in {"document", "footnotes", "endnotes"} & set(self._roots):
            self._simplify(self._roots[kind])
        self._share_counters()
        for level in self._in("numbering", ".//w:lvl[w:numFmt/@w:val='decimalZero']"):
            own = f"%{int(level.get(f'{self._w}ilvl')) + 1}"
            for pattern in self.find(level, "../w:lvl/w:lvlText[@w:val]"):
                pattern.set(f"{self._w}val", pattern.get(f"{self._w}val").replace(own, _TWO_DIGITS + own))
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w") as archive:
            for name, root in self._parts.items():
                archive.writestr(name, etree.tostring(root, encoding="utf-8"))
        return file.getvalue()

    def _bring_margins_into_body(self) -> None:
        """Each header that is in use goes once before the body. Footers and comments go after it."""
        main = next(name for name, root in self._parts.items() if root is self._roots["document"])
        folder, name = posixpath.split(main)
        links = self._parts.get(posixpath.join(folder, "_rels", f"{name}.rels"), [])
        targets = {link.get("Id"): posixpath.join("/", folder, link.get("Target"))[1:] for link in links}
        in_use = "@w:type='default' or (@w:type='first' and ../w:titlePg)"
        if self._in("settings", "w:evenAndOddHeaders"):
            in_use += " or @w:type='even'"

        def margins(kind: str) -> list[Any]:
            ids = self.find(self.body, f".//w:{kind}Reference[{in_use}]/@*[local-name()='id']")
            parts = (self._parts.get(targets.get(id, ""), ()) for id in ids)
            distinct = {"".join(part.itertext()): part for part in parts if len(part)}
            return [block for part in distinct.values() for block in part]

        self.body[:0] = margins("header")
        self.body.extend(margins("footer"))
        for comment in self._in("comments", "w:comment[w:p]"):
            label = etree.Element(f"{self._w}r")
            etree.SubElement(label, f"{self._w}t").text = "Comment: "
            comment.find(f"{self._w}p").insert(0, label)
            self.body.extend(comment)

    def _simplify(self, root: Any) -> None:
        w = self._w
        for symbol in list(root.iter(f"{w}sym")):
            self._write(symbol, _in_font(chr(int(symbol.get(f"{w}char"), 16)), symbol.get(f"{w}font")))
        for hyphen in list(root.iter(f"{w}noBreakHyphen")):
            self._write(hyphen, "-")
        for ruby in list(root.iter(f"{w}ruby")):
            self._write(ruby, f"{self.find(ruby, 'string(w:rubyBase)')}({self.find(ruby, 'string(w:rt)')})")
        for field in self.find(root, ".//w:fldChar/w:ffData/*[self::w:checkBox or self::w:ddList]"):
            chosen = self.find(field, "w:checked|w:result") or self.find(field, "w:default")
            value = chosen[0].get(f"{w}val", "1") if chosen else "0"
            shown = etree.Element(f"{w}t")
            shown.text = marks.check_box(value not in _OFF)
            if field.tag == f"{w}ddList":
                shown.text = self.find(field, f"string(w:listEntry[{int(value) + 1}]/@w:val)")
            field.getparent().getparent().addprevious(shown)
        for run in list(root.iter(f"{w}r")):
            properties = self._properties(run)
            if properties.get("vanish", "0") not in _OFF:
                run[:] = run.findall(f"{w}fldChar")  # without which the rest of a field would be lost
            mark, font = _SCRIPTS.get(properties.get("vertAlign", ""), "{}"), properties.get("rFonts")
            if mark != "{}" or font in _SYMBOL_FONTS:
                for text in run.findall(f"{w}t"):
                    text.text = mark.format(_in_font(text.text or "", font))
        # A paragraph that is deleted, moved away or hidden takes no number.
        gone = "w:pPr/w:rPr[w:del or w:moveFrom or w:vanish] and not(.//w:t[not(ancestor::w:moveFrom)])"
        for paragraph in self.find(root, f".//w:p[{gone}][not(.//*[local-name()='oMath'])]"):
            paragraph.clear()

    def _write(self, element: Any, text: str) -> None:
        element.clear()
        element.tag, element.text = f"{self._w}t", text

    def _share_counters(self) -> None:
        """Unlike anydoc, Word counts on through the lists of one definition, until one restarts it."""
        w, counting, begun = self._w, {}, set()
        lists = {found.get(f"{w}numId"): found for found in self._in("numbering", "w:num")}
        for paragraph in list(self.body.iter(f"{w}p")):
            holders = [paragraph, *self._inherited(paragraph.find(f"{w}pPr/{w}pStyle"))]
            links = (link for holder in holders for link in holder.iterfind(f"{w}pPr/{w}numPr/{w}numId"))
            if (id := next(links, paragraph).get(f"{w}val")) not in lists:
                continue
            definition = self.find(lists[id], "string(w:abstractNumId/@w:val)")
            if id not in begun and self.find(lists[id], ".//w:startOverride|.//w:lvl"):
                counting[definition] = id
            begun.add(id)
            if counting.setdefault(definition, id) != id:
                if paragraph.find(f"{w}pPr/{w}numPr") is None:
                    etree.SubElement(paragraph.find(f"{w}pPr"), f"{w}numPr")
                link = etree.Element(f"{w}numId", {f"{w}val": counting[definition]})
                paragraph.find(f"{w}pPr/{w}numPr").insert(0, link)

    def _inherited(self, link: Any) -> list[Any]:
        """The style that this element names, and those that it is based on."""
        styles: list[Any] = []
        while link is not None:
            if (style := self._styles.get(link.get(f"{self._w}val"))) is None or style in styles:
                break
            styles.append(style)
            link = style.find(f"{self._w}basedOn")
        return styles

    def _properties(self, run: Any) -> dict[str, str]:
        """Its own win over its style's, and those over its paragraph's style's."""
        w, paragraph = self._w, next(run.iterancestors(f"{self._w}p"), run)
        links = run.find(f"{w}rPr/{w}rStyle"), paragraph.find(f"{w}pPr/{w}pStyle")
        return {
            setting.tag.removeprefix(w): setting.get(f"{w}val") or setting.get(f"{w}ascii", "1")
            for holder in reversed([run, *self._inherited(links[0]), *self._inherited(links[1])])
            for setting in holder.iterfind(f"{w}rPr/*")
        }


def _in_font(text: str, font: str | None) -> str:
    """In the font Symbol, m is μ."""
    return "".join(chr(dingbats.get((font, ord(letter) % 0xF000), ord(letter))) for letter in text)
