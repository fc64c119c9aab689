"""Outputs that a released commit began, finished by today's code."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stokehold import InvalidRequest
from tests.bulk.files import column, jsonl, parquet, records, texts
from tests.released import of_first_release

pytestmark = of_first_release

SCORE = {"model": "m", "task": "score", "keep": "id,meta"}
EMBED = {"model": "m", "task": "embed", "keep": "id"}

BEGIN = """
    import json, sys
    from stokehold import Client

    with Client(sys.argv[1]) as client:
        for source, output, options in json.loads(sys.argv[2]):
            client.run(source, output, **options, limit=2)
"""


@pytest.fixture(scope="module")
def begun(released, fleet, tmp_path_factory):
    """A folder of inputs, and of outputs in which the release has done two rows."""
    folder = tmp_path_factory.mktemp("released-runs")
    pairs = ({"id": n, "meta": {f"key{n}": n}, "query": "bees", "document": "bees"} for n in range(5))
    jsonl(folder / "pairs.jsonl", *pairs)
    jsonl(folder / "long-ids.jsonl", *({"id": 2**64 + n, "text": "a"} for n in range(3)))
    parquet(folder / "docs.parquet", id=pa.array("abcab").dictionary_encode(), text=texts(5))
    for name in "ab":
        parquet(folder / "files" / f"{name}.parquet", id=[name], text=[name])
    parquet(folder / "more-files" / "b.parquet", id=["b", "c"], text=["edited", "added"])
    shutil.copy(folder / "files" / "a.parquet", folder / "more-files")
    runs = [
        *(("pairs.jsonl", output, SCORE) for output in ("scores", "scores.jsonl")),
        *(("docs.parquet", output, EMBED) for output in ("vectors", "vectors.jsonl", "v.csv", "v.json")),
        ("long-ids.jsonl", "rounded", EMBED),
        *(("files", output, EMBED) for output in ("index", "index.jsonl")),
    ]
    released.script(BEGIN, fleet.url, json.dumps(runs), cwd=folder)
    return folder


@pytest.mark.parametrize("name", ["vectors", "vectors.jsonl", "v.csv", "v.json"])
def test_an_output_resumes_in_the_format_that_it_began_in(fleet, begun, name):
    summary = fleet.client.run(begun / "docs.parquet", begun / name, **EMBED)
    assert (summary.resumed, summary.ok, (begun / name).is_dir()) == (2, 5, name != "vectors.jsonl")
    assert column(begun / name, "id") == list("abcab")
    vectors = fleet.client.embed("m", texts(5)).result().vectors
    assert column(begun / name, "embedding") == [pytest.approx(vector) for vector in vectors.tolist()]


@pytest.mark.parametrize("name", ["scores", "scores.jsonl"])
def test_an_output_goes_on_with_the_columns_that_it_began_with(fleet, begun, name):
    assert fleet.client.run(begun / "pairs.jsonl", begun / name, **SCORE).resumed == 2
    rows = records(begun / name)
    assert [row["meta"][f"key{row['id']}"] for row in rows] == [0, 1, 2, 3, 4]
    assert len({tuple(row) for row in rows}) == 1
    if name == "scores":
        assert len({str(pq.read_schema(part)) for part in (begun / name).glob("*.parquet")}) == 1


def test_an_output_whose_kept_values_were_rounded_is_refused(fleet, begun):
    with pytest.raises(InvalidRequest, match=r"cannot go on .*'id'"):
        fleet.client.run(begun / "long-ids.jsonl", begun / "rounded", **EMBED)


@pytest.mark.parametrize("name", ["index", "index.jsonl"])
def test_an_update_carries_over_the_rows_of_unchanged_files(fleet, begun, name):
    carried = [
        fleet.client.run(begun / "more-files", begun / name, **EMBED, update=True).resumed for _ in "12"
    ]
    assert carried == [1, 3]
    vectors = fleet.client.embed("m", ["a", "edited", "added"]).result().vectors
    assert column(begun / name, "embedding") == [pytest.approx(vector) for vector in vectors.tolist()]
