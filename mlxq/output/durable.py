"""Making what was written survive a power cut."""

import errno
import fcntl
import os
from contextlib import suppress
from pathlib import Path


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        # On macOS, fsync stops at the drive's cache. Not every volume offers more.
        if hasattr(fcntl, "F_FULLFSYNC"):
            with suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
                return
        os.fsync(descriptor)
    except OSError as error:
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP)):
            raise
    finally:
        os.close(descriptor)


def put_in_place(staged: Path, target: Path) -> None:
    """`target` is either as it was, or all of `staged`."""
    flush(staged)
    os.replace(staged, target)
