"""The releases of vLLM that the adapter serves."""

TESTED = ((0, 26), (0, 32))  # the real-engine tests have passed on these, and pip installs no other
TESTED_NAMES = " or ".join(f"{major}.{minor}" for major, minor in TESTED)
OLDEST = TESTED[0]
FAST_DECODE = (0, 26)  # it extends classes that vLLM keeps private, and has run only on this release
