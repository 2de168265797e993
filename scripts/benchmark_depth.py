"""How time and peak memory grow from a shallow model to a deep one of the same width.

python -m scripts.benchmark_depth SHALLOW DEEP [flags of mlxq.convert]
"""

import argparse
import json
import tempfile
from pathlib import Path

from scripts.measuring import print_heading, print_row, run_python


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sources", type=Path, nargs=2)
    arguments, flags = parser.parse_known_args()
    print_heading("source", "parameters", "seconds", "peak GiB")
    runs = []
    for source in arguments.sources:
        with tempfile.TemporaryDirectory(dir=".", prefix=".benchmark-") as scratch:
            cost = run_python(
                "-m", "mlxq.convert", source, "-o", out := Path(scratch, "out"), *flags
            )
            parameters = json.loads((out / "mlxq_report.json").read_bytes())["parameters"]
        print_row(source.name, parameters, f"{cost.seconds:.1f}", f"{cost.peak_gib:.2f}")
        runs.append((parameters, cost))
    (short, shallow), (full, deep) = runs
    growth = (deep.peak_gib - shallow.peak_gib) * 2**30 / (full - short)
    print(
        f"\n{deep.seconds / shallow.seconds:.1f} times the time, and {growth:.2f} bytes of memory "
        "for each added parameter."
    )


if __name__ == "__main__":
    main()
