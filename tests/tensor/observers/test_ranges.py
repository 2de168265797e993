import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlxq
from mlxq import QuantizationError, Scheme, error_metrics, quantize_tensor

KINDS = [
    mlxq.MinMaxObserver,
    mlxq.PercentileObserver,
    mlxq.MovingAverageObserver,
    mlxq.MSEObserver,
    mlxq.EntropyObserver,
]
INT4 = Scheme("int4", "tensor")


def fed(observer, *batches):
    for batch in batches:
        observer.update(batch)
    return observer


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@given(
    st.sampled_from(KINDS),
    st.lists(st.integers(1, 300), min_size=1, max_size=6),
    st.integers(1, 400),
)
def test_statistics_are_exact_and_memory_is_capped(kind, sizes, cap):
    batches = [normal(size, seed=i) * (i + 1) + 50 for i, size in enumerate(sizes)]
    observer, seen = fed(kind(max_samples=cap), *batches), np.concatenate(batches)
    assert (observer.count, observer.minimum, observer.maximum) == (
        len(seen),
        seen.min(),
        seen.max(),
    )
    assert (observer.mean, observer.std) == pytest.approx((seen.mean(), seen.std()), abs=1e-3)
    assert len(observer.samples) == min(cap, len(seen))
    assert np.isin(observer.samples, seen).all()
    if cap >= len(seen):
        assert observer.percentile(30) == pytest.approx(np.percentile(seen, 30), abs=1e-4)


def test_the_sample_is_fair_to_early_and_late_batches():
    observer = fed(mlxq.PercentileObserver(max_samples=4000), *np.arange(200_000.0).reshape(50, -1))
    assert [observer.percentile(p) for p in (10, 50, 90)] == pytest.approx(
        [2e4, 1e5, 1.8e5], abs=6e3
    )


def test_percentiles_ignore_an_outlier():
    x = np.append(normal(100_000), 500)
    assert fed(mlxq.MinMaxObserver(), x).range()[1] == 500
    assert fed(mlxq.PercentileObserver(), x).range() == pytest.approx(
        np.percentile(x, [0.01, 99.99]), rel=1e-4
    )


def test_the_moving_average_forgets():
    observer = fed(mlxq.MovingAverageObserver(0.5), [-8.0, 9.0], [0.0, 1.0], [0.0, 1.0])
    assert observer.range() == (-2, 3) and observer.maximum == 9


def test_mse_comes_close_to_the_best_range():
    x = mx.array(np.random.default_rng(0).laplace(size=20_000))

    def error(observer):
        return error_metrics(x, quantize_tensor(x, INT4, observer=observer)).mse

    best = min(error(fed(mlxq.MinMaxObserver(), [-end, end])) for end in np.linspace(2, 10, 40))
    assert error("mse") < 1.02 * best < 0.6 * error("minmax")


def test_entropy_clips_a_thin_tail_and_keeps_a_flat_distribution():
    tailed = np.append(normal(200_000), [30, -25, 28])
    assert 3 < fed(mlxq.EntropyObserver(), tailed).range()[1] < 10
    assert 3 < fed(mlxq.EntropyObserver(), np.maximum(tailed, 0)).range()[1] < 10
    assert fed(mlxq.EntropyObserver(), np.linspace(-1, 1, 50_000)).range()[1] > 0.95


@pytest.mark.parametrize("name", ["percentile", "mse", "entropy"])
def test_each_row_of_a_weight_gets_its_own_range(name):
    x = mx.array(normal(2, 20_000) * np.array([[1], [100]], np.float32))
    x[:, 0] = mx.array([20, 2000])
    highs = quantize_tensor(x, Scheme("int4", "channel"), observer=name).maximum[:, 0].tolist()
    assert 1.5 < highs[0] < 10 and 150 < highs[1] < 1000


@pytest.mark.parametrize("kind", KINDS)
def test_constants_nothing_and_nan(kind):
    assert fed(kind(), np.zeros(5000)).range() == (0, 0)
    assert fed(kind(), np.full(5000, 2.5)).range()[1] == pytest.approx(2.5)
    with pytest.raises(QuantizationError, match="no values"):
        kind().range()
    with pytest.raises(QuantizationError, match="NaN"):
        kind().update([np.nan])
