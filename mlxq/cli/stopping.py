"""Making sure that a command exits when it receives a signal.

A signal raises KeyboardInterrupt wherever the main thread happens to be. Inside a lock's own code,
that can leave the lock held. While MLX is waiting, such as for a lost rank, it is not raised at
all.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

INTERRUPTED = 130
_SECONDS_TO_STOP = 10


def interrupt_on_signals() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # Under nohup, keep ignoring it.
        signal.signal(signal.SIGHUP, signal.default_int_handler)


def was_interrupted(error: BaseException | None) -> bool:
    """Whether Ctrl-C caused an error. Interrupted code may raise another error as it cleans up."""
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


def _set_deadline() -> None:
    """Set an alarm, which the kernel delivers even if no Python thread can run."""
    signal.alarm(2 * _SECONDS_TO_STOP)


def _watch(signals: int) -> None:
    while os.read(signals, 1)[0] not in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        pass
    _set_deadline()
    time.sleep(_SECONDS_TO_STOP)
    with suppress(OSError):
        os.write(2, b"\nerror: interrupted\n")
    os._exit(INTERRUPTED)


def exit_after(command: Callable[[], int]) -> NoReturn:
    """Exit when the command ends, or soon after a signal. The journal makes both safe."""
    signals, written = os.pipe()
    os.set_blocking(written, False)
    signal.set_wakeup_fd(written)
    threading.Thread(target=_watch, args=(signals,), name="mlxq-stop", daemon=True).start()
    status = command()
    # A launcher may send this signal just as a rank is exiting.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if status:
        _set_deadline()
    sys.exit(status)
