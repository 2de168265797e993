"""What ten times the usual calibration costs: in tokens, and in the size of the file.

python -m scripts.benchmark_calibration SOURCE
"""

import argparse
import tempfile
from pathlib import Path

from scripts.measuring import local_copy, print_heading, print_row, run_python

_USUAL_TOKENS, _USUAL_BYTES = 8192, 6_000_000
_WRITE_TEXT = """
import pathlib, sys
from mlxq.calibration.windows import built_in_texts
text, size = "\\n".join(built_in_texts()).encode(), int(sys.argv[2])
pathlib.Path(sys.argv[1]).write_bytes(text * (size // len(text)))
"""
_READ_TEXT = """
import sys, time
from pathlib import Path
from mlxq import Progress
from mlxq.source.binding import BoundModel, bind_model, download_and_bind, runs_packed
from mlxq.source.opening import OpenedSource, Provenance, open_model
from mlxq.storage.formats.calibration import read_calibration
from mlxq.calibration.windows import document_windows
tokenizer, start = open_model(sys.argv[1], Progress()).task.tokenizer, time.perf_counter()
texts = read_calibration(Path(sys.argv[2]), Progress())
document_windows(texts, tokenizer, int(sys.argv[3]), Progress())
print(time.perf_counter() - start)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", help="a folder or a Hub id")
    source = local_copy(parser.parse_args().source)
    with tempfile.TemporaryDirectory(dir=".", prefix=".benchmark-") as scratch:
        usual, large = Path(scratch, "usual.txt"), Path(scratch, "large.txt")
        print_heading("file, MB", "seconds to read it and choose its windows")
        for file, size in ((usual, _USUAL_BYTES), (large, 10 * _USUAL_BYTES)):
            run_python("-c", _WRITE_TEXT, file, size)
            seconds = float(run_python("-c", _READ_TEXT, source, file, _USUAL_TOKENS).stdout)
            print_row(size // 10**6, f"{seconds:.2f}")
        print()
        print_heading("tokens", "seconds to convert", "peak GiB")
        for tokens in (_USUAL_TOKENS, 10 * _USUAL_TOKENS):
            flags = ["--calibration", usual, "--calibration-tokens", tokens, "--no-check"]
            cost = run_python("-m", "mlxq.convert", source, "-o", f"{scratch}/{tokens}", *flags)
            print_row(f"{tokens:,}", f"{cost.seconds:.0f}", f"{cost.peak_gib:.2f}")


if __name__ == "__main__":
    main()
