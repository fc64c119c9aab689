"""What the fork server of `early_import` runs, before any engine is forked from it."""

import gc
import importlib

gc.disable()  # the import makes millions of lasting objects, and hardly any garbage
importlib.import_module("vllm.v1.engine.core")
gc.freeze()  # vLLM collects many times while it loads a model, and would walk them all each time
gc.enable()
