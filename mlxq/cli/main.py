"""The `mlxq` command. Nothing here or in `arguments` loads MLX before the BLAS is chosen."""

import gc
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from mlxq.cli.arguments import parse
from mlxq.cli.terminal import TerminalProgress
from mlxq.runtime.cpu import tune_cpu
from mlxq.runtime.errors import MlxqError


def main(argv: Sequence[str] | None = None) -> int:
    slow_blas = sys.platform == "linux" and "mlx.core" not in sys.modules and not tune_cpu()
    gc.set_threshold(100_000)  # The imports alone make millions of objects that never die.
    os.environ.setdefault("MLX_ENABLE_TF32", "0")  # Hessians need all of float32.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        arguments = parse(argv)
        with TerminalProgress() as progress:
            if slow_blas and arguments["command"] in ("convert", "evaluate"):
                progress.note("Installing OpenBLAS (libopenblas0) makes this many times faster.")
            import_module(f"mlxq.cli.{arguments.pop('command')}").run(progress, **arguments)
        sys.stdout.flush()
    except MlxqError as error:
        print("error:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("error: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # As under `| head`. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    gc.freeze()  # Spares the exit a walk over all of them.
    return 0
