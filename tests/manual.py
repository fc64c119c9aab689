"""The examples in the README and the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def pages_of(tree):
    return ["README.md", *sorted(f"docs/{page.name}" for page in (tree / "docs").glob("*.md"))]


PAGES = pages_of(ROOT)


def examples(page, language, swaps=None):
    """`swaps` replaces the addresses and paths that a reader would, with those of the test."""
    text = (ROOT / page).read_text()
    for old, new in (swaps or {}).items():
        text = text.replace(old, str(new))
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def run_python(code, **names):
    """The names that the code leaves behind."""
    names["__name__"] = "example"  # Celery names a task after its module
    exec(compile(code, "an example", "exec"), names)
    return names
