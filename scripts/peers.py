"""Running mlx-lm's calibrated converters on a given text, instead of the data that they download.

python -m scripts.peers gptq|awq|dwq TEXT_FILE [their flags]
"""

import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import mlxq

_VALIDATION_SAMPLES = 8


def _windows(file: Path, tokenizer: Any, count: int, length: int) -> list[list[int]]:
    """Cut `count` windows, going through the text again if it is too short. -1 takes all of it."""
    tokens = tokenizer.encode(file.read_text("utf-8"), verbose=False)
    windows = [tokens[start : start + length] for start in range(0, len(tokens) - length, length)]
    return windows if count < 0 else [windows[number % len(windows)] for number in range(count)]


def _as_array(file: Path, tokenizer: Any, count: int, length: int) -> Any:
    import mlx.core as mx

    return mx.array(_windows(file, tokenizer, count, length))


def _as_samples(file: Path, tokenizer: Any, _: str, count: int, length: int) -> Any:
    samples = [(x, 0) for x in _windows(file, tokenizer, count + _VALIDATION_SAMPLES, length)]
    return samples[_VALIDATION_SAMPLES:], samples[:_VALIDATION_SAMPLES]


def main() -> None:
    tool, file = sys.argv.pop(1), Path(sys.argv.pop(1))
    mlxq.tune_cpu()
    module: Any = import_module(f"mlx_lm.quant.{tool}")
    module.load_data = partial(_as_samples if tool == "dwq" else _as_array, file)
    module.main()


if __name__ == "__main__":
    main()
