"""The few key names that Python needs beside Lua."""

from stokehold_core.jobs.status import PRIORITY_STEPS

# Celery's keys for an unfinished chord: its size, changes to that, its parts' results and ids, its shape.
CHORD_KEY_ENDINGS = (".s", ".t", ".j", ".d", "")
CHORD_SECONDS = 30 * 86_400  # for which a chord's parts may wait


def key(*parts: object) -> str:
    return ":".join(map(str, ("stokehold", *parts)))


def outcome_key(job_id: str) -> str:
    return f"celery-task-meta-{job_id}"


def queue_name(model: str) -> str:
    return f"stokehold.{model}"


def inbox_keys(model: str) -> list[str]:
    """kombu's lists for a model's queue, highest priority first."""
    return [queue_name(model) + (f"\x06\x16{step}" if step else "") for step in PRIORITY_STEPS.values()]
