"""How many operations and waits each method would cost a GPU, counted on any device.

python -m scripts.benchmark_launches SOURCE [--methods rtn imatrix ...] [--calibration FILE]
"""

import argparse
import os
import tempfile
from pathlib import Path

import mlxq
from scripts.measuring import local_copy, print_heading, print_row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", help="a folder or a Hub id")
    parser.add_argument("--methods", nargs="+", default=["rtn", "imatrix", "gptq", "learned"])
    parser.add_argument("--calibration", type=Path, help="a text file, which spares the sampling")
    parser.add_argument("--calibration-tokens", type=int)
    arguments = parser.parse_args()
    os.environ["MLXQ_WORK_AS"] = "gpu"
    mlxq.tune_cpu()
    from scripts.counting import counting

    source = local_copy(arguments.source)
    text = {key: getattr(arguments, key) for key in ("calibration", "calibration_tokens")}
    print_heading("method", "operations", "of them launches", "waits", "largest evaluation, TFLOP")
    for method in arguments.methods:
        with tempfile.TemporaryDirectory(dir=".", prefix=".benchmark-") as scratch, counting() as n:
            own = text if method in ("gptq", "learned") else {}
            mlxq.convert_model(source, Path(scratch, "out"), method=method, check=False, **own)
        print_row(method, n.operations, n.launches, n.waits, f"{n.most_flops / 1e12:.2f}")


if __name__ == "__main__":
    main()
