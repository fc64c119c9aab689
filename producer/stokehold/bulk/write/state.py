"""The folder that holds a run's lock, checkpoint and drafts.

It lies beside the output, since Polars reads no folder that holds anything but the table.
"""

import os

from stokehold.bulk.places import Place


def state_folder(output: Place, *, is_folder: bool) -> Place:
    """Earlier releases put it inside a folder of Parquet, where it stays until a run of that has ended."""
    if not is_folder:
        return Place(output.fs, f"{output.path}.run")
    inside = output / "_run"
    return inside if output.fs.exists((inside / "checkpoint").path) else beside(output) or inside


def beside(folder: Place) -> Place | None:
    """None for a whole bucket or disk, and where nothing can be written beside the folder."""
    path = os.path.realpath(folder.path) if folder.is_local else folder.path
    state = Place(folder.fs, f"{path}.run")
    if not folder.is_local:
        return state if "/" in path else None
    parent = os.path.dirname(path)
    is_closed = os.path.exists(parent) and not os.access(parent, os.W_OK) and not os.path.exists(state.path)
    return None if is_closed or os.path.ismount(path) else state
