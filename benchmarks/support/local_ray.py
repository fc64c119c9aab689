"""The environment in which a program's own Ray cluster stays on this machine."""

import os
from pathlib import Path


def ray_environment(home: Path, packages: Path | None = None) -> dict[str, str]:
    """`packages` is a folder that Ray is installed in, apart from the other packages."""
    # Without this file Ray asks the clouds' metadata services where it runs, even with its reports off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    paths = [str(path) for path in (os.environ.get("PYTHONPATH"), packages) if path]
    return os.environ | {
        "HOME": str(home),
        "PYTHONPATH": os.pathsep.join(paths),
        "RAY_ADDRESS": "local",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which means loopback only, on Linux too
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(2**28),
        "RAY_TMPDIR": str(home),
    }
