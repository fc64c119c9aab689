"""A vLLM worker extension with which the early process dies, and the packed path breaks the device."""

import os
import sys

from stokehold_worker.engine.vllm.packed.extension import PackedExtension

if "stokehold_worker.engine.vllm.starting.early_import" in sys.modules:
    os._exit(1)


def fault(*_, **__):
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


class Extension(PackedExtension):
    def packed_load(self, task):
        self.model_runner.execute_model = fault  # as on a GPU, where every later call fails too
        fault()
