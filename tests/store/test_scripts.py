"""The Lua: where its errors point, and that it agrees with the record that Python declares."""

import re
from importlib.resources import files

import pytest

from stokehold.background import blocking
from stokehold_core.jobs.errors import StoreError
from stokehold_core.store.records import JobRecord

LUA = {script.name: script for script in files("stokehold_core.store").rglob("*.lua")}


def line_named_in(error):
    file, number = re.search(r"(\w+\.lua):(\d+)", str(error)).groups()
    return file, LUA[file].read_text().splitlines()[int(number) - 1]


def test_an_error_in_a_script_names_its_file_and_line(real_bench):
    job, worker = real_bench.submit(), real_bench.worker()
    worker.claim()
    with pytest.raises(StoreError, match=r"the script append\.lua failed") as failure:
        worker.lease.append([(job.id, "no number", 0, b"")])
    file, line = line_named_in(failure.value)
    assert (file, "offset > 0" in line) == ("outcomes.lua", True)


def test_an_error_in_a_shared_file_names_that_file(real_bench):
    real_bench.redis.set("stokehold:suspects:m", "not a list")
    with pytest.raises(StoreError, match=r"the script survey\.lua failed: WRONGTYPE") as failure:
        blocking(real_bench.store.survey)
    file, line = line_named_in(failure.value)
    assert (file, "key('suspects', model)" in line) == ("queues.lua", True)


def test_the_job_record_declares_exactly_the_fields_that_the_scripts_use():
    used = {field for script in LUA.values() for field in re.findall(r"\bjob\.([a-z_]+)", script.read_text())}
    assert used == JobRecord.__annotations__.keys()
