"""A model gets the text that a reader of an HTML page, a Word file or a PDF sees."""

import pytest

from stokehold.bulk.sources.isolated.html import read_html
from stokehold.bulk.sources.isolated.pdf import read_pdf
from stokehold.bulk.sources.isolated.word import MAX_XML_BYTES, read_word
from tests.bulk.documents import drawn_pdf, word_of_xml
from tests.bulk.reading import open_input, read_texts, rows_of, save

HTML = {
    "raised": ("10<sup>6</sup>, $25<sup>1</sup>, 10<sup>-3</sup>", "10^6, $25^1, 10^-3"),
    "raised by a style": ("<style>.up{vertical-align:super}</style>10<b class=up>6</b>", "10^6"),
    "raised despite a reset": ("<style>sup{vertical-align:baseline}</style>10<sup>6</sup>", "10^6"),
    "where a mark ends": ("<sup>1</sup>25 e<sup>x<sup>2</sup></sup>y", "^(1)25 e^(x^2)y"),
    "no mark is needed": ("1<sup>st</sup> Acme<sup>®</sup> fact<sup>[2]</sup>", "1st Acme® fact[2]"),
    "lowered": ("H<sub>2</sub>O log<sub>2</sub>8", "H_2O log_(2)8"),
    "struck": ("<s>30</s>60 <del>31 </del><ins>61</ins>", "~~30~~60 ~~31~~ 61"),
    "struck by a style": (
        "<style>.old{text-decoration:line-through} :what(a){text-decoration:line-through}</style>"
        "<b class=old>30</b>60 <b style='text-decoration: line-through'>31</b>",
        "~~30~~60 ~~31~~",
    ),
    "hidden": (
        "<style>.no{display:none}</style>a<p class=no>x</p><b hidden>x</b><b style='font-size:0'>x</b>"
        "<b style='display: NONE !important'>x</b><b style=visibility:hidden>x<i style=visibility:visible>b",
        "ab",
    ),
    "never shown": (
        "<title>x</title>a<template>x</template><dialog>x</dialog><iframe>x</iframe><video>x</video><!--x-->",
        "a",
    ),
    "a desktop's screen": (
        "<style>.wide{display:none} @media (min-width: 768px){.wide{display:inline} .narrow{display:none}}"
        "@media print{b{display:none}}</style><b class=wide>a</b><b class=narrow>x</b>",
        "a",
    ),
    "list numbers": (
        "<ol start=4><li><p>four<ol type=a><li>one<li hidden>x<li>two</ol><li value=9>nine</ol>"
        "<ol reversed type=I><li>b<li>a</ol><ul><li>dot</ul>",
        "4. four\n\na. one\nb. two\n9. nine\nII. b\nI. a\n* dot",
    ),
    "a form": (
        "Name<input value=Ada><input type=hidden value=x><input type=password value=x>"
        "<input type=checkbox checked>yes<input type=radio>no<select><option>x<option selected>blue</select>",
        "Name Ada ☒ yes ☐ no blue",
    ),
    "a table": (
        "<table><caption>Fees<tr><th colspan=2>A<th>C<tr><td rowspan=2>a<br>b<td><td>c<tr><td>d<td>e</table>",
        "Fees\nA |  | C\na b |  | c\na b | d | e",
    ),
    "a table as a frame": ("<table><tr><td><p>One.<p>Two.</table>", "One.\n\nTwo."),
    "blocks": (
        "<section>a</section><dl><dt>b<dd>c</dl><pre>d\n  e</pre>f<br> g",
        "a\n\nb\nc\n\nd\n  e\n\nf\ng",
    ),
    "an equation": ("<math><mfrac> <mi>a</mi> <msup><mi>b</mi><mn>2</mn></msup></mfrac></math>", "(a)/(b^2)"),
    "a picture": ("E is <img alt='mc²'><img src=x> so&shy;on", "E is [mc²] soon"),
}


@pytest.mark.parametrize(("html", "seen"), HTML.values(), ids=HTML)
def test_html(html, seen):
    assert read_html(html.encode(), "utf-8") == seen


def run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def paragraph(*parts, properties=""):
    runs = "".join(part if part.startswith("<") else run(part) for part in parts)
    return f"<w:p><w:pPr>{properties}</w:pPr>{runs}</w:p>"


def tag(name, value):
    return f'<w:{name} w:val="{value}"/>'


