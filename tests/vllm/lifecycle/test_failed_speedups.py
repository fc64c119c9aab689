import os
from pathlib import Path

import pytest

from tests.vllm.conftest import MINI

pytestmark = [pytest.mark.vllm, pytest.mark.slow]


def test_a_real_engine_comes_up_without_each_speedup_that_killed_its_start(warm):
    env = {"STOKEHOLD_EARLY_IMPORT": "1", "TORCHDYNAMO_DISABLE": "1"}
    env["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH", "")])
    engine = {"max_num_seqs": 32, "worker_extension_cls": "tests.vllm.faulty_speedups.Extension"}
    with warm("faulty", model=MINI, engine=engine, env=env) as model:
        assert model.embed("Hi").vectors.shape == (1, 384)
        worker = model.worker()
    assert (worker.restarts, worker.engine.packed) == (2, False)
    assert "without the early import" in worker.detail
    assert "without the packed path, with which a start failed (RuntimeError: CUDA error" in worker.detail
