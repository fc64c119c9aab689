"""Image files, PDF pages, columns of images and GeoTIFFs."""

import base64
import io
import json

import pyarrow as pa
import pytest
from PIL import Image

from stokehold import InvalidRequest
from stokehold.bulk.sources import documents
from tests.bulk.alone import open_source
from tests.bulk.documents import drawn_pdf, image, locked_pdf, pdf
from tests.bulk.files import column, parquet
from tests.bulk.reading import open_input, read_rows, rows_of, save

GENERATE = {"task": "generate"}


def parts(row):
    return row["input"][-1]["content"]


def picture(row):
    return Image.open(io.BytesIO(base64.b64decode(parts(row)[0]["image_url"]["url"].partition(",")[2])))


def test_each_image_and_each_page_is_a_row_with_the_same_question(tmp_path):
    save(tmp_path / "a.webp", image("red", format="WEBP", lossless=True))
    save(tmp_path / "b.pdf", pdf("Ink.", ""))
    save(tmp_path / "c.md", "text")
    input = open_input(tmp_path, images=True, template="What is it?", **GENERATE)
    red, inked, blank = rows = rows_of(input)
    assert [(row["source"], row["page"]) for row in rows] == [("a.webp", None), ("b.pdf", 1), ("b.pdf", 2)]
    assert {parts(row)[1]["text"] for row in rows} == {"What is it?"}
    assert picture(red).getpixel((0, 0)) == (255, 0, 0)
    assert picture(inked).size == (1224, 1584)
    assert [picture(row).convert("L").getextrema()[0] < 128 for row in (inked, blank)] == [True, False]
    assert input.left_out == {"c.md": "it is read with --documents"}


def test_an_image_is_turned_upright_and_any_loss_is_named(tmp_path):
    sideways = Image.Exif()
    sideways[0x0112] = 6
    save(tmp_path / "a.jpg", image("red", (40, 20), "JPEG", exif=sideways))
    save(tmp_path / "b.png", image("red", (4096, 20)))
    frames = {"save_all": True, "append_images": [Image.new("RGB", (40, 40), "blue")]}
    save(tmp_path / "c.gif", image("red", format="GIF", **frames))
    save(tmp_path / "d.tif", image(257 * 100, format="TIFF", mode="I;16"))
    input = open_input(tmp_path, images=True, **GENERATE)
    upright, scaled, _, deep = map(picture, rows_of(input))
    assert (upright.size, scaled.size, deep.getpixel((0, 0))) == ((20, 40), (2048, 10), (100, 100, 100))
    assert input.notes == [
        "b.png: scaled down to 2048 pixels on the longer side",
        "c.gif: only the first frame was read",
    ]


def tiff(*pages):
    file = io.BytesIO()
    pages[0].save(file, "TIFF", save_all=True, append_images=pages[1:], compression="tiff_deflate")
    return file.getvalue()


def test_each_page_of_a_tiff_is_a_row_and_fails_alone(tmp_path):
    red, blue = Image.new("RGB", (40, 20), "red"), Image.new("RGB", (20, 30), "blue")
    thumbnail = Image.new("RGB", (4, 2))
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    save(tmp_path / "a.tif", tiff(red, thumbnail, Image.new("F", (9, 9)), blue))
    input = open_input(tmp_path, images=True, **GENERATE)
    first, bad, last = rows = rows_of(input)
    assert [row["page"] for row in rows] == [1, 2, 3]
    assert [picture(row).getcolors() for row in (first, last)] == [red.getcolors(), blue.getcolors()]
    assert bad["error"].startswith("it has 32-bit pixels")
    assert input.notes == []


def test_a_tiff_of_several_pages_in_a_cell_fails_its_row(tmp_path):
    path = parquet(tmp_path / "a.parquet", photo=[tiff(*[Image.new("L", (9, 9))] * 2)], prompt=["a"])
    [row] = read_rows(path, image_column="photo", **GENERATE)
    assert row["error"].startswith("photo: it is a TIFF of several pages")


def test_what_is_transparent_is_white_and_a_fax_has_its_true_shape(tmp_path):
    save(tmp_path / "a.png", image((0, 0, 0, 0), mode="RGBA"))
    save(tmp_path / "b.png", image("black", transparency=(0, 0, 0)))
    save(tmp_path / "c.gif", image(0, format="GIF", mode="P", transparency=0))
    save(tmp_path / "d.tif", image(1, (40, 20), "TIFF", "1", dpi=(200, 100)))
    for shown in map(picture, read_rows(tmp_path, images=True, **GENERATE)):
        assert (shown.size, shown.getcolors()) == ((40, 40), [(1600, (255, 255, 255))])


