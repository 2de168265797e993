"""Write tests/data/packed_layers.npz: one random layer, as each format's makers pack it.

Needs torch and compressed-tensors, and the unpacked sources of AutoAWQ, AutoGPTQ and GPTQModel.
Those three need a GPU to import, so their packing functions alone are run, from their files.

python -m scripts.make_packed_fixtures AUTOAWQ_DIR AUTOGPTQ_DIR GPTQMODEL_DIR
"""

import ast
import math
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import transformers
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

ROWS, WIDTH, GROUP = 32, 128, 64


def _definition(file: Path, name: str, **context: Any) -> Any:
    tree = ast.parse(file.read_text())
    node = next(n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef) and n.name == name)
    node.decorator_list = []
    scope = {"torch": torch, "nn": torch.nn, "np": np, "math": math, **context}
    exec("from __future__ import annotations\n" + ast.unparse(node), scope)
    return scope[name]


def _layer(bits: int, least_zero: int = 1) -> tuple[Any, Any, Any]:
    """A linear layer that lies on a grid, and that grid's scales and zero points."""
    torch.manual_seed(bits)
    scales = (torch.randint(8, 16, (ROWS, WIDTH // GROUP)) / 1024).half().float()
    zeros = torch.randint(least_zero, 2**bits, scales.shape).float()
    codes = torch.randint(0, 2**bits, (*scales.shape, GROUP))
    linear = torch.nn.Linear(WIDTH, ROWS, bias=False)
    linear.weight.data = ((codes - zeros[..., None]) * scales[..., None]).flatten(1)
    return linear, scales, zeros


def _awq(root: Path) -> dict[str, Any]:
    file, (linear, scales, zeros) = root / "awq/modules/linear/gemm.py", _layer(4, 0)
    pack = _definition(file, "from_linear", get_best_device=lambda: "cpu")
    shell = SimpleNamespace(w_bit=4, in_features=WIDTH)
    pack(lambda *_: shell, linear, 4, GROUP, scales=scales.T, zeros=zeros.T)
    return {
        "expected": linear.weight.data,
        "qweight": shell.qweight,
        "qzeros": shell.qzeros,
        "scales": shell.scales,
    }


def _gptq(root: Path, bits: int, zero_shift: int = 0) -> dict[str, Any]:
    """`pack` stores each zero point less one. With `zero_shift` 1 the result is version 2."""
    file, (linear, scales, zeros) = (
        root / "auto_gptq/nn_modules/qlinear/qlinear_cuda_old.py",
        _layer(bits, 1 - zero_shift),
    )
    expected, shell = (
        linear.weight.data.clone(),
        SimpleNamespace(bits=bits, infeatures=WIDTH, group_size=GROUP),
    )
    linear.weight.data -= zero_shift * scales.repeat_interleave(GROUP, 1)
    _definition(file, "pack", transformers=transformers)(
        shell, linear, scales, zeros + zero_shift, None
    )
    return {
        "expected": expected,
        "qweight": shell.qweight,
        "qzeros": shell.qzeros,
        "scales": shell.scales.half(),
    }


def _gptqmodel(root: Path, version_2: dict[str, Any], bits: int) -> dict[str, Any]:
    quiet = SimpleNamespace(info=SimpleNamespace(once=print))
    convert = _definition(
        root / "gptqmodel/utils/model.py",
        "convert_gptq_v2_to_v1_format_module",
        log=quiet,
        BaseQuantLinear=SimpleNamespace,
    )
    shell = SimpleNamespace(
        qzeros=version_2["qzeros"].clone(), qzero_format=lambda **_: None, bits=bits
    )
    convert(shell, SimpleNamespace(bits=bits, pack_dtype=torch.int32))
    return version_2 | {"qzeros": shell.qzeros}


def _compressed(bits: int, symmetric: bool) -> dict[str, Any]:
    linear, scales, zeros = _layer(bits, 0)
    zeros -= 2 ** (bits - 1)
    weight = linear.weight.data + symmetric * (zeros * scales).repeat_interleave(GROUP, 1)
    arguments = QuantizationArgs(num_bits=bits, group_size=GROUP, symmetric=symmetric)
    state = {"weight": weight, "weight_scale": scales}
    if not symmetric:
        state["weight_zero_point"] = zeros.to(torch.int8)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    return {"expected": weight, **PackedQuantizationCompressor.compress(state, scheme)}


def main() -> None:
    import transformers.pytorch_utils  # noqa: F401

    awq, auto_gptq, gptqmodel = map(Path, sys.argv[1:])
    layers = {"awq-4": _awq(awq)}
    for bits in (2, 3, 4, 8):
        layers[f"gptq-{bits}"], layers[f"gptq_v2-{bits}"] = (
            _gptq(auto_gptq, bits, s) for s in (0, 1)
        )
        if bits != 3:
            layers[f"gptqmodel-{bits}"] = _gptqmodel(gptqmodel, layers[f"gptq_v2-{bits}"], bits)
        layers[f"compressed-{bits}"] = _compressed(bits, symmetric=False)
        layers[f"compressed_symmetric-{bits}"] = _compressed(bits, symmetric=True)
    arrays = {f"{name}/{k}": v.numpy() for name, layer in layers.items() for k, v in layer.items()}
    np.savez_compressed(Path(__file__).parents[1] / "tests/data/packed_layers.npz", **arrays)


if __name__ == "__main__":
    main()