def item(text, level=0, list=1, more=""):
    return paragraph(text, properties=f"<w:numPr>{tag('ilvl', level)}{tag('numId', list)}</w:numPr>{more}")


def styled(text, style):
    return paragraph(text, properties=tag("pStyle", style))


def definition(id, *levels):
    each = (
        f'<w:lvl w:ilvl="{index}">{tag("start", start)}{tag("numFmt", format)}{tag("lvlText", text)}</w:lvl>'
        for index, (start, format, text) in enumerate(levels)
    )
    return f'<w:abstractNum w:abstractNumId="{id}">{"".join(each)}</w:abstractNum>'


def field(data):
    begin = f'<w:fldChar w:fldCharType="begin"><w:ffData>{data}</w:ffData></w:fldChar>'
    return f'<w:r>{begin}</w:r><w:r><w:fldChar w:fldCharType="end"/></w:r>'


def cell(text, properties=""):
    return f"<w:tc><w:tcPr>{properties}</w:tcPr>{paragraph(text)}</w:tc>"


RAISED = tag("vertAlign", "superscript")
PARTS = {
    "numbering": definition(1, (4, "decimal", "%1"), (1, "decimal", "%1.%2"), (1, "lowerLetter", "(%3)"))
    + definition(2, (1, "decimal", "%1."), (1, "decimalZero", "Section %1.%2"))
    + definition(3, (26, "upperLetter", "%1."))
    + "".join(f'<w:num w:numId="{id}">{tag("abstractNumId", id)}</w:num>' for id in (1, 2, 3))
    + f'<w:num w:numId="4">{tag("abstractNumId", 2)}'
    + f'<w:lvlOverride w:ilvl="0">{tag("startOverride", 1)}</w:lvlOverride></w:num>',
    "styles": f'<w:style w:styleId="Step"><w:pPr><w:numPr>{tag("numId", 2)}</w:numPr></w:pPr></w:style>'
    f'<w:style w:styleId="Up"><w:rPr>{RAISED}</w:rPr></w:style>'
    '<w:style w:styleId="Hidden"><w:rPr><w:vanish/></w:rPr></w:style>'
    f'<w:style w:styleId="Guidance">{tag("basedOn", "Hidden")}</w:style>',
    "footnotes": f'<w:footnote w:id="7">{paragraph("Per m", run(2, RAISED))}</w:footnote>',
    "header": paragraph("Draft"),
    "footer": paragraph("Acme Ltd"),
}
WORD = {
    "numbers": (
        item("Terms") + item("One", 1) + paragraph("Aside") + item("Two", 1) + item("Part", 2),
        "4 Terms\n4.1 One\n\nAside\n\n4.2 Two\n(a) Part",
    ),
    "padded numbers": (item("Terms", 0, 2) + item("Fees", 1, 2), "1. Terms\nSection 1.01 Fees"),
    "letters past Z": (item("a", list=3) + item("b", list=3), "Z. a\nAA. b"),
    "a style's list that restarts": (
        styled("a", "Step") + styled("b", "Step") + item("c", list=4) + styled("d", "Step"),
        "1. a\n2. b\n\n1. c\n2. d",
    ),
    "a deleted item takes no number": (
        item("a") + item("<w:del/>", more="<w:rPr><w:del/></w:rPr>") + item("b"),
        "4 a\n\n5 b",
    ),
    "raised and lowered": (
        paragraph(
            "10", run(1, RAISED), run(2, tag("rStyle", "Up")), " H", run(2, tag("vertAlign", "subscript"))
        ),
        "10^12 H_2",
    ),
    "struck": (paragraph(run(3, "<w:strike/>"), run(0, "<w:dstrike/>"), "60"), "~~30~~60"),
    "hidden": (
        paragraph("a", run("x", "<w:vanish/>"), run("b", tag("vanish", 0))) + styled("x", "Guidance"),
        "ab",
    ),
    "tracked changes": (
        paragraph(
            f"<w:del><w:r><w:delText>30</w:delText></w:r></w:del><w:ins>{run(60)}</w:ins>"
            f"<w:moveFrom>{run('x')}</w:moveFrom><w:moveTo>{run(' days')}</w:moveTo>"
        ),
        "60 days",
    ),
    "an equation": (
        paragraph(
            "<m:oMath><m:f><m:num><m:r><m:t>a</m:t></m:r></m:num><m:den><m:r><m:t>b</m:t></m:r></m:den></m:f>"
            "</m:oMath>"
        ),
        r"$\frac{a}{b}$",
    ),
    "a footnote": (paragraph("$25", '<w:r><w:footnoteReference w:id="7"/></w:r>'), "$25[1]\n\n[1] Per m^2"),
    "a text box": (
        paragraph(
            "a",
            f"<w:r><w:pict><v:textbox><w:txbxContent>{paragraph('b')}</w:txbxContent></v:textbox></w:pict></w:r>",
        ),
        "a\n\nb",
    ),
    "a form": (
        paragraph(
            field(f"<w:checkBox>{tag('default', 0)}<w:checked/></w:checkBox>"),
            field(f"<w:checkBox>{tag('default', 0)}</w:checkBox>"),
            field(
                f"<w:ddList>{tag('result', 1)}{tag('listEntry', 'x')}{tag('listEntry', 'blue')}</w:ddList>"
            ),
        ),
        "☒☐blue",
    ),
    "symbols": (
        paragraph(
            '<w:r><w:sym w:font="Symbol" w:char="F06D"/><w:t>g 2</w:t><w:noBreakHyphen/><w:t>3 </w:t></w:r>',
            run("W", '<w:rFonts w:ascii="Symbol"/>'),
            f"<w:r><w:ruby><w:rt>{run('かん')}</w:rt><w:rubyBase>{run('漢')}</w:rubyBase></w:ruby></w:r>",
        ),
        "μg 2-3 Ω漢(かん)",
    ),
    "a table": (
        f"<w:tbl><w:tr>{cell('a', tag('vMerge', 'restart'))}{cell('')}{cell('c')}</w:tr>"
        f"<w:tr>{cell('', '<w:vMerge/>')}{cell('d')}{cell('e')}</w:tr></w:tbl>",
        "a |  | c\na | d | e",
    ),
    "a header and a footer": (
        paragraph("Body") + '<w:sectPr><w:headerReference w:type="default" r:id="header"/>'
        '<w:footerReference w:type="default" r:id="footer"/></w:sectPr>',
        "Draft\n\nBody\n\nAcme Ltd",
    ),
    "a header that no page shows": (
        paragraph("Body") + '<w:sectPr><w:headerReference w:type="first" r:id="header"/></w:sectPr>',
        "Body",
    ),
}


