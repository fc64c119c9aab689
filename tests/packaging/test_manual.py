"""The manual's examples run, on the fake engine, and its links lead somewhere.

Webhooks, Prithvi, the recipes and the tutorial need more than this stack, so other files run their examples.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.main import get_command

from stokehold import Client
from stokehold.testing import FakeFleet
from stokehold_cli.main import app
from stokehold_core.settings.fleet import load_fleet
from stokehold_core.settings.webhooks import SECRET_VARIABLE
from stokehold_gateway.local import LocalGateway
from tests.bulk.documents import pdf
from tests.manual import PAGES, ROOT, examples, pages_of, run_python
from tests.released import of_last_release
from tests.support import PATIENCE
from tests.tools import tool

ADDRESS = "127.0.0.1:8000"
TUTORIAL = "docs/tutorial.md"
TESTED_ELSEWHERE = {"docs/webhooks.md", "docs/models.md", "docs/recipes.md", TUTORIAL}
# These never end, need a dead engine, a live run or worker, or real models (see tests/vllm/runs).
ONLY_PARSED = re.compile(
    r"stokehold (drain|doctor|remove) |cancel --run|stokehold up |--watch|--replay|stokehold run examples/"
)


def commands(page, swaps=None):
    script = "".join(examples(page, "sh", swaps))
    return re.findall(r"^(?:stokehold|curl) .*(?:\n .*)*", script, re.MULTILINE)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    labels = {"charged twice": "billing", "crashes": "bug"}
    with (
        FakeFleet("chat", "mini", "rank", "prithvi", "whisper", replies=labels) as fleet,
        LocalGateway(fleet.redis_url, {"models": {}}, tmp_path_factory.mktemp("gateway")) as gateway,
    ):
        fleet.swaps = {ADDRESS: gateway.wait_until_ready().url.removeprefix("http://")}
        yield fleet


def enter_readers_folder(folder):
    """A new folder that holds the files that the examples name."""
    (folder / "docs").mkdir(parents=True)
    os.chdir(folder)
    for path in ("docs.parquet", "docs/part.parquet"):
        pq.write_table(pa.table({"id": [1, 2], "text": ["a cat", "a dog"]}), path)
    Path("handbook").mkdir()
    Path("handbook/leave.pdf").write_bytes(pdf("You have 25 days of leave."))
    Path("meeting.wav").write_bytes(b"the fake engine does not listen")
    Path("questions.csv").write_text("prompt\nWhat do bees make?\n")
    Path("tickets.csv").write_text("id,prompt\n1,billing\n")
    [line] = examples("docs/batches.md", "json")
    Path("requests.jsonl").write_text(line)


@pytest.fixture
def reader(stack, tmp_path, monkeypatch):
    """A reader's shell, with a stack up."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STOKEHOLD_REDIS_URL", stack.redis_url)
    monkeypatch.setenv(SECRET_VARIABLE, "whsec_" + "A" * 44)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    enter_readers_folder(tmp_path)


def run_python_examples(page, stack):
    with Client() as client:
        names = {"client": client}
        for code in examples(page, "python", stack.swaps):
            names = run_python(code, **names)
    # A run and a batch raise nothing when their rows fail.
    if Path(page).name == "bulk.md":
        assert (names["summary"].ok, names["summary"].failed) == (2, 0)
    if "tagged" in names:  # nor does `client.map`
        assert list(names["tagged"]["label"]) == ["billing", "bug"]
    if Path(page).name == "batches.md":
        assert (names["batch"].request_counts.completed, names["batch"].request_counts.failed) == (1, 0)


def parse(command):
    _, name, *arguments = shlex.split(command.replace("\\\n", ""), comments=True)
    get_command(app).commands[name].make_context(name, arguments)


def run_shell_examples(page, stack):
    job = stack.client.generate("chat", "Hi")
    job.result(PATIENCE)
    for command in commands(page, stack.swaps):
        if ONLY_PARSED.search(command):
            parse(command)
            continue
        if command.startswith("curl"):
            command = command.replace("curl", f"{tool('curl')} --noproxy '*' --fail-with-body", 1)
        ran = subprocess.run(command, shell=True, env=os.environ | {"ID": job.id}, capture_output=True)
        assert ran.returncode == 0, (command, ran.stdout, ran.stderr)


def load_fleet_files(page):
    for text in examples(page, "toml"):
        if text.startswith("[steps."):  # which tests/vllm/runs/test_one_command.py runs
            assert text == (ROOT / "examples/steps.toml").read_text()
            continue
        Path("fleet.toml").write_text(text)
        models = set(re.findall(r"^\[models\.(\w+)\]", text, re.MULTILINE))
        assert set(load_fleet("fleet.toml").models) == models


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p, "python") and p not in TESTED_ELSEWHERE])
def test_python_examples_run_and_none_of_their_rows_fail(page, stack, reader):
    run_python_examples(page, stack)


def test_the_pages_whose_rows_are_counted_have_examples():
    assert examples("docs/bulk.md", "python") and examples("docs/batches.md", "python")


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page) and page != TUTORIAL])
def test_shell_examples_succeed(page, stack, reader):
    run_shell_examples(page, stack)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "toml")])
def test_fleet_files_load(page, reader):
    load_fleet_files(page)


@pytest.mark.slow
@of_last_release
def test_the_examples_in_a_releases_manual_still_work(released, stack, reader, tmp_path):
    for number, name in enumerate(pages_of(released.tree)):
        enter_readers_folder(tmp_path / f"python-{number}")
        load_fleet_files(released.tree / name)
        if name not in TESTED_ELSEWHERE:
            run_python_examples(released.tree / name, stack)
        enter_readers_folder(tmp_path / f"shell-{number}")
        if name != TUTORIAL:
            run_shell_examples(released.tree / name, stack)


def test_the_documented_celery_result_has_the_fields_of_a_real_one(stack):
    [documented] = map(json.loads, examples("docs/celery.md", "json"))
    real = stack.client.generate("chat", "Hi").result(PATIENCE).model_dump()
    assert documented.keys() - {"text"} <= real.keys()
    assert documented["choices"][0].keys() == real["choices"][0].keys()
    assert documented["usage"].keys() == real["usage"].keys()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, "CONTRIBUTING.md"])
def test_links_lead_to_files_and_headings(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", (ROOT / page).read_text()):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES[1:] if f"({page})" not in readme] == []
