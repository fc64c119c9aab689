"""Draws the README's plot: python -m benchmarks.embedding.plot docs/images/embedding.svg RESULTS.json..."""

import json
import sys
from pathlib import Path
from typing import Any

from benchmarks.support import bars


def draw(results: dict[str, Any]) -> str:
    heading = f"Documents or pairs per second, file to file, on {results['device']} (median of three)"
    groups = {
        title: [
            bars.Bar(name.replace("several", str(own["processes"])), own["per_second"], own.get("our_ratio"))
            for name, own in contenders.items()
        ]
        for title, contenders in results.items()
        if isinstance(contenders, dict)
    }
    return bars.draw(heading, groups)


if __name__ == "__main__":
    target, *sources = map(Path, sys.argv[1:])
    results = {key: value for source in sources for key, value in json.loads(source.read_text()).items()}
    target.write_text(draw(results), encoding="utf-8")
