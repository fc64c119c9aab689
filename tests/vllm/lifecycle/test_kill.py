"""The one kill that `make test` pays for. The slow tests of test_lifecycle.py have the others."""

import pytest

from tests.vllm.kills import assert_kill_9_loses_no_job_and_leaves_no_descendant, engine_core_of

pytestmark = pytest.mark.vllm


def test_kill_9_of_vllms_engine_process_loses_no_job_and_leaves_no_descendant(chat):
    counting = "1, 2, 3, 4, 5, 6,"  # each next token is certain, whatever shares its batch
    assert_kill_9_loses_no_job_and_leaves_no_descendant(
        chat, engine_core_of(chat), counting, {"max_tokens": 48}
    )
