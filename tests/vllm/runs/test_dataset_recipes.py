"""The manual's recipes for datasets, on a real model."""

import subprocess
import sys
import tempfile
from pathlib import Path

import pandas
import pytest

from benchmarks.support.local_ray import ray_environment
from tests.manual import examples, run_python
from tests.vllm.lifecycle.test_newer_releases import CACHE

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

BEES, TRAINS, RAIN = "Bees make honey from nectar.", "Trains run on rails.", "It rains in April."
TEXTS = [
    BEES,
    None,
    TRAINS,
    "Bees make their honey from nectar!",
    "Bees can sting.",
    *[TRAINS] * 1030,
    RAIN,
    BEES,
]


@pytest.fixture
def recipe(mini, tmp_path, monkeypatch):
    """Gives the recipe that has these words, in a reader's folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STOKEHOLD_REDIS_URL", mini.redis_url)
    pandas.DataFrame({"id": range(len(TEXTS)), "text": TEXTS}).to_parquet("texts.parquet")
    return lambda words: next(code for code in examples("docs/recipes.md", "python") if words in code)


def test_near_duplicates_are_dropped_and_the_first_of_each_stays(recipe):
    with pytest.warns(UserWarning, match="1 of .* rows have an error"):
        run_python(recipe("distinct.parquet"))
    assert list(pandas.read_parquet("distinct.parquet")["id"]) == [0, 1, 2, 4, TEXTS.index(RAIN)]


def test_map_runs_inside_ray_data(recipe, mini):
    packages = CACHE / f"ray-python{sys.version_info.minor}"  # apart, or else vLLM would import it
    install = [
        "pip",
        "install",
        "--python",
        sys.executable,
        "--target",
        packages,
        "--no-deps",
        "ray",
        "msgpack",
    ]
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *install], check=True)
    Path("recipe.py").write_text(recipe("import ray"))
    with tempfile.TemporaryDirectory() as home:  # a short path, for Ray's sockets
        env = ray_environment(Path(home), packages)
        ran = subprocess.run([sys.executable, "recipe.py"], env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[-3000:]
    rows = pandas.read_parquet("vectors").sort_values("id")
    assert (list(rows["id"]), list(rows.dropna(subset="error")["id"])) == (list(range(len(TEXTS))), [1])
    assert list(rows["embedding"].iloc[-2]) == pytest.approx(list(mini.embed(RAIN).vectors[0]), abs=1e-4)
