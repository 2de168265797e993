"""The peak memory of stock mlx-lm, beside what `--fit` predicts.

python -m scripts.benchmark_memory SOURCE... [--context 2048] [--kv-bits N] [--prefill-step-size N]
"""

import argparse
import json
import tempfile
from pathlib import Path

import mlxq
from scripts.measuring import local_copy, print_heading, print_row, run_python

_GENERATE = """
import json, sys
import mlx.core as mx
from mlx_lm.generate import generate_step
from mlx_lm.utils import Path, load_model
model, _ = load_model(Path(sys.argv[1]))
prompt, settings = mx.arange(int(sys.argv[2]) - 5) % 256, json.loads(sys.argv[3])
list(generate_step(prompt, model, max_tokens=4, quantized_kv_start=0, **settings))
print(mx.get_peak_memory(), mx.default_device() == mx.cpu)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sources", nargs="+", help="folders or Hub ids")
    parser.add_argument("--context", type=int, default=2048)
    parser.add_argument("--kv-bits", type=int)
    parser.add_argument("--prefill-step-size", type=int, default=2048)
    arguments = parser.parse_args()
    context = arguments.context
    settings = {"kv_bits": arguments.kv_bits, "prefill_step_size": arguments.prefill_step_size}
    mlxq.tune_cpu()
    print_heading("source", "weights", "cache", "scratch", "CPU's extra", "measured MB", "ratio")
    for source in arguments.sources:
        with tempfile.TemporaryDirectory(dir=".", prefix=".benchmark-") as scratch:
            folder, output = local_copy(source), Path(scratch, "out")
            fit = mlxq.convert_model(
                folder, output, 8, 32, method="rtn", fit="auto", context=context, **settings
            ).fit
            assert fit
            generation = run_python("-c", _GENERATE, output, context, json.dumps(settings))
        peak, on_cpu = generation.stdout.split()
        extra = fit.cpu_extra_bytes * (on_cpu == "True")
        sizes = fit.weights_bytes, fit.cache_bytes, fit.scratch_bytes, extra, int(peak)
        ratio = int(peak) / (fit.peak_bytes + extra)
        print_row(Path(source).name, *(f"{size / 1e6:.0f}" for size in sizes), f"{ratio:.2f}")


if __name__ == "__main__":
    main()
