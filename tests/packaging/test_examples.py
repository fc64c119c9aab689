import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from stokehold.testing import FakeFleet
from stokehold_core.settings.fleet import load_fleet
from tests.released import of_last_release
from tests.support import eventually

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def fleet():
    with FakeFleet("chat", "mini", replies={"Summarise": "Bees make honey."}) as fleet:
        yield fleet


@pytest.fixture(params=["today", "released"])
def examples(request, released):
    """A release's examples stand for its users' programs, which must run on today's code."""
    return EXAMPLES if request.param == "today" else released.tree / "examples"


@of_last_release
def test_the_web_app_takes_work_and_hands_out_the_answer_later(fleet, examples, monkeypatch):
    monkeypatch.setenv("STOKEHOLD_REDIS_URL", fleet.redis_url)
    with TestClient(runpy.run_path(str(examples / "web_app.py"))["app"]) as web:
        first, again = (
            web.post("/summaries", json={"text": "On bees."}, headers={"Idempotency-Key": "k"})
            for _ in range(2)
        )
        assert (first.status_code, again.json()) == (202, first.json())
        summary = eventually(lambda: web.get(f"/summaries/{first.json()['id']}").json().get("summary"))
        assert summary == "Bees make honey."
        assert web.get("/summaries/unknown").status_code == 404


@of_last_release
def test_the_celery_producer_needs_no_stokehold(fleet, examples):
    barred = "import runpy, sys; sys.modules['stokehold_core'] = None; runpy.run_path(sys.argv.pop(1))"
    command = [sys.executable, "-c", barred, examples / "celery_producer.py", fleet.redis_url]
    one, group, chain = subprocess.check_output(command, text=True).splitlines()
    assert "Once upon a time" in one
    assert re.search("Bees make.*Trains run on", group)
    assert chain == "a chain: 8 numbers"


@of_last_release
def test_the_examples_fleet_files_load(examples):
    assert set(load_fleet(examples / "fleet.toml").models) == {"chat", "mini", "rank"}
    assert set(load_fleet(examples / "prithvi.toml").models) == {"prithvi"}


@of_last_release
def test_a_releases_demo_runs_on_todays_up(released, tmp_path):
    tables = (
        f'[models.{name}]\nmodel = "fake"\nbackend = "fake"\ngpus = []\n' for name in ("chat", "mini", "rank")
    )
    (tmp_path / "fleet.toml").write_text("".join(tables))
    demo = shutil.copy(released.tree / "examples/demo.py", tmp_path)
    ran = subprocess.run([sys.executable, demo], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert "embed: 4 vectors of 8 numbers" in ran.stdout


@pytest.mark.vllm
@pytest.mark.slow
def test_the_demo_answers_all_three_kinds_of_job_on_real_models():
    ran = subprocess.run([sys.executable, EXAMPLES / "demo.py"], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    generated, embedded, pooled = (part.splitlines() for part in ran.stdout.strip().split("\n\n")[:3])
    assert "Paris" in generated[1]
    assert "384 numbers" in embedded[0]
    assert max(embedded[1:], key=lambda line: float(line.split()[0])).endswith("Bees make honey.")
    assert pooled[1].endswith("Bees make honey.")
