"""Replicas that load side by side, on real vLLM."""

import pytest

from stokehold_core.settings.model import ModelSettings
from stokehold_worker.supervisor.layout.gpus import Gpu
from stokehold_worker.supervisor.layout.placement import Placement
from stokehold_worker.supervisor.loading import Turn
from tests.vllm.conftest import CHAT

pytestmark = [pytest.mark.vllm, pytest.mark.slow]


def test_an_engine_that_is_given_a_cache_size_takes_just_that_and_reports_it(warm):
    model = ModelSettings(name="sibling", model=CHAT, engine={"max_model_len": 256, "max_num_seqs": 4})
    turn = Turn(Placement(model, 1, (Gpu("0"),)), given_blocks=37)
    with warm("sibling", model=CHAT, engine=turn.model.engine) as sibling:
        assert sibling.worker().engine.cache_blocks == 37
        assert "Paris" in sibling.generate("The capital of France is", max_tokens=4, temperature=0).text
