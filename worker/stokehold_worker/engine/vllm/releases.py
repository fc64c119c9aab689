"""The releases of vLLM that the adapter serves."""

from typing import Any

from stokehold_worker.engine.interface import StartFailure

TESTED = ((0, 26), (0, 32))  # the real-engine tests have passed on these, and pip installs no other
TESTED_NAMES = " or ".join(f"{major}.{minor}" for major, minor in TESTED)
FAST_DECODE = (0, 26)  # it extends classes that vLLM keeps private, and has run only on this release


def check_release(vllm: Any) -> str | None:
    """For a vLLM that was not installed with Stokehold. Refuses one too old, and returns any warning."""
    release = vllm.__version_tuple__[:2]
    if release < TESTED[0]:
        raise StartFailure(f"vLLM {vllm.__version__} is too old: install {TESTED_NAMES}", fatal=True)
    if release not in TESTED:  # a new model may need a new release
        return f"vLLM {vllm.__version__} was never tested: if a model fails, install {TESTED_NAMES}"
    return None
