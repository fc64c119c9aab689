"""The run command, as a process."""

import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def command(url, *words, model="m", **options):
    """`stokehold run`, in a process that does not outlive the test."""
    line = [sys.executable, "-m", "stokehold_cli", "run", "--redis-url", url]
    line += ["--model", model] if model else []
    line += map(str, words)
    with subprocess.Popen(
        line, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options
    ) as process:
        try:
            yield process
        finally:
            process.kill()
