"""The peak memory of stock mlx-lm, beside what `--fit` predicts.

python -m scripts.benchmark_memory SOURCE... [--context 2048]
"""

import argparse
import tempfile
from pathlib import Path

import mlxq
from scripts.measuring import local_copy, print_heading, print_row, run_python

_GENERATE = """
import sys
import mlx.core as mx
from mlx_lm.generate import generate_step
from mlx_lm.utils import Path, load_model
model, _ = load_model(Path(sys.argv[1]))
list(generate_step(mx.arange(int(sys.argv[2]) - 5) % 256, model, max_tokens=4))
print(mx.get_peak_memory(), mx.default_device() == mx.cpu)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sources", nargs="+", help="folders or Hub ids")
    parser.add_argument("--context", type=int, default=2048)
    arguments = parser.parse_args()
    context = arguments.context
    mlxq.tune_cpu()
    print_heading("source", "weights", "cache", "scratch", "CPU's extra", "measured MB", "ratio")
    for source in arguments.sources:
        with tempfile.TemporaryDirectory(dir=".", prefix=".benchmark-") as scratch:
            folder, output = local_copy(source), Path(scratch, "out")
            fit = mlxq.convert_model(folder, output, method="rtn", fit="auto", context=context).fit
            assert fit
            peak, on_cpu = run_python("-c", _GENERATE, output, context).stdout.split()
        extra = fit.cpu_extra_bytes * (on_cpu == "True")
        sizes = fit.weights_bytes, fit.cache_bytes, fit.scratch_bytes, extra, int(peak)
        ratio = int(peak) / (fit.peak_bytes + extra)
        print_row(Path(source).name, *(f"{size / 1e6:.0f}" for size in sizes), f"{ratio:.2f}")


if __name__ == "__main__":
    main()