def test_a_forms_values_are_drawn(tmp_path):
    for name, value in {"blank": "", "filled": "Ada"}.items():
        field = f"/Subtype/Widget/FT/Tx/T(name)/V({value})/Rect[100 700 300 720]"
        save(tmp_path / f"{name}.pdf", drawn_pdf("", field))
    pages = map(picture, read_rows(tmp_path, images=True, **GENERATE))
    assert [page.convert("L").getextrema()[0] < 128 for page in pages] == [False, True]


def test_a_column_of_images_is_batched_by_its_decoded_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "BATCH_BYTES", 3 * len(image("red")) // 2 + 30)
    photos = [image("red")] * 5 + [b"junk"]
    source = open_source(pa.table({"photo": photos, "id": range(6)}), image_column="photo")
    batches = [batch.cells for batch in source.batches([])]
    assert [batch.values("id") for batch in batches] == [[0], [1], [2], [3], [4, 5]]
    assert [list(batch.unreadable) for batch in batches] == [[], [], [], [], [1]]


def test_a_bad_image_fails_its_own_row(tmp_path):
    bad = {
        "cut.png": (image("red", (400, 400))[:-200], "it is damaged"),
        "float.tif": (image(0.5, format="TIFF", mode="F"), "it has 32-bit pixels"),
        "huge.png": (image(0, (10_001, 10_000), mode="1"), "it is over the limit of 100,000,000 pixels"),
        "locked.pdf": (locked_pdf(), "it has a password"),
        "text.jpg": ("text", "it is not a PNG"),
    }
    for name, (content, _) in bad.items():
        save(tmp_path / name, content)
    save(tmp_path / "z.png", image("red"))
    *failed, whole = read_rows(tmp_path, images=True, **GENERATE)
    assert picture(whole).size == (40, 40)
    for row, (_, reason) in zip(failed, bad.values(), strict=True):
        assert row["error"].startswith(reason)


@pytest.mark.parametrize("cell", [lambda file: file, lambda file: {"bytes": file, "path": None}])
def test_a_column_of_images_goes_with_each_rows_prompt(tmp_path, cell):
    photos = [cell(image("red")), cell(b"junk"), None, cell(image("blue"))]
    path = parquet(tmp_path / "a.parquet", photo=photos, prompt=["a", "b", "c", "d"])
    red, junk, null, blue = read_rows(path, image_column="photo", **GENERATE)
    assert [picture(row).getpixel((0, 0)) for row in (red, blue)] == [(255, 0, 0), (0, 0, 255)]
    assert [parts(row)[1]["text"] for row in (red, blue)] == ["a", "d"]
    assert junk["error"].startswith("photo: it is not a PNG")
    assert null["error"].startswith("photo: it holds neither")


def test_a_table_in_memory_may_have_images(fleet):
    table = pa.table({"photo": [image("red")], "prompt": ["What is it?"]})
    rows = fleet.client.map(table, model="m", image_column="photo")
    assert rows.select(["error", "prompt_tokens"]).to_pylist() == [{"error": None, "prompt_tokens": 3}]


def test_an_update_sends_only_the_image_that_changed(fleet, tmp_path):
    folder, output = tmp_path / "in", tmp_path / "out"
    for colour in ("red", "blue"):
        save(folder / f"{colour}.png", image(colour))
    options = {"model": "m", "images": True, "template": "What?"}
    fleet.client.run(folder, output, limit=1, **options)
    assert fleet.client.run(folder, output, **options).resumed == 1
    save(folder / "red.png", image("pink"))
    summary = fleet.client.run(folder, output, update=True, **options)
    assert (summary.resumed, summary.ok) == (1, 2)


def test_a_geotiff_reaches_the_plugin_as_it_is(fleet, tmp_path):
    save(tmp_path / "in" / "a.tif", b"scene")
    fleet.client.run(tmp_path / "in", tmp_path / "out", model="m", task="plugin", images=True)
    [sent] = map(json.loads, column(tmp_path / "out", "data"))
    assert (base64.b64decode(sent["data"]), sent["data_format"]) == (b"scene", "b64_json")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"images": True}, "images need task generate"),
        ({"images": True, "documents": True, **GENERATE}, "exclude each other"),
        ({"image_column": "foto", **GENERATE}, "unknown column 'foto'"),
    ],
)
def test_options_that_cannot_take_images_are_refused(tmp_path, options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        open_input(parquet(tmp_path / "a.parquet", photo=[b""]), **options)
