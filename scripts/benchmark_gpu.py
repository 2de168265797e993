"""The time of each method beside the mlx-lm converter that does the same job, and its target.

python -m scripts.benchmark_gpu [--only WORD] [--tiny]

It needs about 25 GB of disk. Each command runs twice, and the second run is timed, so that its
kernels are compiled already.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean

from scripts.measuring import local_copy, print_heading, print_row, run_python

_SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LAYERS_OF_8B = 32
_WINDOW = 128
# For each program that reports it: its arguments, and the GPU's busy percentage in its output.
_METERS = {
    "nvidia-smi": ("--query-gpu=utilization.gpu --format=csv,noheader", r"(\d+) %"),
    "ioreg": ("-r -d 1 -c IOAccelerator", r'"Device Utilization %"=(\d+)'),
}


@dataclass(frozen=True)
class Timing:
    seconds: float
    busy: str = ""


def _watch_gpu(percentages: list[int], finished: threading.Event) -> None:
    for program in filter(shutil.which, _METERS):
        arguments, pattern = _METERS[program]
        while not finished.wait(0.2):
            shown = subprocess.run([program, *arguments.split()], capture_output=True, text=True)
            percentages += map(int, re.findall(pattern, shown.stdout)[:1])


class Bench:
    """Writes the models into a folder, and times converters on them."""

    def __init__(self, folder: Path, tiny: bool) -> None:
        self.folder = folder
        self.tiny = tiny
        self.tokens = 1024 if tiny else 16_384
        self.small_model = local_copy(_SMALL_MODEL)
        self.output = folder / "output"
        self.text = folder / "text.txt"
        self.text.write_text("\n".join(topics.values()), "utf-8")

    def model(self, layers: int, width: int, experts: int = 0, vocabulary: int = 49_152) -> Path:
        width = 128 if self.tiny else width
        folder = self.folder / f"model-{layers}-{experts}-{vocabulary}"
        config: dict[str, object] = {
            "model_type": "qwen3_moe" if experts else "llama",
            "hidden_size": width,
            "intermediate_size": 7 * width // 2,
            "num_hidden_layers": layers,
            "num_attention_heads": width // 64,
            "num_key_value_heads": max(1, width // 256),
            "head_dim": 64,
            "vocab_size": vocabulary,
            "max_position_embeddings": 8192,
            "rms_norm_eps": 1e-5,
            "rope_theta": 500_000.0,
            "tie_word_embeddings": False,
        }
        if experts:
            config |= {"num_experts": experts, "num_experts_per_tok": 8, "norm_topk_prob": True}
            config |= {"moe_intermediate_size": max(64, 3 * width // 8)}
            config |= {"decoder_sparse_step": 1, "mlp_only_layers": []}
        if not folder.exists():
            run_python("-m", "scripts.random_model", folder, self.small_model, json.dumps(config))
        return folder

    def _timed(self, *arguments: object) -> Timing:
        shutil.rmtree(self.output, ignore_errors=True)
        run_python("-m", *arguments, self.output)
        shutil.rmtree(self.output)
        percentages: list[int] = []
        finished = threading.Event()
        threading.Thread(target=_watch_gpu, args=(percentages, finished), daemon=True).start()
        seconds = run_python("-m", *arguments, self.output).seconds
        finished.set()
        return Timing(seconds, f"{fmean(percentages):.0f}%" if percentages else "")

    def ours(self, source: Path, *flags: object) -> Timing:
        return self._timed("mlxq.convert", source, *flags, "-o")

    def stock(self, source: Path) -> float:
        return self._timed("mlx_lm", "convert", "-q", "--hf-path", source, "--mlx-path").seconds

    def peer(self, tool: str, source: Path, *flags: object) -> float:
        command = "scripts.peers", tool, self.text, "--model", source
        return self._timed(*command, *flags, "--mlx-path").seconds

    def gptq(self, source: Path) -> Timing:
        text = "--calibration", self.text, "--calibration-tokens", self.tokens
        return self.ours(source, "--method", "gptq", "--no-check", *text)

    def disk_seconds(self, source: Path) -> float:
        """Time reading the source, and writing as many bytes as the last output has."""
        piece = bytearray(1 << 24)
        size = sum(file.stat().st_size for file in self.output.iterdir())
        start = time.perf_counter()
        for file in source.glob("*.safetensors"):
            with file.open("rb") as stream:
                while stream.readinto(piece):
                    pass
        with tempfile.TemporaryFile(dir=self.folder) as copy:
            copy.writelines(piece for _ in range(0, size, len(piece)))
            os.fsync(copy.fileno())
        return time.perf_counter() - start


def _row(job: str, ours: Timing, rival: str, seconds: float | None, target: str) -> None:
    theirs = [f"{seconds:.1f}", f"{ours.seconds / seconds:.2f}"] if seconds else ["", ""]
    print_row(job, f"{ours.seconds:.1f}", ours.busy, rival, *theirs, target)


def _one_pass(bench: Bench) -> None:
    source = bench.model(_LAYERS_OF_8B, 4096, vocabulary=128_256)
    stock = bench.stock(source)
    rtn = bench.ours(source, "--method", "rtn")
    _row("`rtn`, 8B", rtn, "`mlx_lm.convert -q`", stock, "0.5, or the next row's")
    _row("`rtn`, 8B", rtn, "reading and writing", bench.disk_seconds(source), "1.2")
    _row("the default, 8B", bench.ours(source), "`mlx_lm.convert -q`", stock, "1.5")
    shutil.rmtree(source)


def _dense_gptq(bench: Bench) -> None:
    def whole(one: float, three: float) -> float:
        return one + (three - one) / 2 * (_LAYERS_OF_8B - 1)

    sources = [bench.model(layers, 4096, vocabulary=128_256) for layers in (1, 3)]
    text = "--sequence-length", _WINDOW, "--num-samples", bench.tokens // _WINDOW
    theirs = whole(*(bench.peer("gptq", x, "--fallback-bits", 4, *text) for x in sources))
    one, three = map(bench.gptq, sources)
    ours = Timing(whole(one.seconds, three.seconds), three.busy)
    _row("`gptq`, 8B, from 1 and 3 layers", ours, "`mlx_lm.gptq`", theirs, "0.5, and 300 s")


def _experts(bench: Bench) -> None:
    one, two = (bench.gptq(bench.model(layers, 2048, experts=128)) for layers in (1, 2))
    layer = Timing(two.seconds - one.seconds, two.busy)
    _row("`gptq`, a layer of 128 experts", layer, "", None, "10 s")


def _distill(bench: Bench) -> None:
    """Take the difference between two amounts of text, which leaves out the start-up."""
    source = bench.model(1, 128) if bench.tiny else bench.small_model
    amounts = bench.tokens, 5 * bench.tokens
    flags = "--method", "rtn", "--distill", "--calibration", bench.text, "--distill-tokens"
    short, long = (bench.ours(source, *flags, tokens) for tokens in amounts)
    lengths = "--max-seq-length", _WINDOW + 1, "--batch-size", 8, "--num-samples"
    first, second = (bench.peer("dwq", source, *lengths, tokens // _WINDOW) for tokens in amounts)
    job = f"`--distill`, {amounts[1] - amounts[0]:,} tokens"
    ours = Timing(long.seconds - short.seconds, long.busy)
    _row(job, ours, "`mlx_lm.dwq`", second - first, "0.5")


_JOBS = {"rtn default": _one_pass, "gptq": _dense_gptq, "experts": _experts, "distill": _distill}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help=f"one of: {' '.join(_JOBS)}")
    parser.add_argument("--tiny", action="store_true", help="use tiny shapes, to test this script")
    arguments = parser.parse_args()
    print_heading("job", "seconds", "GPU busy", "against", "its seconds", "ratio", "target")
    with tempfile.TemporaryDirectory(dir=".", prefix=".benchmark-") as scratch:
        bench = Bench(Path(scratch).absolute(), arguments.tiny)
        for names, job in _JOBS.items():
            if arguments.only in names:
                job(bench)


if __name__ == "__main__":
    main()
