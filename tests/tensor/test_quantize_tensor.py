import math

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlxq
from mlxq import OptionError, QuantizationError, Scheme, SourceError, error_metrics, quantize_tensor
from mlxq.tensor.packing import pack, unpack
from mlxq.tensor.scheme import BITS

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in BITS]
SMALLEST_NORMAL = np.finfo(np.float32).tiny
shapes = st.lists(st.integers(1, 9), max_size=4).map(tuple)


@given(st.sampled_from(BITS), shapes, st.integers(0, 99))
def test_codes_are_one_little_endian_bitstream(bits, shape, seed):
    codes = np.asarray(np.random.default_rng(seed).integers(0, 2**bits, shape, np.uint8))
    packed = pack(mx.array(codes), bits)
    stream = sum(int(code) << bits * i for i, code in enumerate(codes.flat))
    assert np.array(packed).tobytes() == stream.to_bytes(math.ceil(codes.size * bits / 8), "little")
    np.testing.assert_array_equal(unpack(packed, bits, shape), codes)


@given(st.data(), shapes, st.sampled_from(INTEGERS), st.booleans(), st.integers(-30, 36))
def test_every_value_is_within_half_a_step_of_its_own_block(
    data, shape, dtype, symmetric, exponent
):
    block = tuple(data.draw(st.integers(1, 10)) for _ in shape)
    x = np.asarray(
        np.random.default_rng(len(shape)).normal(size=shape) * 10.0**exponent, np.float32
    )
    q = quantize_tensor(mx.array(x), Scheme(dtype, block, symmetric))
    values, integers = np.array(q.dequantize()), np.array(q.unpack())
    assert q.scales.shape == tuple(-(-n // step) for n, step in zip(shape, block, strict=True))
    for index in np.ndindex(q.scales.shape):
        part = tuple(slice(i * step, (i + 1) * step) for i, step in zip(index, block, strict=True))
        scale, zero = float(np.array(q.scales)[index]), int(np.array(q.zero_points)[index])
        assert (np.array(q.minimum)[index], np.array(q.maximum)[index]) == (
            x[part].min(),
            x[part].max(),
        )
        assert np.abs(values[part] - x[part]).max() <= 0.501 * scale
        np.testing.assert_allclose(
            values[part], (integers[part].astype(int) - zero) * scale, atol=1e-3 * scale
        )


def test_each_type_knows_itself():
    facts = {
        name: (Scheme(name).bits, Scheme(name).range, Scheme(name).compression_ratio)
        for name in ("int4", "uint8", "float16")
    }
    assert facts == {
        "int4": (4, (-8, 7), 8),
        "uint8": (8, (0, 255), 4),
        "float16": (16, (-65504, 65504), 2),
    }


def test_symmetric_unsigned_keeps_negatives():
    q = quantize_tensor(mx.array([-1.0, 0.0, 1.0]), Scheme("uint8", "tensor", symmetric=True))
    assert q.zero_points.tolist() == [127] and q.unpack().tolist() == [0, 127, 254]


def test_codes_are_really_packed():
    q = quantize_tensor(mx.random.normal((1000,)), Scheme("int4", "tensor", symmetric=True))
    assert (q.codes.nbytes, q.nbytes) == (500, 504)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_plain_casts(name):
    q = quantize_tensor(x := mx.random.normal((5, 3)), Scheme(name))
    assert q.nbytes == 30 and mx.array_equal(q.dequantize(), x.astype(getattr(mx, name)))


def test_channels():
    x = mx.random.normal((2, 3, 4))
    with pytest.raises(OptionError, match="without an axis"):
        quantize_tensor(x, Scheme("int8", "channel"))
    assert quantize_tensor(x, Scheme("int8", "channel", axis=-2)).scales.shape == (1, 3, 1)


def test_per_channel_int8_on_a_wave():
    x = (0.5 * mx.sin(0.01 * mx.arange(256 * 256))).reshape(256, 256)
    q = quantize_tensor(x, Scheme("int8", "channel", symmetric=True))
    assert error_metrics(x, q).relative_error < 0.015
    assert error_metrics(x @ x.T, x @ q.dequantize().T).relative_error < 0.02
    uneven = x * mx.exp(mx.linspace(-6, 0, 256))[:, None]
    channel, tensor = (
        error_metrics(uneven, quantize_tensor(uneven, Scheme("int8", b)))
        for b in ("channel", "tensor")
    )
    assert channel.mse < tensor.mse / 5


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16, mx.float32, mx.float64])
def test_supplied_scales(dtype):
    x, scheme = mx.array([[1.0, -2.0], [4.0, 999.0]]), Scheme("int8", "channel", symmetric=True)
    q = quantize_tensor(x, scheme, scales=mx.array([0.5, 2.0], dtype))
    assert q.unpack().tolist() == [[2, -4], [2, 127]]
    with pytest.raises(OptionError, match=r"2 scales .* 3 "):
        quantize_tensor(x, scheme, scales=mx.ones(3))
    shifted = quantize_tensor(x, Scheme("uint4", "tensor"), scales=1.0, zero_points=3)
    assert shifted.unpack().tolist() == [[4, 1], [7, 15]]


