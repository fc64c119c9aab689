"""Deals the slow tests into ten shares of about equal cost. Each CI run takes one."""

_TOO_LONG_SECONDS = 1800  # a test that raises its `timeout` to this is in no share


def tenth_of(tests, number):
    slow = [test for test in tests if test.get_closest_marker("slow") and not _is_too_long(test)]
    # An engine's start is most of the cost, so those with one are dealt first, and so evenly.
    chosen = set(sorted({_unit_of(test) for test in slow})[number % 10 :: 10])
    return [test for test in slow if _unit_of(test) in chosen]


def _is_too_long(test):
    timeout = test.get_closest_marker("timeout")
    return timeout is not None and timeout.args[0] >= _TOO_LONG_SECONDS


def _unit_of(test):
    """A file's tests that use the engines of vllm/conftest.py stay together, since they share a start."""
    shares_a_start = "warm" in test.fixturenames
    name = test.nodeid.partition("::")[0] if shares_a_start else test.nodeid
    return not test.get_closest_marker("vllm"), name
