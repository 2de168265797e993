"""Convert files that llama.cpp's `llama-quantize` writes from a real model, and compare the loss.

python -m scripts.check_gguf SOURCE [--text FILE] [--types Q4_0 Q8_0]

The GGUF's own KL is that of its tensors as the `gguf` package dequantizes them.
"""

import argparse
import subprocess
import tempfile
from importlib import import_module
from pathlib import Path

import mlxq
from scripts.measuring import local_copy, print_heading, print_row


def _dequantized(file: Path, source: Path, output: Path) -> Path:
    """Without any of mlxq's readers. For Llama-like models."""
    import gguf
    import mlx.core as mx
    from mlx.utils import tree_flatten

    model, _ = mlxq.load(source)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(model.layers))
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    head, arrays = model.layers[0].self_attn.head_dim, []
    for name, _ in tree_flatten(model.parameters()):
        tensor = stored[names.get_name(name, (".weight",))]
        array = mx.array(gguf.dequantize(tensor.data, tensor.tensor_type))
        if "q_proj" in name or "k_proj" in name:
            array = array.reshape(-1, head // 2, 2, array.shape[1]).swapaxes(1, 2).flatten(0, 2)
        arrays.append((name, array))
    return mlxq.save(model.load_weights(arrays), output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", help="a folder or a Hub id")
    parser.add_argument("--text", type=Path, help="to score on (default: mlxq's built-in text)")
    parser.add_argument("--types", nargs="+", default=["Q4_0", "Q8_0", "Q4_K_M"])
    arguments = parser.parse_args()
    mlxq.tune_cpu()
    write_gguf = import_module("tests.support.gguf_files").write_gguf
    source = local_copy(arguments.source)
    print_heading("type", "layers repacked", "the GGUF's KL", "the result's KL")
    with tempfile.TemporaryDirectory() as name:
        floats = write_gguf(source, Path(name, "f16.gguf"), splitting="smollm")
        for kind in arguments.types:
            file = Path(name, f"{kind}.gguf")
            subprocess.run(["llama-quantize", floats, file, kind], check=True, capture_output=True)
            report = mlxq.convert_model(file, Path(name, kind), check=False)
            folders = [_dequantized(file, source, Path(name, f"{kind}-own")), Path(name, kind)]
            results = mlxq.evaluate_models(source, folders, text=arguments.text, windows=2)
            repacked = sum("repacked" in layer.reason for layer in report.layers)
            print_row(
                kind, f"{repacked} of {len(report.layers)}", *(f"{r.kl:.4g}" for r in results)
            )


if __name__ == "__main__":
    main()
