"""Where a command's time goes, in each of its Python processes, from samples of their stacks."""

import itertools
import json
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

Frame = list[str]  # a module and a function
Samples = list[tuple[float, float, list[Frame]]]  # each with its start and length

_SHOWN = ("stokehold", "vllm", "sentence_transformers", "__main__", "__mp_main__")
_IDLE = {
    "wait",
    "select",
    "_worker",
    "run",
    "_send_heartbeats",
    "readinto",
    "get",
    "poll",
    "blocking",
    "main",
}
_DEEPEST_IMPORT = 2


def environment(folder: Path) -> dict[str, str]:
    """For a command whose samples are to go in `folder`."""
    folder.mkdir()
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"TIMELINE_FOLDER": str(folder), "PYTHONPATH": os.pathsep.join(paths)}


def lines(folder: Path, began: float, least_seconds: float = 0.25) -> Iterator[str]:
    """A tree of calls for each thread, in order of time. Shorter calls than `least_seconds` are left out."""
    for file in sorted(folder.iterdir(), key=lambda file: int(file.stem)):
        command, *samples = map(json.loads, file.read_text().split("\n")[:-1] or ["[]"])
        threads: dict[str, Samples] = defaultdict(list)
        for (at, stacks), (until, _) in itertools.pairwise(samples):
            for thread, stack in stacks.items():
                if stack[-1][1] not in _IDLE:
                    threads[thread].append((at - began, until - at, _telling(stack)))
        if threads:
            span = f"{samples[0][0] - began:.1f} to {samples[-1][0] - began:.1f} s"
            yield f"process {file.stem}, {span}: {' '.join(command[1:]):.100}"
        for thread_samples in threads.values():
            yield from _tree(thread_samples, least_seconds, 0)


def _telling(stack: list[Frame]) -> list[Frame]:
    frames, imports = [], 0
    for module, function in stack:
        if function == "<module>" and module not in ("__main__", "__mp_main__"):
            frames.append(["import", module])
            if (imports := imports + 1) == _DEEPEST_IMPORT:
                break
        elif module.startswith(_SHOWN) and not imports and not function.endswith("wrapper"):
            frames.append([module.rpartition(".")[2], function])
    return frames if imports else [*frames, ["in", ".".join(stack[-1])]]


def _tree(samples: Samples, least_seconds: float, depth: int, indent: int = 0) -> Iterator[str]:
    whole = sum(seconds for _, seconds, _ in samples)
    for frame, group in itertools.groupby(samples, lambda sample: sample[2][depth : depth + 1]):
        call = list(group)
        if not frame or (seconds := sum(seconds for _, seconds, _ in call)) < least_seconds:
            continue
        below = list(_tree(call, least_seconds, depth + 1, indent + (seconds < whole)))
        if seconds < whole or not below:  # a call that takes all of its caller's time says nothing new
            yield f"{call[0][0]:6.1f} {seconds:5.1f} s {'  ' * indent}{' '.join(frame[0])}"
        yield from below
