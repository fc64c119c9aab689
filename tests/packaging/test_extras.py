"""On a base install, whatever needs an extra names it. test_installs.py makes a real one."""

import subprocess
import sys
import tomllib
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from stokehold import Client, StokeholdError
from stokehold_core.extras import MODULES
from stokehold_core.settings.model import ModelSettings
from stokehold_worker.engine import start_engine
from stokehold_worker.engine.interface import StartFailure

NOT_INSTALLED = dict.fromkeys(module for modules in MODULES.values() for module in modules)


def on_a_base_install(code, *arguments):
    """What a program that fails prints. A module that is None in sys.modules cannot be imported."""
    program = f"import sys; sys.modules.update({NOT_INSTALLED}); {code}"
    ran = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert ran.returncode == 1, ran.stderr
    return ran.stderr


def brought_by(extra):
    """The distributions that installing an extra installs."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    declared = project["optional-dependencies"]
    seen, pending = set(), [("stokehold", extra)]
    while pending:
        name, extra = wanted = pending.pop()
        if wanted in seen:
            continue
        seen.add(wanted)
        with suppress(metadata.PackageNotFoundError):
            lines = declared.get(extra) if name == "stokehold" else metadata.requires(name)
            for need in map(Requirement, lines or []):
                if not need.marker or need.marker.evaluate({"extra": extra}):
                    pending += [(canonicalize_name(need.name), one) for one in ("", *need.extras)]
    return {name for name, _ in seen}


def test_each_extra_brings_the_modules_that_are_looked_for():
    owners = metadata.packages_distributions() | {"vllm": ["vllm"]}  # its CPU builds go by other names
    for extra, modules in MODULES.items():
        brought = brought_by(extra)
        assert [one for one in modules if brought.isdisjoint(map(canonicalize_name, owners[one]))] == []


def test_importing_the_test_fleets_names_the_testing_extra():
    assert on_a_base_install("import stokehold.testing").endswith(" 'stokehold[testing]'\n")


@pytest.mark.parametrize(
    ("command", "extra"),
    [
        ("up model", "worker"),
        ("worker model", "worker"),
        ("gateway", "gateway"),
        ("flower", "flower"),
        ("run in.csv -o out --model m --task embed", "bulk"),
    ],
)
def test_a_command_names_its_extra_in_one_line(command, extra, redis_server):
    arguments = (*command.split(), "--redis-url", redis_server.url)
    [line] = on_a_base_install("from stokehold_cli.main import main; main()", *arguments).splitlines()
    assert line.endswith(f" 'stokehold[{extra}]'")


def test_a_run_from_python_names_the_bulk_extra(monkeypatch, redis_server, tmp_path):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with Client(redis_server.url) as client, pytest.raises(StokeholdError, match="its bulk extra"):
        client.run(["a"], tmp_path / "out", model="m", task="embed")


async def test_a_worker_with_no_vllm_stops_and_names_the_vllm_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(StartFailure, match="its vllm extra") as failure:
        await start_engine(ModelSettings(name="m", model="some/model"))
    assert failure.value.fatal
