"""What each kind of pruning costs a language model.

python -m scripts.benchmark_pruning SOURCE [--text FILE]
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import mlxq
from scripts.measuring import local_copy, print_heading, print_row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", help="a folder or a Hub id")
    parser.add_argument("--text", type=Path, help="to score on (default: mlxq's built-in text)")
    arguments = parser.parse_args()
    mlxq.tune_cpu()
    import mlx.core as mx

    from mlxq.calibration.sets import CalibrationRequest
    from mlxq.runtime.progress import Progress
    from mlxq.source.binding import download_and_bind
    from mlxq.source.opening import open_model

    source = local_copy(arguments.source)
    opened = download_and_bind(open_model(source, Progress()), Progress())
    batch = mx.concatenate(
        opened.task.calibration_set(CalibrationRequest(lambda: opened.model, Progress())).short()
    )
    kinds: dict[str, tuple[Any, Any]] = {
        "30% of weights": (mlxq.prune, 0.3),
        "2:4": (mlxq.prune, "2:4"),
        "12.5% of MLP channels": (mlxq.prune_channels, 0.125),
    }
    print_heading("removed", "KL by magnitude", "KL with calibration", "size")
    for name, (prune, amount) in kinds.items():
        with tempfile.TemporaryDirectory() as scratch:
            folders = [
                mlxq.save(prune(mlxq.load(source)[0], amount, calibration=given), f"{scratch}/{i}")
                for i, given in enumerate((None, batch))
            ]
            results = mlxq.evaluate_models(source, folders, text=arguments.text, windows=2)
        print_row(name, *(f"{r.kl:.3g}" for r in results), f"{results[0].bytes / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
