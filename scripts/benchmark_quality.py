"""KL against size for mlxq and for mlx-lm's converters, all scored on one text.

python -m scripts.benchmark_quality SOURCE WORK_FOLDER --text FILE [--plot FILE] [--only WORD]

Checkpoints stay in WORK_FOLDER, and a second run makes only those that are missing.
"""

import argparse
import shutil
from pathlib import Path

import mlxq
from scripts.measuring import local_copy, print_heading, print_row, run_python

_WIDTHS = (3, 4, 5, 6, 8)
# (series, flags). mlx_lm.awq runs far below its defaults, which are too slow for a CPU.
_RUNS = [
    *(("mlx_lm.convert", f"-q --q-bits {bits}") for bits in _WIDTHS),
    ("mlx_lm.convert, mixed", "-q --quant-predicate mixed_4_6"),
    ("mlx_lm.gptq", "--fallback-bits 4 --num-samples 64 --sequence-length 256"),
    ("mlx_lm.awq", "--embed-group-size 64 --num-samples 4 --sequence-length 256 --n-grid 10"),
    *(("mlxq", f"--bits {bits}") for bits in (2, *_WIDTHS)),
    ("mlxq", "--target-bpw 5.0"),
    ("mlxq, distilled", "--distill"),
    *(("mlxq, gptq", f"--method gptq --bits {bits}") for bits in (3, 4)),
    ("mlxq, learned", "--method learned --bits 4"),
    *(("mlxq, best", f"--best --bits {bits}") for bits in (2, 3, 4)),
]
# These are too slow for a CPU.
_PEERS_AT_THEIR_DEFAULTS = [("mlx_lm.awq, default", "--embed-group-size 64"), ("mlx_lm.dwq", "")]


def _cast(source: Path, output: Path, dtype_name: str) -> None:
    import mlx.core as mx

    shutil.copytree(source, output, ignore=shutil.ignore_patterns("*.safetensors"))
    for file in source.glob("*.safetensors"):
        arrays, dtype = mx.load(str(file)), getattr(mx, dtype_name)
        cast = {k: a if a.dtype == mx.uint32 else a.astype(dtype) for k, a in arrays.items()}
        mx.save_safetensors(str(output / file.name), cast, {"format": "mlx"})


def _write_calibration(source: Path, file: Path) -> None:
    """The peers get text that the model wrote itself, as `--method gptq` does."""
    from mlxq.calibration.sets import CalibrationRequest
    from mlxq.runtime.progress import Progress
    from mlxq.source.binding import bind_model, download_and_bind
    from mlxq.source.opening import open_model

    opened = download_and_bind(open_model(source, Progress()), Progress())
    request = CalibrationRequest(lambda: bind_model(opened, Progress()).model, Progress())
    windows = [
        window for batch in opened.task.calibration_set(request).full() for window in batch.tolist()
    ]
    tokenizer = opened.task.preprocessor()
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("\n".join(map(tokenizer.decode, windows)), "utf-8")


def _run_calibrated_peer(tool: str, flags: list[str], source: Path, output: Path) -> None:
    """On a float32 copy, for speed on a CPU. The result goes back to 16 bits, for equal size."""
    work = output.parent
    text, copy, wide = work / "calibration.txt", work / "float32", work / "wide"
    if not text.exists():
        _write_calibration(source, text)
    if not copy.exists():
        _cast(source, copy, "float32")
    shutil.rmtree(wide, ignore_errors=True)
    paths = ["--model", copy, "--mlx-path", wide]
    run_python("-m", "scripts.peers", tool, text, *paths, *flags)
    _cast(wide, output, "bfloat16")


def _make(series: str, flags: list[str], source: Path, output: Path) -> None:
    if series.startswith("mlxq"):
        run_python("-m", "mlxq.convert", source, "-o", output, "--no-check", *flags)
    elif series.startswith("mlx_lm.convert"):
        run_python("-m", "mlx_lm", "convert", "--hf-path", source, "--mlx-path", output, *flags)
    else:
        _run_calibrated_peer(series.partition(",")[0].rpartition(".")[2], flags, source, output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", help="a folder or a Hub id")
    parser.add_argument("work", type=Path)
    parser.add_argument("--text", type=Path, help="to score on (default: mlxq's built-in text)")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--only", default="", help="just the rows that contain this")
    arguments = parser.parse_args()
    mlxq.tune_cpu()
    from mlxq.quality.plots import Point, plot_loss_against_size
    from mlxq.runtime.streams import has_gpu

    source, work = local_copy(arguments.source), arguments.work.absolute()
    work.mkdir(exist_ok=True)
    runs = {
        work / "_".join(f"{series} {flags}".replace(",", "").split()): (series, flags)
        for series, flags in _RUNS + _PEERS_AT_THEIR_DEFAULTS * has_gpu()
        if arguments.only in f"{series} {flags}"
    }
    for output, (series, flags) in runs.items():
        if not output.exists():
            _make(series, flags.split(), source, output)
    results = mlxq.evaluate_models(source, list(runs), text=arguments.text)
    print_heading("converter", "flags", "bits per weight", "KL", "top-1", "perplexity")
    points = []
    for (series, flags), r in zip(runs.values(), results, strict=True):
        metrics = (
            f"{r.bpw:.2f}",
            f"{r.kl:.3g} ± {r.kl_stderr:.1g}",
            f"{r.top1:.1%}",
            f"{r.ppl:.1f}",
        )
        print_row(series.partition(",")[0], f"`{flags}`", *metrics)
        points.append(Point(series, r.bpw, r.kl or 0, r.kl_stderr))
    print(f"\nThe source's perplexity is {results[0].source_ppl:.1f}.")
    if arguments.plot:
        name = Path(arguments.source).name
        plot_loss_against_size(points, "KL from the source", name, arguments.plot)


if __name__ == "__main__":
    main()
