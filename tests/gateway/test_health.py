"""The gateway is ready exactly while Redis takes writes. tests/faults/test_full_redis.py has a full one."""

from pathlib import Path

import httpx
import pytest

from stokehold_core.connection import connect, text
from tests.support import PATIENCE, eventually, fake_model

JOB = {"model": "chat", "kind": "generate", "input": "a"}


def fail_to_save(redis):
    """Redis then refuses writes with MISCONF, as it does on a full disk."""
    settings = redis.config_get("dir", "dbfilename")
    snapshot = Path(text(settings["dir"]), text(settings["dbfilename"]))
    snapshot.unlink(missing_ok=True)
    snapshot.mkdir()
    redis.config_set("save", "3600 1")
    redis.bgsave()
    return "save", ""


def lack_replicas(redis):
    redis.config_set("min-replicas-to-write", 1)
    return "min-replicas-to-write", 0


@pytest.mark.parametrize("fault", [fail_to_save, lack_replicas])
def test_it_is_not_ready_while_redis_answers_but_takes_no_job(start_gateway, redis_server, fault):
    gateway = start_gateway(chat=fake_model())
    with httpx.Client(base_url=gateway.url, timeout=PATIENCE) as http, connect(redis_server.url) as redis:

        def statuses():
            return [http.get(path).status_code for path in ("/health", "/v2/health/ready", "/v2/health/live")]

        assert statuses() == [200, 200, 200]
        cure = fault(redis)
        eventually(lambda: not http.post("/v1/jobs", json=JOB).is_success)
        assert statuses() == [503, 503, 200]
        redis.config_set(*cure)
        eventually(lambda: statuses() == [200, 200, 200])
        assert http.post("/v1/jobs", json=JOB).status_code == 202
