"""The command as a child process, for the tests that signal it or leave it running."""

import json
import os
import re
import subprocess
import sys

import psutil

from tests.support import PATIENCE, eventually

STOKEHOLD = (sys.executable, "-m", "stokehold_cli")


class Running:
    def __init__(self, log, *command, env=None, **options):
        self.log = log
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                env=os.environ | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                **options,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.wait()
        finally:
            self.process.kill()

    def output(self):
        return self.log.read_text()

    def until(self, probe):
        def while_alive():
            ended = self.process.poll() is not None
            found = probe()
            assert found or not ended, self.output()
            return found

        return eventually(while_alive)

    def until_it_says(self, words):
        self.until(lambda: words in self.output())
        return self

    def gateway_url(self):
        return re.search(r"^gateway +(\S+)", self.output(), re.MULTILINE)[1]

    def wait(self):
        return self.process.wait(PATIENCE)

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)


def survivors(processes):
    def lives(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if lives(process)]


def listens(port):
    return any(c.status == "LISTEN" and c.laddr.port == port for c in psutil.net_connections("tcp"))


def write_fleet(path, **models):
    path.write_text(json.dumps({"models": models}))
    return path
