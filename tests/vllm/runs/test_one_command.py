"""The dataset examples, as a reader runs them: on real small models, with no stack up."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

from tests.manual import ROOT, examples
from tests.vllm.conftest import MINI

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.timeout(1200)]


@pytest.fixture(autouse=True)
def _in_a_copy_of_the_clone(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STOKEHOLD_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    yield
    left = [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(tmp_path)]
    assert [process.pid for process in left] == [os.getpid()]


def from_the_readme(start):
    lines = "".join(examples("README.md", "sh")).replace("\\\n", "").splitlines()
    [command] = [line for line in lines if line.startswith(start)]
    return command


def shell(command):
    ran = subprocess.run(command, shell=True, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert ran.stderr.count("here, since no stack is running") == 1
    assert "gets 1 replica, since" in ran.stderr or shutil.which("nvidia-smi") or "--fleet" in command
    return ran.stdout


def test_answers_are_sampled_judged_and_embedded_by_one_command():
    from sentence_transformers import SentenceTransformer

    [command] = [line for line in examples("docs/bulk.md", "sh") if "--steps" in line]
    assert "12 rows in = 12 ok" in shell(command)
    rows = pd.read_parquet("out").sort_values(["row", "answer_sample"])
    assert list(rows["answer_sample"]) == [0, 1, 2] * 4
    assert rows["answer"].nunique() > 4 and rows["answer"].str.contains("Paris|honey|legs").any()
    assert list(rows["vector"].notna()) == list(rows["verdict"] == "yes")
    good = rows.dropna(subset="vector")
    expected = SentenceTransformer(MINI, device="cpu").encode(list(good["answer"]))
    assert np.sum(np.stack(good["vector"]) * expected, axis=1) == pytest.approx(1, abs=0.01)


def test_tickets_in_a_spreadsheet_get_typed_labels():
    shell(from_the_readme("stokehold run examples/tickets.xlsx"))
    rows = pd.read_parquet("labelled").sort_values("id")
    assert list(rows["id"]) == list(range(101, 110))
    assert (rows["label"] == ["payment", "error", "delivery"] * 3).sum() >= 7  # a 135M model errs
    for label, probs in zip(rows["label"], rows["probs"], strict=True):
        assert max(probs, key=probs.get) == label and sum(probs.values()) == pytest.approx(1, abs=1e-4)


def test_mixed_documents_become_an_index_that_answers_and_follows_an_edit():
    shell(from_the_readme("stokehold run examples/handbook"))
    index = pd.read_parquet("index")
    assert set(index["source"]) == set(os.listdir("examples/handbook"))
    search, chunks = from_the_readme("python examples/search.py"), len(index)

    counts, answer = shell(search).split("\n", 1)
    assert counts == f"{chunks} chunks, of which {chunks} were unchanged"
    assert answer.startswith("leave.html") and "28 days" in answer

    page = Path("examples/handbook/leave.html")
    page.write_text(page.read_text().replace("28 days", "31 days"))
    counts, answer = shell(search).split("\n", 1)
    assert counts == f"{chunks} chunks, of which {chunks - 1} were unchanged"
    assert answer.startswith("leave.html") and "31 days" in answer


def test_a_data_frame_comes_back_with_its_answers():
    _, *rows = shell("python examples/data_frame.py").splitlines()
    assert [row.split()[0] for row in rows] == ["1", "2", "0"]  # the frame's index, best first
    assert "honey" in rows[0] and float(rows[0].split()[-1]) > float(rows[1].split()[-1])
