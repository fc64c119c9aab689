"""The client, installed into an app that already has an old Celery and redis-py."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import fake_model

pytestmark = pytest.mark.slow

HERE = Path(__file__).parents[1]


def run(*command, **options):
    ran = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


@pytest.mark.parametrize(
    "pins",
    [["celery==5.3.0", "kombu==5.3.0", "redis==5.3.0"], ["celery[redis]==5.6.*"]],
    ids=["the lowest", "celery 5.6"],
)
def test_the_client_and_the_signatures_work_beside(pins, supervise, redis_server, tmp_path):
    uv, environment = (sys.executable, "-m", "uv"), tmp_path / "env"
    run(*uv, "venv", "--python", sys.executable, environment)
    run(*uv, "pip", "install", "--python", environment, HERE.parents[1], *pins)
    supervise(m=fake_model({"token_seconds": 0.001}))
    printed = run(environment / "bin/python", "-I", HERE / "existing_app.py", redis_server.url, cwd=tmp_path)
    assert printed == "all worked\n"