@pytest.mark.parametrize("scales", [None, 0.0, 1e-42, math.inf, math.nan])
@pytest.mark.parametrize("symmetric", [True, False])
def test_unusable_scales_become_the_smallest_normal(scales, symmetric):
    q = quantize_tensor(mx.zeros(7), Scheme("int8", "tensor", symmetric), scales=scales)
    assert q.scales.item() == SMALLEST_NORMAL and q.dequantize().tolist() == [0] * 7


@pytest.mark.parametrize("symmetric", [True, False])
def test_the_largest_floats(symmetric):
    x = mx.array([-3.4e38, 1e38, 3.4e38])
    values = quantize_tensor(x, Scheme("int8", "tensor", symmetric)).dequantize()
    np.testing.assert_allclose(values, x, rtol=0.02)


@pytest.mark.parametrize("x", [[1.0, math.nan], [-math.inf], [], [1, 2]], ids=str)
def test_bad_data_is_refused(x):
    with pytest.raises(QuantizationError):
        quantize_tensor(mx.array(x), Scheme("int8", "tensor"))


def test_views_numpy_and_output_types():
    x = mx.random.normal((64, 40))[::-1, ::2].T
    q = quantize_tensor(x, Scheme("int4", 8))
    assert mx.array_equal(
        q.codes, quantize_tensor(np.array(x, np.float64), Scheme("int4", 8)).codes
    )
    for dtype in (mx.float16, mx.bfloat16, mx.float64):
        values = q.dequantize(dtype)
        assert values.dtype == dtype
        assert mx.allclose(values.astype(mx.float32, stream=mx.cpu), q.dequantize(), atol=0.02)


@pytest.mark.parametrize(
    "scheme",
    [Scheme("int8", "channel", True), Scheme("int3", "tensor"), Scheme("uint6", (4, 64)), Scheme()],
    ids=str,
)
def test_the_bridge_to_mlx_rounds_nothing(scheme):
    q, x = quantize_tensor(mx.random.normal((6, 192)), scheme), mx.random.normal((2, 192))
    found = mx.quantized_matmul(x, *q.to_mlx().values(), **q.as_stock().scheme.mlx_arguments())
    assert mx.allclose(found, x @ q.dequantize().T, atol=1e-3)
    with pytest.raises(QuantizationError, match="multiples of 32"):
        quantize_tensor(mx.ones((6, 48)), scheme).to_mlx()


def test_metrics():
    found = error_metrics(mx.array([3.0, -4.0]), mx.array([3.0, -3.5]))
    assert (found.mse, found.max_error, found.sqnr_db) == (0.125, 0.5, 20)
    assert (found.rmse, found.relative_error) == pytest.approx((0.125**0.5, 0.5 / 7))


def test_saving_and_loading(tmp_path):
    x = mx.random.normal((5, 64))
    schemes = [
        Scheme("int3", (2, 7), True),
        Scheme("uint8", "channel", axis=1),
        Scheme("bfloat16"),
        Scheme("mxfp4"),
    ]
    tensors = {f"a.{i}": quantize_tensor(x, scheme) for i, scheme in enumerate(schemes)}
    mlxq.save_tensors(path := tmp_path / "saved", tensors)
    loaded = mlxq.load_tensors(path)
    for name, tensor in tensors.items():
        assert loaded[name].scheme == tensor.scheme and loaded[name].nbytes == tensor.nbytes
        assert mx.array_equal(loaded[name].dequantize(), tensor.dequantize())
    assert mx.array_equal(loaded["a.0"].maximum, tensors["a.0"].maximum)
    content = path.read_bytes()
    for spoilt, message in (
        (content.replace(b'version\\": 1', b'version\\": 9'), "version 9"),
        (content[:-5], "cannot load"),
    ):
        path.write_bytes(spoilt)
        with pytest.raises(SourceError, match=message):
            mlxq.load_tensors(path)
