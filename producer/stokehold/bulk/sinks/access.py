"""An output that is written anew stays the user's own file, with its mode, owner, ACL and links."""

import errno
import os
import shutil
import stat
from contextlib import suppress

from stokehold.bulk.places import Location

_ALL_READ = 0o444


def copy_access(model: Location, target: Location) -> bool:
    """False if the system allowed only a part of it, or there is no such model."""
    if not target.is_local:
        return False
    try:
        shutil.copystat(model.path, target.path)
        os.utime(target.path)
        owner = os.stat(model.path)
        os.chown(target.path, -1, owner.st_gid)
        os.chown(target.path, owner.st_uid, -1)
    except OSError:
        return False
    return True


def guard_state(state: Location, output: Location) -> None:
    """A run's own folder holds copies of rows, so it is open only to those who may read the output."""
    if not (output.is_local and output.exists()):
        return
    inherited, mode = os.stat(state.path).st_mode & stat.S_ISGID, stat.S_IMODE(os.stat(output.path).st_mode)
    copy_access(output, state)
    with suppress(OSError):
        os.chmod(state.path, mode | (mode & _ALL_READ) >> 2 | stat.S_IRWXU | inherited)


def put_in_place(draft: Location, file: Location) -> None:
    """By a rename where that loses nothing. Otherwise the draft is copied in, and only then removed."""
    if not file.is_local:
        return draft.publish(file)
    file = Location(file.fs, os.path.realpath(file.path))
    if not file.exists() or (os.stat(file.path).st_nlink == 1 and copy_access(file, draft)):
        try:
            return draft.publish(file)
        except OSError as error:
            if error.errno not in (errno.EXDEV, errno.EBUSY):  # on another disk, or a mount of its own
                raise
    with draft.open() as new, file.open("wb") as old:
        shutil.copyfileobj(new, old)
    file.sync()
    return draft.remove()


def empty(file: Location) -> None:
    if file.is_local and file.exists():
        os.truncate(file.path, 0)
    else:
        file.remove()
