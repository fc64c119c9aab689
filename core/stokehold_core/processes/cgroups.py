"""The limits of this process's container, Slurm job or systemd unit, in either version of control groups."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class MemoryLimit(NamedTuple):
    """In bytes. Cached files do not count as used."""

    limit: int
    used: int


def memory_limits(root: Path = Path("/")) -> Iterator[MemoryLimit]:
    for folder in _groups(root, "memory"):
        match _words(folder, "memory.max", "memory.limit_in_bytes"):
            case [limit] if limit != "max":
                words = _words(folder, "memory.stat")
                stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
                names = ("total_rss", "total_shmem") if "total_rss" in stat else ("anon", "shmem")
                yield MemoryLimit(int(limit), sum(stat.get(name, 0) for name in names))


def core_limits(root: Path = Path("/")) -> Iterator[int]:
    for folder in _groups(root, "cpu"):
        match _words(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():
                yield int(quota) // int(period)


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """Its own, and those above. Version 2 has one tree, and version 1 has one for each controller."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            tree, group = root / "sys/fs/cgroup" / controllers, Path(path.lstrip("/"))
            yield from (tree / level for level in (group, *group.parents))


def _words(folder: Path, *names: str) -> list[str]:
    return [
        word for name in names if (folder / name).exists() for word in (folder / name).read_text().split()
    ]
