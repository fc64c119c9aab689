"""The recipes of the manual, through the gateway, on real models. None may reach anything else."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.manual import ROOT, examples
from tests.vllm.conftest import CHAT
from tests.vllm.lifecycle.test_newer_releases import CACHE

pytestmark = [pytest.mark.vllm, pytest.mark.slow, pytest.mark.timeout(1800)]

PAGE = "docs/recipes.md"
STAY_HERE = {
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "NO_PROXY": "*",
    "no_proxy": "*",
}
FACTS = [
    ("The capital of France is", ["Paris", "Rome", "a fish"]),
    ("Bees make", ["honey", "steel", "trains"]),
    ("Two plus two is", ["four", "nine", "blue"]),
    ("The opposite of hot is", ["tepid", "cold", "warm"]),  # so that the score is not simply 1
]
TASKS = {
    "choices": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
    "perplexity": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "generation": {
        "output_type": "generate_until",
        "doc_to_target": " {{choices[0]}}",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 6, "do_sample": False},
    },
}


@pytest.fixture
def run(gateway_url, tmp_path):
    def run(python, *arguments):
        command = [
            python,
            Path(__file__).parent.with_name("offline.py"),
            str(httpx.URL(gateway_url).port),
            *arguments,
        ]
        env = os.environ | STAY_HERE | {"HF_DATASETS_CACHE": str(tmp_path / "datasets")}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run


@pytest.fixture(scope="module")
def python_with_the_libraries():
    """They need other versions of some packages than vLLM does. The environment is kept for later runs."""
    folder, uv = CACHE / f"recipes-python{sys.version_info.minor}", [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--allow-existing", "--python", sys.executable, folder], check=True)
    install = ["pip", "install", "--python", folder, "--upgrade", "--group", "recipes"]
    subprocess.run([*uv, *install], cwd=ROOT, check=True)
    return folder / "bin/python"


def test_a_program_that_reaches_past_the_gateway_fails_even_if_it_hides_the_error(run, site, tmp_path):
    program = f"import urllib.request\ntry: urllib.request.urlopen('{site.url}/hidden')\nexcept OSError: pass"
    (tmp_path / "program.py").write_text(program)
    ran = run(sys.executable, "program.py")
    assert ran.returncode == 1 and "it tried to reach" in ran.stderr
    assert "/listed/hidden" not in site.requested


@pytest.mark.parametrize("library", ["langchain", "llama_index", "litellm"])
def test_a_recipe_finds_the_right_text_and_answers(
    library, python_with_the_libraries, run, gateway_url, chat, mini, tmp_path
):
    recipes = examples(PAGE, "python", {"http://127.0.0.1:8000": gateway_url})
    [recipe] = [code for code in recipes if library in code]
    (tmp_path / "recipe.py").write_text(recipe)
    ran = run(python_with_the_libraries, "recipe.py")
    assert ran.returncode == 0, ran.stderr[-3000:]
    found, _, answer = ran.stdout.partition("\n")
    assert found == "Bees make honey." and "honey" in answer


def test_lm_eval_scores_through_the_gateway_as_it_does_on_transformers(run, gateway_url, chat, tmp_path):
    rows = [json.dumps({"text": text, "choices": choices}) for text, choices in FACTS]
    (tmp_path / "facts.jsonl").write_text("\n".join(rows))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "facts.jsonl"}}}
    (tmp_path / "tasks").mkdir()
    for name, task in TASKS.items():
        task = {"task": f"our_{name}", "test_split": "test", "doc_to_text": "text"} | data | task
        (tmp_path / f"tasks/{name}.yaml").write_text(json.dumps(task))

    (tmp_path / "harness.py").write_text("from lm_eval.__main__ import cli_evaluate; cli_evaluate()")

    def evaluate(name, *model):
        tasks = ["--tasks", *(f"tasks/{task}.yaml" for task in TASKS), "--log_samples", "--output_path", name]
        ran = run(sys.executable, "harness.py", *model, *tasks)
        assert ran.returncode == 0, ran.stderr[-3000:]
        [results] = (tmp_path / name).rglob("results_*.json")
        samples = {}
        for task in TASKS:
            [file] = results.parent.glob(f"samples_our_{task}_*")
            samples[task] = [json.loads(line)["filtered_resps"] for line in file.read_text().splitlines()]
        tables = json.loads(results.read_text())["results"].items()
        scores = {(task, metric): score for task, table in tables for metric, score in table.items()}
        return {key: score for key, score in scores.items() if isinstance(score, float)}, samples

    [command] = examples(PAGE, "sh", {"http://127.0.0.1:8000": gateway_url, "--tasks arc_easy": ""})
    our_scores, ours = evaluate("gateway", *shlex.split(command.replace("\\\n", ""))[1:])
    local = ["--model", "hf", "--device", "cpu", "--model_args", f"pretrained={CHAT},dtype=float32"]
    their_scores, theirs = evaluate("transformers", *local)

    assert our_scores == pytest.approx(their_scores, rel=1e-3)
    assert 0 < our_scores["our_choices", "acc,none"] < 1
    assert our_scores["our_perplexity", "byte_perplexity,none"] > 1
    assert ours["generation"] == theirs["generation"]
    for our_row, their_row in zip(ours["choices"], theirs["choices"], strict=True):
        for (logprob, is_greedy), expected in zip(our_row, their_row, strict=True):
            assert (float(logprob), is_greedy) == (pytest.approx(float(expected[0]), abs=1e-2), expected[1])
