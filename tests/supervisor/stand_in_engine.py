"""For a model's `imports`: the fake engine, after a start that finds files and begins speed-ups."""

import os
import sys
from pathlib import Path

from stokehold_worker.engine.fake import FakeEngine
from stokehold_worker.engine.interface import StartFailure
from stokehold_worker.engine.speedups import speedups
from stokehold_worker.engine.vllm.source import locate


async def start_engine(model):
    for name in ("the first trick", "the second trick"):
        if speedups.begin(name) and name == os.environ.get("DEADLY_SPEEDUP"):
            os.abort()
    if os.environ.get("FAILS_ITS_CHECK") and speedups.begin("the third trick"):
        raise StartFailure("it gives other answers", fatal=False)
    if (clash := Path(os.environ.get("PORT_CLASH", ""))).is_file():
        clash.unlink()
        raise StartFailure("address already in use", fatal=False)
    revision = "fake" if model.backend == "fake" else locate(model).revision
    return await FakeEngine.start(model.model_copy(update={"engine": {"revision": revision}}))


sys.modules["__main__"].start_engine = start_engine
