"""How CI's share of the slow tests is chosen."""

from tests.tenths import tenth_of

pytest_plugins = ["pytester"]

SUITE = """
import pytest

@pytest.fixture(scope="module")
def warm(): ...

@pytest.mark.slow
@pytest.mark.vllm
@pytest.mark.parametrize("number", range(3))
def test_shared(warm, number): ...

@pytest.mark.slow
@pytest.mark.vllm
@pytest.mark.parametrize("number", range(9))
def test_own_engine(number): ...

@pytest.mark.slow
@pytest.mark.parametrize("number", range(20))
def test_fake(number): ...

@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_long(): ...

def test_quick(): ...
"""


def test_ten_commits_run_each_slow_test_once_with_one_engine_start_each(pytester):
    pytester.makeini("[pytest]\nasyncio_default_fixture_loop_scope = function\nmarkers =\n slow\n vllm")
    tests = pytester.getitems(SUITE)
    tenths = [[test.name for test in tenth_of(tests, commit)] for commit in range(37, 47)]
    expected = [test.name for test in tests if test.name not in ("test_long", "test_quick")]
    assert sorted(name for tenth in tenths for name in tenth) == sorted(expected)
    for tenth in tenths:
        kinds = [name.partition("[")[0] for name in tenth]
        assert kinds in (["test_shared"] * 3 + ["test_fake"] * 2, ["test_own_engine"] + ["test_fake"] * 2)
