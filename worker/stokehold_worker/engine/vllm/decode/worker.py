"""vLLM's GPU worker, with our model runner and attention. Only plain values cross to the front end."""

from typing import Any

from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.worker.gpu_worker import Worker

from stokehold_worker.engine.vllm.decode.attention import SharingBackend
from stokehold_worker.engine.vllm.decode.coverage import why_no_bursts, why_no_sharing
from stokehold_worker.engine.vllm.decode.sharing import LEAST_SAVED_BYTES, SharingRunner


class DecodeWorker(Worker):
    model_runner: SharingRunner

    def init_device(self) -> None:
        super().init_device()
        if self.use_v2_model_runner:
            register_backend(AttentionBackendEnum.FLASH_ATTN)(SharingBackend)
            del self.model_runner  # first, so that ours takes over its buffers' memory
            self.model_runner = SharingRunner(self.vllm_config, self.device)

    def compile_or_warm_up_model(self) -> Any:
        if not self.decode_obstacles()["sharing"]:
            self.model_runner.share_prefixes()
        return super().compile_or_warm_up_model()

    def decode_obstacles(self) -> dict[str, str | None]:
        """For each way, why it is not in use."""
        sharing = why_no_sharing(self.vllm_config)
        if not sharing and not self.model_runner.has_one_block_table():
            sharing = "its layers do not all use the cache alike"
        return {"bursts": why_no_bursts(self.vllm_config), "sharing": sharing}

    def share_however_little(self, wanted: bool) -> None:
        """For the check at start, whose prompts are short."""
        self.model_runner.least_saved_bytes = 0 if wanted else LEAST_SAVED_BYTES

    def decode_counts(self) -> dict[str, int]:
        """How often each way has been used."""
        runner = self.model_runner
        return {"bursts": runner.bursts, "sharing": runner.shared_steps, "singles": runner.singles_steps}
