"""Runs that the released code began resume to the right rows, or are refused if it had misread the input."""

import json
import zipfile

import pytest

from stokehold import InvalidRequest
from tests.bulk.files import column, parquet
from tests.bulk.reading import save
from tests.released import of_first_release

pytestmark = of_first_release

OPTIONS = {"model": "m", "task": "generate", "echo": True, "stop": " "}

READ_RIGHT = {
    "plain.csv": 'id,text\n1,a\n2,"b,\nb"\n3,c\n',
    "titled.csv": '\ufeffExport\r\n\r\nid;text\r\n1;a\r\n;\r\n2;"b,\nb"\r\n3;c\r\n',
    "padded.csv": 'id, text\n1, a\n2,"b,\nb"\n3, "c"\n',
    "column.csv": 'text\na\n"b,\nb"\n\nc\n',
    "quoted.tsv": 'id\ttext\n1\ta\n2\t"b,\nb"\n3\tc\n',
    "lines.jsonl": '{"text": "a", "unused": 18446744073709551617}\n\n{"text": "b,\\nb"}\n{"text": "c"}\n',
}
MISREAD = {
    "header.csv": (
        "id,text,tags\n1,a,x\n2,b,red;text;blue;green\n3,c,w;x;y;z\n",
        "took line 3 for the header",
    ),
    "merged.tsv": (
        'id\ttext\n1\t"Never\n2\tplain\n3\t12"\n',
        "changed the quotes, spaces or line ends in row 1",
    ),
    "stripped.tsv": ('id\ttext\n1\t"Hi" she said\n', "changed the quotes, spaces or line ends in row 1"),
    "blank.tsv": ('id\ttext\n"" \n1\ta\n', "changed the quotes, spaces or line ends in row 1"),
    "crlf.csv": ('id,text\r\n1,a\r\n2,"b\r\nb"\r\n', "changed the quotes, spaces or line ends in row 2"),
    "unclosed.csv": ('id,text\n1,"a\n2,b\n3,c', "a quote in the row on line 2 does not close"),
    "ids.jsonl": (
        '{"text": "a", "id": 18446744073709551617}\n',
        "rounded the integers of over 64 bits in 'id'",
    ),
    "two.txt.zip": (None, "two.txt.zip/a.txt otherwise: it did not read this file"),
    "linked": (None, "far/b.txt otherwise: it did not read this file"),
}


def options_for(name):
    return OPTIONS | ({"keep": "id"} if name == "ids.jsonl" else {})


@pytest.fixture(scope="module")
def begun(fleet, released, tmp_path_factory):
    """A folder of inputs, each with the output of its first two rows beside it."""
    folder = tmp_path_factory.mktemp("begun")
    texts = READ_RIGHT | {name: saved for name, (saved, _) in MISREAD.items() if saved}
    for name, saved in texts.items():
        save(folder / name, saved)
    parquet(folder / "shards" / "lang=en" / "a.parquet", text=["a", "b,\nb", "c"])
    save(folder / "mixed" / "a.csv", READ_RIGHT["plain.csv"])
    for name in ("b.md", "c.pdf", "d.xlsx", "e.arrow", "f.png"):
        save(folder / "mixed" / name, "left out then, and now")
    with zipfile.ZipFile(folder / "one.csv.zip", "w") as archive:
        archive.writestr("one.csv", READ_RIGHT["plain.csv"])
    with zipfile.ZipFile(folder / "two.txt.zip", "w") as archive:
        archive.writestr("a.txt", "a")
        archive.writestr("b.txt", "b")
    save(folder / "linked" / "a.txt", "a")
    (folder / "linked" / "far").symlink_to(save(tmp_path_factory.mktemp("far") / "b.txt", "b").parent)
    released.script(
        """
        import json, sys
        from stokehold import Client

        with Client(sys.argv[1]) as client:
            for path, options in json.loads(sys.argv[2]).items():
                assert client.run(path, f"{path}.out.jsonl", limit=2, **options).ok
        """,
        fleet.url,
        json.dumps({str(path): options_for(path.name) for path in folder.iterdir()}),
    )
    return folder


@pytest.mark.parametrize("name", [*READ_RIGHT, "shards", "mixed", "one.csv.zip"])
def test_a_run_that_was_read_right_resumes(fleet, begun, name):
    output = begun / f"{name}.out.jsonl"
    summary = fleet.client.run(begun / name, output, **OPTIONS)
    assert (summary.resumed, summary.ok) == (2, 3)
    assert column(output, "text") == ["a", "b,\nb", "c"]


@pytest.mark.parametrize("name", MISREAD)
def test_a_run_that_was_misread_is_refused_with_the_reason(fleet, begun, name):
    output = begun / f"{name}.out.jsonl"
    before = output.read_bytes()
    with pytest.raises(InvalidRequest, match=MISREAD[name][1]):
        fleet.client.run(begun / name, output, **options_for(name))
    assert output.read_bytes() == before


def test_a_misread_run_can_be_overwritten_and_then_resumes(fleet, begun):
    source, output = begun / "header.csv", begun / "header.csv.out.jsonl"
    copy = save(begun / "copy.jsonl", output.read_bytes())
    save(begun / "copy.jsonl.run" / "checkpoint", (begun / f"{output.name}.run" / "checkpoint").read_bytes())
    fleet.client.run(source, copy, overwrite=True, limit=1, **OPTIONS)
    assert fleet.client.run(source, copy, **OPTIONS).resumed == 1
    assert column(copy, "text") == ["a", "b", "c"]
