"""Makes documents, images and workbooks, for tests and benchmarks."""

import ctypes
import io
import textwrap
import zipfile

import pypdfium2 as pdfium
import pypdfium2.raw as raw


def pdf(*pages):
    """Each text is one page, in lines of 100 characters."""
    document = pdfium.PdfDocument.new()
    for text in pages:
        page = document.new_page(612, 792)
        for number, line in enumerate(textwrap.wrap(text, 100)):
            written = raw.FPDFPageObj_NewTextObj(document, b"Helvetica", 10)
            characters = ctypes.create_string_buffer(f"{line}\0".encode("utf-16-le"))
            raw.FPDFText_SetText(written, ctypes.cast(characters, raw.FPDF_WIDESTRING))
            raw.FPDFPageObj_Transform(written, 1, 0, 0, 1, 40, 750 - 12 * number)
            raw.FPDFPage_InsertObject(page, written)
        page.gen_content()
    return _saved(document.save)


def drawn_pdf(content, *annotations):
    """One page of these operators, with Helvetica as /F. Each annotation is the inside of a dictionary."""
    links = " ".join(f"{6 + index} 0 R" for index in range(len(annotations)))
    fonts = "<</Font<</F 5 0 R>>>>"
    objects = [
        f"<</Type/Catalog/Pages 2 0 R/AcroForm<</Fields[{links}]/DA(/F 12 Tf 0 g)/DR{fonts}>>>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Resources{fonts}/Contents 4 0 R/Annots[{links}]>>",
        f"<</Length {len(content)}>>stream\n{content}\nendstream",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
        *(f"<</Type/Annot{annotation}>>" for annotation in annotations),
    ]
    body = "".join(f"{number} 0 obj\n{text}\nendobj\n" for number, text in enumerate(objects, 1))
    return _saved(pdfium.PdfDocument(f"%PDF-1.7\n{body}trailer<</Root 1 0 R>>".encode("latin-1")).save)


def locked_pdf():
    """It says that it is encrypted, with a key that the empty password does not give."""
    lock = f"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<{'ab' * 32}>/U<{'cd' * 32}>>>/Root"
    before, _, after = pdf("secret").rpartition(b"/Root")
    return before + lock.encode() + after


def word(*paragraphs, table=()):
    import docx

    document = docx.Document()
    for paragraph in paragraphs:
        document.add_paragraph(paragraph)
    if table:
        for cell, text in zip(document.add_table(1, len(table)).rows[0].cells, table, strict=True):
            cell.text = text
    return _saved(document.save)


_OOXML = "http://schemas.openxmlformats.org"
_RELATIONSHIPS = f"{_OOXML}/officeDocument/2006/relationships"
_NAMESPACES = (
    f'xmlns:w="{_OOXML}/wordprocessingml/2006/main" xmlns:m="{_OOXML}/officeDocument/2006/math" '
    f'xmlns:r="{_RELATIONSHIPS}" xmlns:v="urn:schemas-microsoft-com:vml"'
)


def word_of_xml(body, **parts):
    """Each part, such as `styles` or `header`, is given without its root, and its name is its link's id."""

    def links(**targets):
        each = (
            f'<Relationship Id="{id}" Type="{_RELATIONSHIPS}/{id}" Target="{to}"/>'
            for id, to in targets.items()
        )
        return f'<Relationships xmlns="{_OOXML}/package/2006/relationships">{"".join(each)}</Relationships>'

    def write(file):
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("_rels/.rels", links(officeDocument="word/document.xml"))
            archive.writestr("word/_rels/document.xml.rels", links(**{name: f"{name}.xml" for name in parts}))
            for name, xml in (parts | {"document": f"<w:body>{body}</w:body>"}).items():
                root = {"header": "hdr", "footer": "ftr"}.get(name, name)
                archive.writestr(f"word/{name}.xml", f"<w:{root} {_NAMESPACES}>{xml}</w:{root}>")

    return _saved(write)


def workbook(**sheets):
    import xlsxwriter

    def write(file):
        with xlsxwriter.Workbook(file, {"default_date_format": "yyyy-mm-dd"}) as book:
            for name, rows in sheets.items():
                sheet = book.add_worksheet(name)
                for number, row in enumerate(rows):
                    sheet.write_row(number, 0, row)

    return _saved(write)


def image(colour, size=(40, 40), format="PNG", mode="RGB", **options):
    from PIL import Image

    return _saved(lambda file: Image.new(mode, size, colour).save(file, format, **options))


def _saved(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()
