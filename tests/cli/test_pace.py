"""The line that shows a run's progress."""

import pytest

from stokehold import RunSummary
from stokehold_cli.commands.run import _pace


@pytest.mark.parametrize(("is_update", "rate"), [(False, "1.0 rows/s"), (True, "100 rows/s")])
def test_kept_rows_count_towards_the_pace_only_in_an_update(is_update, rate):
    now = RunSummary(ok=1000, resumed=990, total=2000, seconds=10)
    assert f", {rate}, " in _pace(now, is_update)
