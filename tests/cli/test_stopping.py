import signal

import pytest

from tests.support.commands import python

STUCK = """
import os, signal, threading, time
from mlxq.cli import main, stopping
stopping._SECONDS_TO_STOP = 1
def work(_):
    {}
main.parse = work
main.program()
"""
ASKED = "os.kill(os.getpid(), signal.SIGTERM)"
WAYS = {
    "a lock is left held": f"(lock := threading.Lock()).acquire()\n    try: {ASKED}\n"
    "    finally: lock.acquire()",
    "a thread never ends": f"threading.Timer(60, os._exit, [0]).start(); {ASKED}",
    "a wait ignores signals": "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]); "
    f"{ASKED}; time.sleep(60); os._exit(0)",
    "cleaning up fails": f"try: {ASKED}\n    finally: threading.Lock().release()",
}


@pytest.mark.parametrize("way", WAYS)
def test_a_command_that_is_asked_to_stop_ends_even_if(way):
    done = python("-c", STUCK.format(WAYS[way]), check=False)
    assert done.returncode == 130 and "error: interrupted" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_failed_command_ends_even_if_the_exit_is_stuck_outside_python():
    stuck = "import atexit, ctypes; atexit.register(ctypes.PyDLL(None).sleep, 60)"
    done = python("-c", STUCK.format(f"{stuck}; raise MemoryError"), check=False)
    assert done.returncode == -signal.SIGALRM and "error: out of memory" in done.stderr


def test_other_signals_do_not_end_it():
    other = "signal.signal(signal.SIGUSR1, print); os.kill(os.getpid(), signal.SIGUSR1)"
    done = python("-c", STUCK.format(f"{other}; time.sleep(1.5); os._exit(7)"), check=False)
    assert done.returncode == 7