@pytest.mark.parametrize(("body", "seen"), WORD.values(), ids=WORD)
def test_word(body, seen):
    assert read_word(word_of_xml(body, **PARTS))[0] == [seen]


def test_a_word_files_comments_come_last():
    file = word_of_xml(paragraph("Body"), comments=f"<w:comment>{paragraph('Check this.')}</w:comment>")
    assert read_word(file)[0] == ["Body\n\nComment: Check this."]


def lines(*texts):
    return "BT /F 12 Tf 14 TL 100 700 Td " + " T* ".join(f"({text}) Tj" for text in texts) + " ET "


def shifted(before, script, after="", rise=4, size=8):
    moved = f"/F {size} Tf {rise} Ts ({script}) Tj"
    return f"BT /F 12 Tf 100 700 Td ({before}) Tj {moved} /F 12 Tf 0 Ts ({after}) Tj ET"


def widget(name, entries, left=200, bottom=696):
    return f"/Subtype/Widget/T({name}){entries}/Rect[{left} {bottom} {left + 14} {bottom + 14}]"


def box(state):
    return f"/FT/Btn/V/{state}/AS/{state}/AP<</N<</Yes 4 0 R>>>>"


PDF = {
    "a split word": ([lines("Claim your reim-", "bursement now.")], "Claim your reimbursement now."),
    "a compound": ([lines("A well-", "known anti-", "American")], "A well-known anti-American"),
    "a word's other spelling": ([lines("Send e-mail, an e-", "mail.")], "Send e-mail, an e-mail."),
    "a ligature": ([lines(r"of\256ce")], "office"),
    "raised": ([shifted("10", "6", " cells")], "10^6 cells"),
    "raised at full size": ([shifted("$25", "1", size=12)], "$25^1"),
    "raised before its base": ([shifted("", "1", "25 people")], "^(1)25 people"),
    "raised on a turned page": (["0 1 -1 0 800 0 cm " + shifted("10", "6")], "10^6"),
    "lowered": ([shifted("H", "2", "O", rise=-2)], "H_2O"),
    "only smaller": ([shifted("10", "6", rise=0)], "106"),
    "struck": ([lines("3060 days") + "100 703.5 13.3 0.6 re f"], "~~30~~60 days"),
    "underlined": ([lines("3060 days") + "100 698 13.3 0.6 re f"], "3060 days"),
    "a chart's grid line": ([lines("3060 days") + "50 703.5 400 0.6 re f"], "3060 days"),
    "struck by an annotation": (
        [
            lines("3060"),
            "/Subtype/StrikeOut/Rect[100 697 113 711]/QuadPoints[100 711 113 711 100 697 113 697]",
        ],
        "~~30~~60",
    ),
    "hidden": (
        [lines("Seen") + "BT /F 12 Tf -99 9 Td (x) Tj 1 g 200 0 Td (x) Tj 0 g 3 Tr 0 50 Td (x) Tj ET"],
        "Seen",
    ),
    "white on black": (["90 690 99 30 re f 1 g " + lines("Seen")], "Seen"),
    "a scan's text layer": (
        ["q 612 0 0 792 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID x EI Q 3 Tr " + lines("Seen")],
        "Seen",
    ),
    "a form": (
        [
            lines("Name:", "Colour:", "Secret:"),
            widget("colour", "/FT/Ch/Ff 131072/Opt[[(1)(red)][(2)(blue)]]/V(2)", bottom=682),
            widget("name", "/FT/Tx/V(Ada)"),
            widget("secret", "/FT/Tx/Ff 8192/V(x)", bottom=668),
            widget("hidden", "/FT/Tx/F 2/V(x)"),
        ],
        "Name: Ada\nColour: blue\nSecret:",
    ),
    "a value below its label": (
        [lines("Name", "", "", "End"), widget("name", "/FT/Tx/V(Ada)", 100, 680)],
        "Name\nAda\nEnd",
    ),
    "check boxes": (
        [lines("Yes", "No"), widget("a", box("Yes"), 80), widget("b", box("Off"), 80, 682)],
        "☒ Yes\n☐ No",
    ),
    "typed text and a comment": (
        [
            lines("Name:", "Fee"),
            "/Subtype/FreeText/Contents(Ada)/Rect[150 696 200 710]",
            "/Subtype/Text/Contents(Too high)/Rect[300 682 314 696]",
        ],
        "Name: Ada\nFee [Comment: Too high]",
    ),
}


