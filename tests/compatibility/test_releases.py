"""The `released` fixture really runs a release, and the variables that its manual named still count."""

import re
from pathlib import Path

from tests.released import ROOT, SOURCE_FOLDERS


def test_a_release_runs_its_own_code(released):
    code = """
        import json, stokehold, stokehold_core
        print(json.dumps([stokehold.__file__, stokehold_core.__file__]))
    """
    assert all(Path(file).is_relative_to(released.tree) for file in released.script(code))


def test_each_documented_environment_variable_is_still_in_the_source(released):
    manual = "".join(page.read_text() for page in (released.tree / "docs").glob("*.md"))
    source = "".join(file.read_text() for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*.py"))
    variables = set(re.findall(r"STOKEHOLD_[A-Z_]+", manual))
    assert "STOKEHOLD_REDIS_URL" in variables
    assert [name for name in variables if f'"{name}"' not in source] == []
