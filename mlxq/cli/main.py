"""The `mlxq` command. Nothing here or in `arguments` loads MLX before the BLAS is chosen."""

import gc
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

from mlxq.cli.arguments import parse
from mlxq.cli.stopping import INTERRUPTED, exit_after, interrupt_on_signals, was_interrupted
from mlxq.cli.terminal import TerminalProgress
from mlxq.runtime import MlxqError, is_out_of_memory
from mlxq.runtime.cpu.process import tune_cpu
from mlxq.runtime.errors import is_disk_full

_CLEAR_LINE = "\r\x1b[K"


def _fail(cause: object, status: int) -> int:
    with suppress(OSError):  # The terminal may be gone.
        # One of the Hub client's progress bars may have left an unfinished line.
        if sys.stderr.isatty():
            print(end=_CLEAR_LINE, file=sys.stderr)
        print("error:", *str(cause).splitlines(), file=sys.stderr)
    return status


def _set_up_process() -> None:
    """Apply process-wide settings. A command may do this, but a library call must not."""
    gc.set_threshold(100_000)  # The imports alone create millions of objects that are never freed.
    os.environ.setdefault("MLX_ENABLE_TF32", "0")  # Hessians need full float32 precision.
    # The libraries would warn about arguments that the user did not choose.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    logging.basicConfig(level=logging.ERROR)
    if not sys.stderr.isatty():  # The Hub client would draw its progress bars into a log file.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    interrupt_on_signals()


def main(argv: Sequence[str] | None = None) -> int:
    slow_blas = sys.platform == "linux" and "mlx.core" not in sys.modules and not tune_cpu()
    _set_up_process()
    try:
        arguments = parse(argv)
        with TerminalProgress() as progress:
            if slow_blas and arguments["command"] in ("convert", "evaluate"):
                progress.note("Installing OpenBLAS (libopenblas0) makes this many times faster.")
            import_module(f"mlxq.cli.{arguments.pop('command')}").run(progress, **arguments)
        sys.stdout.flush()
    except MlxqError as error:
        return _fail(error, 1)
    except BrokenPipeError:  # For example, after `| head`. Python would report it again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (KeyboardInterrupt, Exception) as error:
        if was_interrupted(error):
            return _fail("interrupted", INTERRUPTED)
        if is_disk_full(error):
            return _fail(f"the disk is full ({error}); make room", 1)
        if not is_out_of_memory(error):
            raise
        return _fail("out of memory; close other programs, and run the same command to resume", 1)
    gc.freeze()  # Skip the final garbage collection over all those objects.
    return 0


def _replace_closed_streams() -> None:
    """Point closed standard streams at the null device, before a file can take their numbers."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # Each open takes the lowest free descriptor.
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115


def program(*command: str) -> NoReturn:
    """Run `main` in a process that does nothing else, and exit."""
    _replace_closed_streams()
    exit_after(lambda: main([*command, *sys.argv[1:]]))