@pytest.mark.parametrize(("page", "seen"), PDF.values(), ids=PDF)
def test_pdf(page, seen):
    assert read_pdf(drawn_pdf(*page)) == ([seen], 0)


def test_fields_keep_their_values_when_a_merge_has_dropped_their_form():
    file = drawn_pdf(lines("Name:", "Yes"), widget("a", "/FT/Tx/V(Ada)"), widget("b", box("Yes"), 80, 682))
    assert read_pdf(file.replace(b"/AcroForm", b"/Leftover")) == (["Name: Ada\n☒ Yes"], 0)


def test_a_run_gets_this_text_and_names_what_could_not_be_read(tmp_path):
    save(tmp_path / "a.html", "<div>" * 500 + "10<sup>6</sup>")
    save(tmp_path / "b.docx", word_of_xml(item("Terms") + paragraph("<w:r><w:object/></w:r>"), **PARTS))
    save(tmp_path / "c.pdf", drawn_pdf(lines(r"Name\001:"), widget("name", "/FT/Tx/V(Ada)")))
    input = open_input(tmp_path, documents=True)
    assert [row["input"] for row in rows_of(input)] == ["10^6", "4 Terms", "Name\ufffd: Ada"]
    assert input.notes == [
        "b.docx: pictures and attached files that were not read: 1",
        "c.pdf: characters that have no known letter: 1",
    ]


def test_a_file_that_cannot_be_read_as_it_is_shown_fails_its_row(tmp_path):
    save(tmp_path / "a.docx", word_of_xml(paragraph("a" * MAX_XML_BYTES)))
    form = drawn_pdf(lines("Please wait...")).replace(
        b"/AcroForm<<", b"/NeedsRendering true/AcroForm<</XFA[]"
    )
    save(tmp_path / "b.pdf", form)
    too_large, dynamic = read_texts(tmp_path, documents=True)
    assert too_large == "its XML is over the limit of 64 MiB: split it"
    assert dynamic.startswith("it is an XFA form")
