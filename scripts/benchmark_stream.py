"""What `--stream` fetches and holds on disk, from an empty cache.

python -m scripts.benchmark_stream REPO OUTPUT [--method imatrix]
"""

import argparse
import os
import stat
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import mlxq


class _Fetched(mlxq.Progress):
    done = 0

    def fetched(self, done: int, total: int) -> None:
        self.done = done


def _disk_bytes(folder: Path) -> int:
    """Return what a folder takes, together with this process's files that have no name."""
    blocks = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                blocks += Path(parent, name).lstat().st_blocks
    for descriptor in os.listdir("/dev/fd"):
        with suppress(OSError):
            status = os.fstat(int(descriptor))
            if stat.S_ISREG(status.st_mode) and status.st_nlink == 0:
                blocks += status.st_blocks
    return 512 * blocks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repo")
    parser.add_argument("output")
    parser.add_argument("--method")
    arguments = parser.parse_args()
    mlxq.tune_cpu()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HF_HUB_CACHE"] = tempfile.tempdir = folder
        sizes = [0]

        def watch() -> None:
            while True:
                sizes.append(_disk_bytes(Path(folder)))
                time.sleep(0.1)

        threading.Thread(target=watch, daemon=True).start()
        progress = _Fetched()
        start = time.monotonic()
        report = mlxq.convert_model(
            arguments.repo,
            arguments.output,
            method=arguments.method,
            stream=True,
            progress=progress,
        )
    source = report.source_bytes
    print(f"source: {source / 1e9:.2f} GB, in {time.monotonic() - start:.0f} s")
    print(f"fetched: {progress.done / 1e9:.2f} GB, {progress.done / source:.2f} of the source")
    print(f"peak disk beside the output: {max(sizes) / 1e9:.2f} GB, {max(sizes) / source:.2f}")


if __name__ == "__main__":
    main()
