import gguf
import mlx.core as mx
import numpy as np
import pytest

import mlxq.nn as nn
from mlxq import OptionError
from mlxq.tensor.ggml import CODECS


def random_rows(encoding, count=12):
    """Random bytes use every bit of a block. Those with huge or NaN scales are left out."""
    kind = gguf.GGMLQuantizationType[encoding.upper()]
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (20_000, size), np.uint8)
    with np.errstate(all="ignore"):
        sane = np.abs(gguf.dequantize(blocks, kind)).max(-1) < 1e4
    rows = blocks[sane][: count * 512 // values].reshape(count, -1)
    return rows, gguf.dequantize(rows, kind)


@pytest.mark.parametrize("encoding", [*CODECS, "F32"])
def test_it_equals_the_gguf_package(encoding):
    rows, table = random_rows(encoding)
    layer = nn.GGMLEmbedding(mx.array(rows), encoding)
    assert layer.weight.nbytes == rows.nbytes and layer.dims == 512
    for indices in (np.array(3), np.array([[[0, 11], [5, 5]]]), np.zeros((0, 2), int)):
        np.testing.assert_array_equal(layer(mx.array(indices)), table[indices])
    x = np.random.default_rng(1).normal(size=(2, 3, 512)).astype(np.float32)
    np.testing.assert_allclose(layer.as_linear(mx.array(x)), x @ table.T, atol=0.1, rtol=1e-3)
    assert nn.parameter_count(layer) == table.size


@pytest.mark.parametrize(
    "encoding", [name for name, codec in CODECS.items() if codec.group_size == 32]
)
def test_repacked_blocks_mean_the_same_to_mlx(encoding):
    rows, table = random_rows(encoding)
    tensor = CODECS[encoding].repack(mx.array(rows))
    found = mx.dequantize(*tensor.to_mlx().values(), **tensor.scheme.mlx_arguments())
    np.testing.assert_allclose(found, table, rtol=1e-5, atol=1e-3)


def test_a_lookup_decodes_only_its_rows():
    layer = nn.GGMLEmbedding(mx.zeros((100_000, 144), mx.uint8), "q4_k")
    mx.eval(layer.weight)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(layer(mx.array([7, 99_999])))
    assert mx.get_peak_memory() - before < 200_000


def test_refusals():
    with pytest.raises(OptionError, match="IQ2_XS"):
        nn.GGMLEmbedding(mx.zeros((2, 74), mx.uint8), "IQ2_XS")
    with pytest.raises(OptionError, match="multiple of 144"):
        nn.GGMLEmbedding(mx.zeros((2, 100), mx.uint8), "q4_k")
