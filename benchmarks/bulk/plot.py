"""Draws the README's plot from the results of generation.py, each in a file that is named for its model.

python -m benchmarks.bulk.plot docs/images/generation.svg 'NVIDIA H200' 8B.json 0.6B.json
"""

import json
import sys
from pathlib import Path

from benchmarks.bulk.comparison import CASES, OURS
from benchmarks.support import bars


def groups_in(source: Path) -> dict[str, list[bars.Bar]]:
    results, groups = json.loads(source.read_text()), {}
    for name, case in CASES.items():
        rates = {
            key.removeprefix(f"{name}: "): figures["per_second"]
            for key, figures in results.items()
            if key.startswith(f"{name}: ") and isinstance(figures, dict)
        }
        if ours := rates.pop(OURS, None):
            theirs = [bars.Bar(side, rate, ours / rate) for side, rate in rates.items()]
            groups[f"{source.stem}, {case.title}"] = [bars.Bar(bars.OURS, ours, None), *theirs]
    return groups


if __name__ == "__main__":
    target, device, *sources = sys.argv[1:]
    groups = {title: group for source in sources for title, group in groups_in(Path(source)).items()}
    heading = f"Output tokens per second, file to file, on {device} (median of three)"
    Path(target).write_text(bars.draw(heading, groups), encoding="utf-8")
