"""What the fork server of `early_import` runs, before any engine is forked from it."""

import gc
import importlib
import warnings

# The worker's main module is loaded here on purpose, and each fork runs it again.
warnings.filterwarnings("ignore", ".* found in sys.modules", RuntimeWarning, "runpy")
gc.disable()  # the import makes millions of lasting objects, and hardly any garbage
importlib.import_module("vllm.v1.engine.core")
gc.freeze()  # vLLM collects many times while it loads a model, and would walk them all each time
gc.enable()
