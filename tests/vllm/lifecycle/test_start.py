"""What the adapter decides before vLLM is imported, and how it reads vLLM's failures."""

import argparse
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from stokehold_core.settings.model import ModelSettings, argument_name
from stokehold_worker.engine.interface import StartFailure
from stokehold_worker.engine.vllm.source import locate
from stokehold_worker.engine.vllm.starting import arguments, early_import, failures

WRAPPER = RuntimeError("Engine core initialization failed. See root cause above.")
OUT_OF_MEMORY = "OutOfMemoryError: CUDA out of memory. Tried to allocate 896.00 MiB."
FREE_MEMORY = (
    "ValueError: Free memory on device cuda:0 ({}/79.19 GiB) on startup is less than desired GPU memory "
    "utilization (1.0, 79.19 GiB)."
)


@pytest.mark.parametrize(
    ("reported", "busy", "fatal"),
    [
        (OUT_OF_MEMORY, False, True),
        (OUT_OF_MEMORY, True, False),
        ("ValueError: No available memory for the cache blocks.", False, True),
        (FREE_MEMORY.format(12.5), False, False),
        (FREE_MEMORY.format(78.66), False, True),
        ("AssertionError: Error in memory profiling. Initial free memory 70 GiB", False, False),
        ("DistNetworkError: The server socket has failed to listen. name: EADDRINUSE", False, False),
        ("LocalEntryNotFoundError: cannot find the requested files <- ConnectError: refused", False, False),
        ("ValidationError: shutdown_timeout: Input should be greater than or equal to 0", False, True),
        ("RuntimeError: Cannot find any model weights with `some/folder`", False, True),
        ("RuntimeError: NCCL error: unhandled system error", False, False),
        (None, False, False),
    ],
)
def test_only_a_cause_that_cannot_heal_is_fatal(monkeypatch, reported, busy, fatal):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    failure = failures.explain(WRAPPER, reported, busy)
    assert failure.fatal is fatal
    assert (reported or str(WRAPPER)) in str(failure)


@pytest.mark.parametrize(
    ("gpus", "switch", "engine", "wanted"),
    [
        ("3", "", {}, True),
        ("3", "0", {}, False),
        ("3", "", {"numa_bind": True}, False),
        ("0,1", "", {}, False),
        ("0,1", "1", {}, True),
        ("", "", {}, False),
    ],
)
def test_the_early_import_is_the_default_on_one_gpu(monkeypatch, gpus, switch, engine, wanted):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    monkeypatch.setenv("STOKEHOLD_EARLY_IMPORT", switch)
    assert early_import.is_wanted(ModelSettings(name="chat", model="any", engine=engine)) is wanted


@pytest.fixture
def parse():
    parser = argparse.ArgumentParser()
    parser.add_argument("--enforce-eager", action=argparse.BooleanOptionalAction, default=None)
    parser.add_argument("--disable-log-stats", action="store_true")
    parser.add_argument("--max-model-len", type=int)
    parser.add_argument("--names", nargs="+")
    parser.add_argument("--overrides")
    return lambda table: vars(arguments.parse(parser, {argument_name(key): table[key] for key in table}))


def test_engine_arguments_may_be_typed_or_text(parse):
    typed = {"enforce_eager": False, "disable_log_stats": True, "max_model_len": -1, "names": ["a", "b"]}
    text = {"enforce-eager": "false", "disable_log_stats": "true", "max_model_len": "-1", "names": ["a", "b"]}
    assert parse(typed) == parse(text | {"disable_log_requests": "true"}) == typed | {"overrides": None}
    assert parse({"overrides": {"a": True}})["overrides"] == '{"a": true}'


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"enforce_eager": "maybe"}, "enforce_eager must be true or false"),
        ({"max_model_len": "x"}, "max-model-len"),
    ],
)
def test_a_wrong_value_is_fatal_and_named(parse, table, cause):
    with pytest.raises(StartFailure, match=cause) as failure:
        parse(table)
    assert failure.value.fatal


def test_a_folders_revision_follows_its_weights_and_adapters_and_not_its_place(tmp_path):
    def revision(folder, weights, **loras):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "model.safetensors").write_bytes(weights)
        return locate(ModelSettings(name="m", model=str(tmp_path / folder), loras=loras)).revision

    first = revision("here", b"0" * 100_000)
    assert revision("there", b"0" * 100_000) == first
    assert revision("here", b"0" * 99_999 + b"1") != first
    assert revision("there", b"0" * 100_000, extra=str(tmp_path / "here")) != first


@pytest.mark.parametrize(("status", "fatal"), [(404, True), (401, True), (503, False)])
def test_a_model_that_the_hub_lacks_is_fatal_and_a_hub_that_is_down_is_not(tmp_path, status, fatal):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.send_header("Content-Length", "0")
            self.end_headers()

    # In another process, since the hub's client reads its address on import.
    program = """
import time
from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine.vllm.source import StartFailure, locate
time.sleep = lambda seconds: None  # between the client's own tries
try:
    locate(ModelSettings(name="m", model="some/model"))
except StartFailure as failure:
    print(failure.fatal, failure)
"""
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        env = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        said = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
        hub.shutdown()
    assert said.stdout.startswith(f"{fatal} "), said.stderr
    assert "some/model" in said.stdout
