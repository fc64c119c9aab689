import json
import logging

import pytest

from stokehold import InvalidRequest
from stokehold_core.logs import configure_logging
from tests.support import PATIENCE, eventually, fake_model

logger = logging.getLogger("app")


@pytest.fixture(autouse=True)
def _root_logger_restored(monkeypatch):
    level = logging.root.level
    monkeypatch.setattr(logging.root, "handlers", [])
    yield
    logging.root.setLevel(level)
    logging.captureWarnings(False)


def test_a_record_is_one_line_of_json_with_its_fields(capsys):
    configure_logging(worker="w")
    logger.debug("hidden")
    logger.error("two\nlines \udce9", extra={"job_id": "j", "tries": 2}, exc_info=ValueError("why"))
    entry = json.loads(capsys.readouterr().err)
    expected = {"level": "error", "message": "two\nlines \\udce9", "worker": "w", "job_id": "j", "tries": 2}
    assert expected.items() <= entry.items()
    assert entry["exception"] == "ValueError: why"


def test_readable_lines_cannot_steer_the_terminal_or_forge_a_record(capsys, monkeypatch):
    monkeypatch.setenv("STOKEHOLD_LOG_FORMAT", "text")
    configure_logging()
    logger.info("a\x1b[2J\n12:00:00 error b", extra={"job_id": "j"})
    assert capsys.readouterr().err[9:] == "info    a\\x1b[2J\n    12:00:00 error b  [job_id=j]\n"


def test_a_wrong_level_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("STOKEHOLD_LOG_LEVEL", "loud")
    with pytest.raises(InvalidRequest, match="STOKEHOLD_LOG_LEVEL must be one of debug"):
        configure_logging()


def test_even_debug_logs_hold_job_ids_and_no_prompts(supervise, client, plain, monkeypatch):
    monkeypatch.setenv("STOKEHOLD_LOG_LEVEL", "debug")
    supervisor = supervise(m=fake_model({"fail_on": "boom"}))
    sent = plain.send_task("stokehold.generate", ["classified"], queue="stokehold.m")
    sent.get(PATIENCE)
    ids = {sent.id, client.generate("m", "classified").id, client.generate("m", "classified boom").id}
    eventually(lambda: all(job_id in supervisor.log() for job_id in ids))
    supervisor.stop()
    assert ids <= {json.loads(line).get("job_id") for line in supervisor.log().splitlines()}
    assert "classified" not in supervisor.log()
