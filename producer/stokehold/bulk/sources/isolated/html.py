"""turbohtml parses a page and applies its own style sheets. Scripts are not run."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, islice

from turbohtml import Element, Text, parse
from turbohtml.cssom import ComputedStyle, StyleSheet, computed_style
from w3lib.encoding import html_body_declared_encoding, read_bom

from . import marks
from .text import decoded

# What a browser does by itself. :where() gives these rules less weight than any of the page's.
_BROWSER_STYLES = """
:where(address, article, aside, caption, center, dd, details, div, dt, fieldset, figcaption, footer, form,
  header, hgroup, hr, legend, li, main, nav, section, summary, text, textarea) {display: block}
:where([hidden]:not([hidden=until-found]), dialog:not([open])) {display: none}
:where(pre, textarea, xmp) {white-space: pre}
:where(ol) {list-style-type: decimal} :where(ul, menu) {list-style-type: disc}
:where(ol[type=a s]) {list-style-type: lower-alpha} :where(ol[type=A s]) {list-style-type: upper-alpha}
:where(ol[type=i s]) {list-style-type: lower-roman} :where(ol[type=I s]) {list-style-type: upper-roman}
"""
# turbohtml skips at-rules, and these hold the rules for a desktop's screen.
_DESKTOP_RULES = re.compile(
    r"@media(?:\s|only|screen|all|and|\(\s*min-width[^(){}]*\))+\{((?:[^{}]*+\{[^{}]*+\})*+)\s*\}"
)
_NEVER_SHOWN = (
    "script, template, title, desc, iframe, object *, audio, video, canvas, datalist, noembed, rp, "
    "annotation, annotation-xml, input[type=hidden], input[type=password]"
)
_PARAGRAPHS = {"p", "h1", "h2", "h3", "h4", "h5", "h6", "blockquote", "figure", "pre", "table", "dl"}
_MARKS = {"sup": marks.RAISED, "super": marks.RAISED, "sub": marks.LOWERED, "q": '"{}"', "rt": "({})"}
_FORMULAS = {
    "msqrt": "√({})",
    "mroot": "({})^(1/{})",
    "mfrac": "({})/({})",
    **dict.fromkeys(("msup", "mover"), "{}" + marks.RAISED),
    **dict.fromkeys(("msub", "munder"), "{}" + marks.LOWERED),
    **dict.fromkeys(("msubsup", "munderover"), "{}" + marks.LOWERED + marks.RAISED),
}
_NO_SIZE = re.compile(r"0[a-z%]*")
_SPACES = re.compile(r"[ \t\r\n\f]+")

# White space that may yet merge with what is beside it.
_SPACE, _LINE, _PARAGRAPH = "\x1c", "\x1d", "\x1e"
_GAP = re.compile("[\x1c-\x1e]{2,}")


def read_html(content: bytes, encoding: str) -> str:
    declared = read_bom(content)[0] or html_body_declared_encoding(content)
    page = parse(decoded(content, declared or encoding), positions=False)
    page.remove(_NEVER_SHOWN)
    sheets = [sheet.text for sheet in page.select("style:not([media=print], noscript *)")]
    css = _DESKTOP_RULES.sub(r"\1", "\n".join([_BROWSER_STYLES, *sheets]))
    page.remove("style")
    # turbohtml computes no text-decoration.
    selectors = [rule.selector_text for rule in StyleSheet(css).rules if "line-through" in rule.style.text]
    struck = set(page.select("s, strike, del, [style*=line-through i]"))
    for selector in selectors:
        with suppress(ValueError):  # a browser skips a selector that it does not know
            struck.update(page.select(selector))
    head, body = page.select("html > head, html > body, html > frameset")[:2]
    head.append(Element("style", children=[Text(css)]))
    text = _settled("".join(_contents(body, computed_style(body), struck)))
    return marks.spelled(text.replace("\xad", "")).strip()


def _settled(text: str) -> str:
    merged = _GAP.sub(lambda gap: max(gap[0]), text).strip(_SPACE + _LINE + _PARAGRAPH)
    merged = merged.replace(f"\n{_SPACE}", "\n")
    return merged.replace(_SPACE, " ").replace(_LINE, "\n").replace(_PARAGRAPH, "\n\n")


def _contents(element: Element, style: ComputedStyle, struck: set[Element]) -> Iterator[str]:
    shows_text = style["visibility"] != "hidden" and not _NO_SIZE.fullmatch(style["font-size"])
    step = -1 if "reversed" in element.attrs else 1
    number = _integer(element, "start", 1 if step == 1 else len(element.select(":scope > li")))
    for child in element.flattened_children:
        if isinstance(child, Text) and shows_text:
            yield child.data if style["white-space"].startswith("pre") else _SPACES.sub(_SPACE, child.data)
        elif isinstance(child, Element) and _is_shown(own := computed_style(child)):
            text = _text(child, own, struck)
            if child.tag == "li":
                number = _integer(child, "value", number)
                text = _marker(number, own["list-style-type"]) + text.strip(_SPACE + _LINE + _PARAGRAPH)
                number += step
            if child in struck:
                text = marks.STRUCK.format(text)
            yield _gap(child, own).join(("", text, ""))


def _text(element: Element, style: ComputedStyle, struck: set[Element]) -> str:
    tag = element.tag
    if tag == "br":
        return "\n"
    if tag == "img":
        return f"[{alt}]" if (alt := element.attr("alt")) else ""
    if tag == "input" and element.matches("[type=checkbox], [type=radio]"):
        return marks.check_box(element.checked)
    if tag == "input":
        return element.attr("value") or ""
    if tag == "select":
        chosen = element.select("option[selected]") or element.select(":scope:not([multiple]) option")[:1]
        return ", ".join(option.text.strip() for option in chosen)
    if tag == "table":
        captions = [_text(caption, style, struck) + _LINE for caption in element.select(":scope > caption")]
        return "".join(captions) + marks.table(_rows(element, struck))
    parts = list(_contents(element, style, struck))
    if tag in _FORMULAS:
        terms = ["".join(parts)] if tag == "msqrt" else [part for part in parts if part != _SPACE]
        return _FORMULAS[tag].format(*terms, "", "", "")
    mark = _MARKS.get(tag) or _MARKS.get(style["vertical-align"], "{}")
    return mark.format("".join(parts))


def _rows(table: Element, struck: set[Element]) -> Iterator[list[str]]:
    """A merged cell stands in each of its rows, in the first of its columns."""
    above: dict[int, tuple[int, str]] = {}  # by column: the row before which a cell ends, and its text
    rows = (row for row in table.select(":scope > * > tr") if _is_shown(computed_style(row)))
    for number, row in enumerate(rows):
        cells = {column: text for column, (end, text) in above.items() if end > number}
        free = (column for column in count() if column not in cells)
        for cell in row.select(":scope > td, :scope > th"):
            if _is_shown(style := computed_style(cell)):
                text = _settled(_text(cell, style, struck))
                text = marks.STRUCK.format(text) if cell in struck or row in struck else text
                for column in islice(free, min(max(_integer(cell, "colspan", 1), 1), 1000)):
                    cells[column], above[column] = text, (number + _integer(cell, "rowspan", 1), text)
                    text = ""
        yield [cells[column] for column in sorted(cells)]


def _is_shown(style: ComputedStyle) -> bool:
    return style["display"].lower() != "none"


def _gap(element: Element, style: ComputedStyle) -> str:
    if element.tag in _PARAGRAPHS:
        return _PARAGRAPH
    if style["display"] in ("block", "flex", "grid", "list-item", "table-row"):
        return _LINE
    is_box = style["display"] != "inline" or element.tag in ("input", "select", "button", "mtd")
    return _SPACE if is_box and element.tag not in _MARKS else ""


def _marker(number: int, style: str) -> str:
    if style in ("none", "disc", "circle", "square"):
        return "" if style == "none" else "* "
    return f"{marks.numeral(number, style)}. "


def _integer(element: Element, name: str, default: int) -> int:
    try:
        return int(element.attr(name) or default)
    except ValueError:
        return default
