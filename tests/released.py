"""The code of each released commit, to test that its programs and its stored data still work."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RELEASES = ["c7d2d88", "a61dd51"]
SOURCE_FOLDERS = ["core", "producer", "gateway", "worker", "cli"]

# Stored data is tested for every release. These marks narrow the `released` fixture to one.
of_first_release = pytest.mark.parametrize("released", RELEASES[:1], indirect=True)
of_last_release = pytest.mark.parametrize("released", RELEASES[-1:], indirect=True)


@dataclass(frozen=True)
class Release:
    """One commit's files. Its code always runs in a child process, since its packages have today's names."""

    commit: str
    tree: Path

    @classmethod
    def unpack(cls, commit, folder):
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
        assert archive.returncode == 0, f"{commit} needs a full git clone: {archive.stderr.decode()}"
        subprocess.run(["tar", "--extract", "--directory", folder], input=archive.stdout, check=True)
        return cls(commit, folder)

    def environment(self, **variables):
        """For a Python that imports this release, as its own children then do."""
        folders = [str(self.tree / name) for name in SOURCE_FOLDERS if (self.tree / name).is_dir()]
        return os.environ | {"PYTHONPATH": os.pathsep.join(folders)} | variables

    def start(self, *arguments, env=None, **options):
        """`python ARGUMENTS` as a Popen, with text pipes unless `options` say otherwise."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, "-P", *map(str, arguments)]
        return subprocess.Popen(command, env=self.environment(**(env or {})), **(pipes | options))

    def python(self, *arguments, check=True, **options):
        """Runs `python ARGUMENTS` to its end, and gives a CompletedProcess."""
        with self.start(*arguments, **options) as process:
            try:
                stdout, stderr = process.communicate()
            finally:
                process.kill()
        assert process.returncode == 0 or not check, f"{self.commit} exited {process.returncode}:\n{stderr}"
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def stokehold(self, *arguments, **options):
        """Runs this release's `stokehold` command."""
        return self.python("-m", "stokehold_cli", *arguments, **options)

    def script(self, code, *arguments, **options):
        """Runs `code`, which finds `arguments` in sys.argv. Gives what it printed, read as JSON."""
        printed = self.python("-c", textwrap.dedent(code), *arguments, **options).stdout
        return json.loads(printed) if printed else None


TODAY = Release("today", ROOT)
