"""Keeping each worker's threads on one core, where the workers fill all the cores anyway.

Tiny models hand work from thread to thread all the time, and that costs far less within a core.
mlxq still sees every core, so it makes the same streams and threads as for a user.
"""

import os
import subprocess


def pin_worker():
    worker = os.environ.get("PYTEST_XDIST_WORKER")
    if worker is None or not hasattr(os, "sched_setaffinity"):
        return
    cores = os.sched_getaffinity(0)
    if int(os.environ["PYTEST_XDIST_WORKER_COUNT"]) % len(cores):
        return
    core = sorted(cores)[int(worker.removeprefix("gw")) % len(cores)]
    start_process = subprocess.Popen.__init__

    def start_on_all_cores(*args, **kwargs):
        os.sched_setaffinity(0, cores)
        try:
            start_process(*args, **kwargs)
        finally:
            os.sched_setaffinity(0, {core})

    subprocess.Popen.__init__ = start_on_all_cores
    os.sched_getaffinity = lambda _: cores
    os.sched_setaffinity(0, {core})
