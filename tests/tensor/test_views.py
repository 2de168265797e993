import mlx.core as mx
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mlxq import QuantizedTensor, Scheme
from mlxq.tensor.lazy import LazyTensor, stored_codes
from mlxq.tensor.views import taking_rows, transposed, with_column_blocks

SCHEMES = [Scheme.for_mlx(3, 32), Scheme.for_mlx(8, 32), Scheme("mxfp4")]


def coded(shape, scheme):
    arrays = mx.quantize(mx.random.normal(shape).flatten(0, -2), **scheme.mlx_arguments())

    def read(start, stop):
        return QuantizedTensor.from_mlx(scheme, *(array[start:stop] for array in arrays))

    return LazyTensor.of_codes(shape, mx.float32, "test", scheme, read)


def assert_reads_as(view, expected, data):
    start = data.draw(st.integers(0, view.rows - 1))
    stop, rows = data.draw(st.integers(start + 1, view.rows)), expected.flatten(0, -2)
    assert view.shape == expected.shape and mx.array_equal(
        view.open()(start, stop), rows[start:stop]
    )
    if view.encoding.read:
        assert mx.array_equal(stored_codes(view, start, stop).dequantize(), rows[start:stop])


@given(st.sampled_from(SCHEMES), st.lists(st.integers(0, 599), min_size=1, max_size=20), st.data())
def test_taking_rows_keeps_the_codes(scheme, order, data):
    view = taking_rows(tensor := coded((3, 600, 64), scheme), np.array(order))
    assert view.encoding.scheme == scheme
    assert_reads_as(view, tensor.read()[:, mx.array(order)], data)


@given(st.sampled_from(SCHEMES), st.sampled_from([2, 4, 8]), st.data())
def test_blocks_of_columns_keep_the_codes_of_whole_groups(scheme, count, data):
    order = np.array(data.draw(st.permutations(range(count))))
    view = with_column_blocks(tensor := coded((5, 128), scheme), order)
    assert (view.encoding.scheme == scheme) == (count <= 4)
    assert_reads_as(view, tensor.read().reshape(5, count, -1)[:, mx.array(order)].flatten(1), data)


@given(st.data())
def test_transposing_loses_them(data):
    view = transposed(tensor := coded((3, 5, 32), SCHEMES[0]))
    assert view.encoding.obstacle and not view.encoding.scheme
    assert_reads_as(view, tensor.read().swapaxes(1, 2), data)
