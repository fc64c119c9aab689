"""The product as users get it: in a clean environment, away from the checkout."""

import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import httpx
import pyarrow.parquet as pq
import pytest

from tests.cli.commands import Running, write_fleet
from tests.support import fake_model
from tests.tools import tool

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
FOLDERS = ("core", "producer", "gateway", "worker", "cli")


def run(*command, **options):
    ran = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


def uv(*arguments):
    return run(sys.executable, "-m", "uv", *arguments)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    uv("build", ROOT, "--out-dir", folder)  # by way of the source archive
    return next(folder.glob("*.whl"))


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Gives the bin folder of a new environment."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)

    def install(*requirements):
        uv("venv", "--python", sys.executable, tmp_path / "env")
        uv("pip", "install", "--python", tmp_path / "env", *requirements)
        return tmp_path / "env/bin"

    return install


def up(programs, folder, *options):
    fleet = write_fleet(folder / "fleet.json", m=fake_model())
    env = {"STOKEHOLD_DATA_DIR": str(folder / "data"), "PATH": ""}
    return Running(folder / "output", programs / "stokehold", "up", fleet, *options, env=env)


def test_the_wheel_holds_every_file_of_every_package(wheel):
    sources = {
        path.relative_to(ROOT / folder).as_posix()
        for folder in FOLDERS
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == sources


def test_the_bare_client_is_light_and_runs_a_job(wheel, install, supervise, redis_server):
    programs = install(wheel)
    assert not re.search(
        r"^(torch|vllm|pyarrow|fastapi)", uv("pip", "freeze", "--python", programs.parent), re.M
    )
    loaded = run(programs / "python", "-c", "import sys, stokehold; print(*sys.modules)").split()
    assert not {"torch", "vllm", "celery", "kombu", "numpy"} & set(loaded)
    supervise(m=fake_model())
    assert run(programs / "stokehold", "generate", "m", "hi", "--redis-url", redis_server.url) == " hi\n"
    refused = subprocess.run([programs / "stokehold", "up", "model"], capture_output=True, text=True)
    assert "'stokehold[worker]'" in refused.stderr and "Traceback" not in refused.stderr
    refused = subprocess.run([programs / "python", "-c", "import stokehold.testing"], capture_output=True)
    assert b"'stokehold[testing]'" in refused.stderr


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_the_advice_for_a_missing_extra_works_with_no_checkout(wheel, install, tmp_path, installer):
    programs = install(shutil.copy(wheel, tmp_path))
    (tmp_path / wheel.name).unlink()
    if installer == "pip":
        uv("pip", "install", "--python", programs.parent, "pip")
    refused = subprocess.run([programs / "stokehold", "flower"], capture_output=True, text=True)
    advice = shlex.split(refused.stderr.partition(" extra: ")[2])
    uv(*advice[1:]) if installer == "uv" else run(*advice)
    run(programs / "python", "-c", "import stokehold_cli.flower.server")


def test_pytest_finds_the_memory_fleet_fixture_with_the_testing_extra(wheel, install, tmp_path):
    programs = install(f"{wheel}[testing]")
    uv("pip", "install", "--python", programs.parent, "pytest")
    (tmp_path / "test_app.py").write_text(
        "def test_app(memory_fleet):\n"
        "    assert memory_fleet('m').client.generate('m', 'hi').result(60).text == ' hi'\n"
    )
    assert "1 passed" in run(programs / "pytest", "test_app.py")


def test_the_whole_stack_runs_from_the_wheel(wheel, install, tmp_path):
    programs = install(f"{wheel}[all]")
    with up(programs, tmp_path, "--port", 0, "--flower-port", 0) as stack:
        gateway = stack.until_it_says("is ready").gateway_url()
        assert run(programs / "stokehold", "generate", "m", "hi", "--data-dir", "data") == " hi\n"
        assert httpx.get(f"{gateway}/fleet", follow_redirects=True).text.lower().startswith("<!doctype html")


OLDEST = ("--resolution", "lowest-direct", "--requirement", ROOT / "pyproject.toml")


def test_the_bare_client_runs_a_job_on_the_oldest_libraries_it_allows(
    wheel, install, supervise, redis_server
):
    programs = install(wheel, *OLDEST)
    supervise(m=fake_model())
    assert run(programs / "stokehold", "generate", "m", "hi", "--redis-url", redis_server.url) == " hi\n"


def test_a_stack_and_a_run_work_on_the_oldest_libraries_they_allow(wheel, install, tmp_path):
    extras = ("worker", "embedded", "gateway", "documents", "flower")
    programs = install(wheel, *OLDEST, *(f"--extra={extra}" for extra in extras))
    (tmp_path / "in.csv").write_text("text\nyes\nno\n")
    (tmp_path / "steps.toml").write_text(
        '[steps.answer]\nmodel = "m"\ntask = "generate"\ntemplate = "{text}"\nwhen = "text = \'yes\'"\n'
    )
    with up(programs, tmp_path, "--port", 0, "--flower-port", 0) as stack:
        gateway = stack.until_it_says("is ready").gateway_url()
        assert "stokehold_" in httpx.get(f"{gateway}/metrics").text
        run(
            programs / "stokehold",
            "run",
            "in.csv",
            "-o",
            "out",
            "--steps",
            "steps.toml",
            "--data-dir",
            "data",
        )
    assert pq.read_table("out").sort_by("row")["answer"].to_pylist() == [" yes", None]


def test_workers_run_from_a_git_url_and_up_goes_on_without_the_other_extras(install, tmp_path):
    git, repository = tool("git"), tmp_path / "repository"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, repository / folder)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        run(git, *arguments, cwd=repository)
    programs = install(f"stokehold[worker,embedded] @ git+{repository.as_uri()}")
    shutil.rmtree(repository)
    with up(programs, tmp_path) as stack:
        assert "running with no flower" in stack.until_it_says("is ready").output()
        assert run(programs / "stokehold", "generate", "m", "hi", "--data-dir", "data") == " hi\n"
