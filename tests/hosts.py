"""Three hosts for a test, as network namespaces."""

from contextlib import ExitStack, contextmanager

import pytest

from benchmarks.chaos.network import Network
from tests.tools import tool


@contextmanager
def three_hosts():
    tool("ip"), tool("nft")
    with ExitStack() as stack:
        try:
            network = stack.enter_context(Network())
        except PermissionError:
            pytest.skip("only root may make network namespaces")
        yield network
