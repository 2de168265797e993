"""The setup and error handling around every long-running public function."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from mlxq.runtime.errors import DeviceError, OutputError, is_disk_full, is_gpu_interruption
from mlxq.runtime.memory import bounded_cache
from mlxq.runtime.wording import one_line


@contextmanager
def _kept_awake() -> Iterator[None]:
    """Keep an idle Mac from sleeping.

    With `-w`, the helper also exits if this process is killed.
    """
    program = shutil.which("caffeinate")
    if program is None:
        yield
        return
    command = [program, "-i", "-w", str(os.getpid())]
    nowhere = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=nowhere, stdout=nowhere, stderr=nowhere) as helper:
        try:
            yield
        finally:
            helper.kill()


@contextmanager
def long_work() -> Iterator[None]:
    """Keep a Mac awake, limit MLX's buffer cache, and report a full disk or an interrupted GPU.

    The work is not retried in this process, because the arrays in flight may be corrupt.
    """
    try:
        with _kept_awake(), bounded_cache():
            yield
    except OSError as error:
        if not is_disk_full(error):
            raise
        file = error.filename or "a temporary file"
        raise OutputError(f"cannot write {file}: {error.strerror}; make room") from error
    except RuntimeError as error:
        if not is_gpu_interruption(error):
            raise
        raise DeviceError(
            f"macOS interrupted the GPU ({one_line(error)}); close programs that use it heavily, "
            "and run this again: a conversion resumes from the work that it finished"
        ) from error
