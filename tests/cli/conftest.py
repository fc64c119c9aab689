import json
import sys
from contextlib import ExitStack
from typing import NamedTuple

import pytest

from stokehold_cli.main import main
from tests.cli.commands import STOKEHOLD, Running


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def stokehold(capfd, monkeypatch):
    """Runs a command in this process."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["stokehold", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return Ran(exit.value.code, *capfd.readouterr())

    return run


@pytest.fixture
def launch(tmp_path_factory):
    """Starts a command, and stops it after the test."""
    with ExitStack() as running:

        def launch(*arguments, **options):
            log = tmp_path_factory.mktemp("command") / "output"
            return running.enter_context(Running(log, *STOKEHOLD, *arguments, **options))

        yield launch
