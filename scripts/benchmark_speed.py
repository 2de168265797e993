"""Time and peak memory of mlxq beside `mlx_lm.convert -q`, and the speed of what they write.

python -m scripts.benchmark_speed SOURCE [--methods rtn imatrix] [--repeats 3] [--tokens 64]
"""

import argparse
import shutil
import tempfile
from pathlib import Path
from statistics import median

from scripts.measuring import Cost, local_copy, print_heading, print_row, run_python

STOCK = "mlx_lm.convert"


def _convert(tool: str, source: Path, output: Path, calibration: Path | None) -> Cost:
    shutil.rmtree(output, ignore_errors=True)
    if tool == STOCK:
        return run_python(
            "-m", "mlx_lm", "convert", "-q", "--hf-path", source, "--mlx-path", output
        )
    text = ["--calibration", calibration] if calibration and tool != "rtn" else []
    return run_python("-m", "mlxq.convert", source, "-o", output, "--method", tool, *text)


def _print_generation(outputs: dict[str, Path], tokens: int, repeats: int) -> None:
    import time

    import mlx.core as mx
    import mlx_lm
    from mlx.utils import tree_map
    from mlx_lm.generate import generate_step, generation_stream

    import mlxq.nn as nn

    models = {tool: mlx_lm.load(str(folder))[0] for tool, folder in outputs.items()}
    held = models["MaybeQuantized layers"] = mlx_lm.load(str(outputs[STOCK]))[0]
    held.update_modules(
        tree_map(nn.MaybeQuantized, held.leaf_modules(), is_leaf=nn.Module.is_module)
    )
    steps: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(repeats):
        runs = {
            name: generate_step(mx.array([1, 2]), m, max_tokens=-1) for name, m in models.items()
        }
        # Token by token in turn, so that a change in the machine's load hits every model alike.
        for number in range(tokens + 1):
            for name, run in runs.items():
                start = time.perf_counter()
                next(run)
                mx.synchronize(generation_stream)
                steps[name] += [time.perf_counter() - start] * (number > 0)
    print()
    print_heading("model", "tokens a second", "ratio")
    for name, seconds in steps.items():
        print_row(
            name, f"{1 / median(seconds):.2f}", f"{median(steps[STOCK]) / median(seconds):.3f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", help="a folder or a Hub id")
    parser.add_argument("--methods", nargs="+", default=["rtn", "imatrix"])
    parser.add_argument("--calibration", type=Path, help="a text file for imatrix and gptq")
    parser.add_argument("--repeats", type=int, default=3, help="medians of this many runs")
    parser.add_argument("--tokens", type=int, default=32, help="to generate; 0 skips that")
    parser.add_argument("--no-stock", action="store_true", help="for a source too large for it")
    arguments = parser.parse_args()
    source = local_copy(arguments.source)
    tools = [STOCK] * (not arguments.no_stock) + arguments.methods
    with tempfile.TemporaryDirectory(dir=".", prefix=".benchmark-") as scratch:
        outputs = {tool: Path(scratch, tool) for tool in tools}
        costs: dict[str, list[Cost]] = {tool: [] for tool in tools}
        for _ in range(arguments.repeats):
            for tool in tools:
                costs[tool].append(_convert(tool, source, outputs[tool], arguments.calibration))
        print_heading("converter", "seconds", "ratio", "peak GiB", "ratio")
        seconds = {tool: median(cost.seconds for cost in own) for tool, own in costs.items()}
        peaks = {tool: median(cost.peak_gib for cost in own) for tool, own in costs.items()}
        for tool in tools:
            ratios = [f"{metrics[tool] / metrics[tools[0]]:.2f}" for metrics in (seconds, peaks)]
            print_row(tool, f"{seconds[tool]:.1f}", ratios[0], f"{peaks[tool]:.2f}", ratios[1])
        if arguments.tokens and not arguments.no_stock:
            _print_generation(outputs, arguments.tokens, arguments.repeats)


if __name__ == "__main__":
    main()
