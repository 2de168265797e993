import mlx.core as mx
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mlxq.tensor.transposing import groups_first, groups_last


@given(
    count=st.builds(lambda odd, power: odd << power, st.integers(1, 7), st.integers(0, 8)),
    size=st.sampled_from([16, 32, 64, 128]),
    dtype=st.sampled_from([mx.uint8, mx.bfloat16, mx.float32]),
    is_view=st.booleans(),
)
def test_both_are_a_transposition(count, size, dtype, is_view):
    values = np.random.default_rng(count).integers(0, 256, (2 * count, size))
    x = mx.array(values).astype(dtype)[:: 1 + is_view][:count]
    expected = values[:: 1 + is_view][:count]
    assert np.array_equal(groups_last(x).astype(mx.float32), expected.T)
    assert np.array_equal(groups_first(x.T).astype(mx.float32), expected)
