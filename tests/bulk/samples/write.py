"""Has a release write sample outputs, into COMMIT.zip here. Run it once, after adding the release:

python -m tests.bulk.samples.write COMMIT
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import pyarrow as pa

from stokehold_core.processes.embedded import EmbeddedRedis
from tests.bulk.documents import workbook
from tests.bulk.files import TOO_LONG, jsonl, parquet, texts
from tests.bulk.reading import save
from tests.compatibility.support import workers_of
from tests.released import RELEASES, Release
from tests.support import fake_model

EMBED = {"model": "m", "task": "embed", "keep": "id"}
GENERATE = {"model": "m", "task": "generate"}
FLAT = {"properties": {"a": {"type": "integer"}, "b": {"type": "integer", "default": 1}}}
NESTED = {"properties": {"a": {"type": "integer"}, "o": FLAT | {"type": "object"}}}
CHUNKS = {"model": "m", "task": "embed", "documents": True, "chunk_tokens": 4}

# By output: the input and the options. Each release does the first two rows.
OF_EVERY_RELEASE = {
    **dict.fromkeys(
        ["scores", "scores.jsonl"], ("pairs.jsonl", {"model": "m", "task": "score", "keep": "id,meta"})
    ),
    **dict.fromkeys(["vectors", "vectors.jsonl", "v.csv"], ("docs.parquet", EMBED)),
    **dict.fromkeys(["index", "index.jsonl"], ("files", EMBED)),
    "answers": ("long.jsonl", GENERATE | {"max_tokens": 2, "limit": 1}),
    "truncated": ("long.jsonl", GENERATE | {"chat": True, "truncate_prompt_tokens": 5}),
    "system": ("docs.parquet", GENERATE | {"system": "You are {id}"}),
}
OF_THE_FIRST = {"v.json": ("docs.parquet", EMBED), "rounded": ("long-ids.jsonl", EMBED)}
OF_THE_LATER = {
    "labels": ("labels.jsonl", GENERATE | {"labels": ["yes", "no"]}),
    "flat": ("objects.jsonl", GENERATE | {"schema": FLAT}),
    "nested": ("objects.jsonl", GENERATE | {"schema": NESTED}),
    "classes": ("docs.parquet", {"model": "m", "task": "pool"}),
    "shown.jsonl": ("sheet.xlsx", EMBED | {"template": "{text} {sum}"}),
    "half-updated": ("docs.parquet", EMBED),
    "cells": ("sheet.xlsx", EMBED),
    "plain-page": ("plain.html", CHUNKS),
    "struck-page": ("struck.html", CHUNKS),
}
RUNS = OF_EVERY_RELEASE | OF_THE_FIRST | OF_THE_LATER

BEGIN = """
    import json, sys
    from stokehold import Client

    with Client(sys.argv[1]) as client:
        for output, (source, options) in json.loads(sys.argv[2]).items():
            assert client.run(source, output, **{"limit": 2} | options).ok, output
"""
STOP_AN_UPDATE = """
    import contextlib, sys
    from stokehold import Client
    from stokehold.bulk.write.staging import Staging

    Staging.commit = lambda *_: 1 / 0
    with Client(sys.argv[1]) as client, contextlib.suppress(ZeroDivisionError):
        client.run("docs.parquet", "half-updated", model="m", task="embed", keep="id", update=True)
"""


def write_inputs(folder):
    pairs = ({"id": n, "meta": {f"key{n}": n}, "query": "bees", "document": "bees"} for n in range(5))
    jsonl(folder / "pairs.jsonl", *pairs)
    jsonl(folder / "long-ids.jsonl", *({"id": 2**64 + n, "text": "a"} for n in range(3)))
    parquet(folder / "docs.parquet", id=pa.array("abcab").dictionary_encode(), text=texts(5))
    for name in "ab":
        parquet(folder / "files" / f"{name}.parquet", id=[name], text=[name])
    for name, rows in {
        "long": ["a", TOO_LONG[:50], "b"],
        "labels": ["yes", "no", "yes"],
        "objects": ['{"a":1,"o":{}}', '{"a":2}', '{"a":3}'],
    }.items():
        jsonl(folder / f"{name}.jsonl", *({"text": text} for text in rows))
    rows = [["id", "text", "sum"], [1, "a", 1], [2, "b", 0.1 + 0.7], [3, "c", 3]]
    save(folder / "sheet.xlsx", workbook(one=rows))
    save(folder / "plain.html", "<p>Bees make honey. Trains run late. Cats sleep long.</p>")
    save(folder / "struck.html", "<p>Bees make honey. Pay <s>30</s>60 now. Cats sleep long.</p>")


def main(commit):
    runs = OF_EVERY_RELEASE | (OF_THE_FIRST if commit == RELEASES[0] else OF_THE_LATER)
    fleet = {"models": {"m": fake_model({"max_model_len": 50})}}  # as in the tests
    with tempfile.TemporaryDirectory() as tree, tempfile.TemporaryDirectory() as folder:
        release = Release.unpack(commit, Path(tree))
        write_inputs(Path(folder))
        with EmbeddedRedis(release.tree) as redis, workers_of(release, redis.url, fleet, release.tree):
            release.script(BEGIN, redis.url, json.dumps(runs), cwd=folder)
            if "half-updated" in runs:
                release.script(STOP_AN_UPDATE, redis.url, cwd=folder)
        shutil.make_archive(str(Path(__file__).with_name(commit)), "zip", folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
