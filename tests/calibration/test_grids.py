"""Weights that were rounded before, and stored as floats."""

import gguf
import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlxq
from mlxq import MlxqWarning, Scheme, convert_model
from mlxq.calibration.grids import find_grids
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.solvers.given_grid import on_given_grid
from mlxq.tensor.solvers.search import weighted_search
from tests.support.models import (
    assert_same_tensors,
    change_tensors,
    other_warnings,
    relative_error,
    stock_model,
    tensors_of,
)

UP = "model.layers.0.mlp.up_proj"
# What rounding to bfloat16 does by itself is 0.0017.
LOSSLESS = 0.004


def through_ggml(kind):
    kind = gguf.GGMLQuantizationType[kind]
    return lambda x: mx.array(gguf.dequantize(gguf.quantize(np.array(x), kind), kind))


def per_channel(top):
    return lambda x: mx.round(x / (step := mx.abs(x).max(1, keepdims=True) / top)) * step


def ternary(x):
    return mx.clip(mx.round(x / mx.abs(x).mean()), -1, 1) * mx.abs(x).mean()


def through_mlx(**arguments):
    return lambda x: mx.dequantize(*mx.quantize(x, **arguments), **arguments).astype(mx.float32)


ROUNDINGS = {
    "q4_0": (through_ggml("Q4_0"), Scheme.for_mlx(4, 32)),
    "q4_1": (through_ggml("Q4_1"), Scheme.for_mlx(4, 32)),
    "q5_0": (through_ggml("Q5_0"), Scheme.for_mlx(5, 32)),
    "int4 by channel": (per_channel(7), Scheme.for_mlx(4, 128)),
    "int8 by channel": (per_channel(127), Scheme.for_mlx(8, 128)),
    "ternary": (ternary, Scheme.for_mlx(2, 128)),
    "binary": (lambda x: 0.03 * mx.sign(x), Scheme.for_mlx(2, 128)),
    "mlx 3-bit": (through_mlx(bits=3, group_size=64), Scheme.for_mlx(3, 64)),
    "mlx 6-bit": (through_mlx(bits=6, group_size=64), Scheme.for_mlx(6, 64)),
    "mxfp4": (through_mlx(mode="mxfp4"), Scheme("mxfp4")),
}


def round_model(folder, name, only=""):
    matrices = {k: x for k, x in tensors_of(folder).items() if x.ndim == 2 and only in k}
    rounded = {k: ROUNDINGS[name][0](x.astype(mx.float32)) for k, x in matrices.items()}
    change_tensors(folder, {name: array.astype(mx.bfloat16) for name, array in rounded.items()})
    return folder


def up_error(source, result):
    return relative_error(
        *(stock_model(x).model.layers[0].mlp.up_proj.weight for x in (source, result))
    )


@given(
    st.sampled_from(list(ROUNDINGS)),
    st.sampled_from([mx.bfloat16, mx.float16, mx.float32]),
    st.sampled_from([0.003, 0.05, 2.0]),
    st.integers(0, 1000),
)
def test_the_grid_is_found_and_kept(name, dtype, size, seed):
    rounding, scheme = ROUNDINGS[name]
    weight = rounding(size * mx.random.normal((16, 256), key=mx.random.key(seed))).astype(dtype)
    schemes = find_grids({"layer": LazyTensor.of(weight)})["layer"]
    assert scheme in schemes and scheme.bits == min(each.bits for each in schemes)
    for each in schemes:
        assert (
            relative_error(weight.astype(mx.float32), on_given_grid(weight, each).dequantize())
            < LOSSLESS
        )


@given(st.sampled_from([mx.bfloat16, mx.float16]), st.sampled_from([0, 0.5]), st.integers(0, 1000))
def test_ordinary_weights_have_none_even_if_pruned(dtype, least, seed):
    weight = mx.random.normal((16, 256), key=mx.random.key(seed))
    weight = mx.where(mx.abs(weight) < least, 0, weight).astype(dtype)
    assert find_grids({"layer": LazyTensor.of(weight)}) == {}


def test_rows_that_are_off_the_grid_get_the_search():
    rounding, scheme = ROUNDINGS["q4_0"]
    rows = mx.random.normal((8, 128))
    weight = mx.concatenate([rounding(rows), rows, mx.zeros((1, 128))]).astype(mx.bfloat16)
    found = on_given_grid(weight, scheme).dequantize()
    assert relative_error(weight[:8], found[:8]) < LOSSLESS and not found[16].any()
    assert mx.array_equal(found[8:16], weighted_search(weight[8:16], scheme).dequantize())


@pytest.mark.parametrize("options", [{}, {"method": "gptq", "calibration_tokens": 128}], ids=str)
def test_a_conversion_keeps_it_by_any_method_but_stocks(llama, tmp_path, out, options):
    report = convert_model(round_model(llama, "q4_0", "mlp"), out, 4, 32, **options)
    assert up_error(llama, out) < LOSSLESS and not other_warnings(report)
    assert "6 layers are already on a grid, and keep it without loss." in report.notes
    model = mlxq.quantize_model(
        mlxq.load(llama)[0], group_size=32, **({"method": "imatrix"} | options)
    )
    mlxq.save(model, tmp_path / "in-memory")
    assert_same_tensors(out, tmp_path / "in-memory")


def test_rtn_stays_stocks_and_says_what_it_misses(llama, out):
    report = convert_model(round_model(llama, "q4_0"), out, 4, 32, method="rtn")
    stock = mx.quantize(tensors_of(llama)[f"{UP}.weight"], 32, 4)[0]
    assert mx.array_equal(tensors_of(out)[f"{UP}.weight"], stock)
    assert any("without --method rtn" in note for note in report.notes)


@pytest.mark.parametrize(
    ("name", "flags", "options"),
    [
        ("q4_0", "--bits 4 --group-size 32", {"group_size": 32}),
        ("q5_0", "--bits 5 --group-size 32", {"bits": 5, "group_size": 32}),
        ("mxfp4", "--mode mxfp4", {"mode": "mxfp4"}),
    ],
)
def test_the_flags_that_would_be_lossless_are_named(llama, tmp_path, out, name, flags, options):
    with pytest.warns(MlxqWarning, match=f"second time; {flags} would keep them without loss"):
        convert_model(round_model(llama, name), out)
    assert up_error(llama, out) > 5 * LOSSLESS
    assert up_error(llama, convert_model(llama, tmp_path / "kept", **options).output) < LOSSLESS


def test_a_smaller_scheme_that_is_lossless_too_is_named(llama, out):
    report = convert_model(round_model(llama, "ternary", "_proj"), out)
    assert up_error(llama, out) == 0
    [hint] = [note for note in report.notes if "smaller" in note]
    assert "--bits 2 --group-size 128" in hint and "embed_tokens" in hint
