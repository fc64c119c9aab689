"""A context for vLLM whose processes are forked from a server that has imported vLLM."""

import gc
import os
from multiprocessing.context import ForkServerContext, ForkServerProcess


class Process(ForkServerProcess):
    """It gets its parent's variables as they are at its start, as a spawned process would."""

    def start(self):
        self.variables = dict(os.environ)
        super().start()

    def run(self):
        gc.freeze()  # vLLM collects many times while it loads a model
        os.environ.update(self.variables)
        super().run()


class Context(ForkServerContext):
    Process = Process
