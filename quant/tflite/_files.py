"""Replacing a file without ever leaving it half written."""

import contextlib
import os
import shutil
import stat
import uuid
from pathlib import Path


def replace_file(path: str | os.PathLike[str], data: bytes) -> None:
    """Write beside the target and rename, keeping its permissions and any symbolic link to it.

    Errors name `path`, and never the temporary file.
    """
    shown = os.fspath(path)
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"save: the folder {str(target.parent)!r} does not exist.")
    _check_replaceable(shown)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, f"save: {error.strerror}", shown) from None
    finally:
        with contextlib.suppress(OSError):  # It has been renamed, or could not be made.
            partial.unlink()


def _check_replaceable(path: str) -> None:
    """Refuse what a rename would replace, but opening it for writing would not."""
    if path.endswith(("/", os.sep)) or os.path.isdir(path):
        raise IsADirectoryError(f"save: {path!r} names a folder. Give the path of a file in it.")
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        return
    if not stat.S_ISREG(mode):
        raise OSError(f"save: {path!r} is a pipe, socket or device. Give the path of a file.")
    # The system lets root write anything, so the file's own bits count too.
    if not mode & 0o222 or not os.access(path, os.W_OK):
        raise PermissionError(
            f"save: {path!r} is read-only. Make it writable, or save under another name."
        )
