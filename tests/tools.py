"""Programs from outside Python. CI installs them all, so there a missing one is a failure."""

import os
import shutil

import pytest


def tool(*names):
    """The path of the first of these programs that is installed."""
    path = next(filter(None, map(shutil.which, names)), None)
    if not path:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{names[0]} is not on the PATH")
    return path
