import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlxq import Scheme
from mlxq.observers.moments import Hessian
from mlxq.solvers import gptq
from mlxq.solvers.nearest import round_to_nearest
from mlxq.solvers.search import stock_grid, weighted_search
from mlxq.tasks.text.sampler import draw
from mlxq.tensor.scheme import BITS, GROUP_SIZES

schemes = st.builds(Scheme.for_mlx, st.sampled_from(BITS), st.sampled_from(GROUP_SIZES))
dtypes = st.sampled_from([mx.float16, mx.bfloat16, mx.float32])


def awkward_rows(seed, dtype):
    rows = np.random.default_rng(seed).standard_t(3, (12, 256))
    rows[0], rows[1], rows[2], rows[3] = 0, 0.37, np.abs(rows[2]) + 5, rows[3] * 1e-6
    rows[4], rows[5, ::64] = np.sign(rows[4]), 900
    return mx.array(rows).astype(dtype)


@given(schemes, dtypes, st.integers(0, 999))
def test_no_group_is_worse_than_stock_by_the_weighted_error(scheme, dtype, seed):
    weight = awkward_rows(seed, dtype)
    importance = mx.array(np.random.default_rng(seed).lognormal(0, 2, 256))

    def errors(tensor):
        gaps = np.array(tensor.dequantize(), np.float64) - np.array(weight.astype(mx.float32))
        return (gaps**2 * np.array(importance)).reshape(-1, scheme.group_size).sum(-1)

    ours, stock = (
        errors(weighted_search(weight, scheme, importance)),
        errors(round_to_nearest(weight, scheme)),
    )
    assert (ours <= stock * 1.001 + 1e-9).all() and ours.sum() < stock.sum()


@given(schemes, dtypes, st.integers(0, 999))
def test_the_stock_candidate_is_the_grid_of_mx_quantize(scheme, dtype, seed):
    weight = awkward_rows(seed, dtype)
    groups = weight.astype(mx.float32).reshape(12, -1, scheme.group_size)
    found = stock_grid(groups.min(-1), groups.max(-1), 2**scheme.bits - 1, dtype)
    for ours, theirs in zip(found, mx.quantize(weight, **scheme.mlx_arguments())[1:], strict=True):
        assert mx.allclose(ours, theirs, rtol=1e-5)


def curvature_of(x, float_x=None):
    hessian = Hessian(x.shape[1])
    hessian.update(x, float_x)
    return gptq.Curvature.of(*hessian.damped())


def correlated(samples=2000):
    return mx.random.normal((samples, 24)) @ mx.random.normal((24, 128)) + mx.random.normal(
        (samples, 128)
    )


def test_the_blocked_sweep_is_the_column_by_column_algorithm():
    weight, curvature = mx.random.normal((8, 128)), curvature_of(correlated())
    rows = gptq._Rows(weight, Scheme(), curvature)
    order, w = np.array(curvature.order), np.array(weight, np.float64).T
    inverse = np.linalg.inv(np.array(curvature.hessian, np.float64)[order][:, order])
    factor, w, codes = np.linalg.cholesky(inverse).T, w[order], np.zeros((128, 8))
    for i, column in enumerate(order):
        scale, bias = (np.array(x)[column // 64] for x in (rows.scales, rows.biases))
        codes[column] = np.clip(np.round((w[i] - bias) / scale), 0, 15)
        w[i:] -= np.outer(factor[i, i:] / factor[i, i], w[i] - (codes[column] * scale + bias))
    assert (np.array(rows.codes) == codes).mean() > 0.98


@pytest.mark.parametrize("bits", BITS)
def test_feedback_and_then_refinement_each_lower_the_output_error(bits, monkeypatch):
    x, weight, scheme = (
        correlated(),
        mx.random.normal((32, 128)).astype(mx.float16),
        Scheme.for_mlx(bits),
    )

    def error(tensor):
        return mx.square(x @ (tensor.dequantize() - weight).T).mean().item()

    refined = error(gptq.error_feedback(weight, scheme, curvature_of(x)))
    monkeypatch.setattr(gptq, "_SWEEPS", 0)
    assert refined < error(gptq.error_feedback(weight, scheme, curvature_of(x)))
    assert refined < 0.4 * error(weighted_search(weight, scheme, mx.square(x).mean(0)))


def test_aiming_undoes_some_of_the_earlier_error():
    float_x, weight = correlated(), mx.random.normal((32, 128))
    x = 0.9 * float_x
    errors = [
        mx.square(
            x @ gptq.error_feedback(weight, Scheme(), c).dequantize().T - float_x @ weight.T
        ).mean()
        for c in (curvature_of(x, float_x), curvature_of(x))
    ]
    assert errors[0] < 0.5 * errors[1]


INPUTS = {
    "all zero": lambda: mx.zeros((50, 128)),
    "one sample": lambda: mx.random.normal((1, 128)),
    "rank one": lambda: mx.random.normal((5000, 1)) * mx.ones(128),
    "dead columns": lambda: correlated() * (mx.arange(128) % 3 == 0),
    "one huge column": lambda: correlated() * mx.where(mx.arange(128) == 5, 1e8, 1e-4),
}


@pytest.mark.parametrize("kind", INPUTS)
def test_degenerate_inputs_give_sane_weights(kind):
    weight = awkward_rows(0, mx.bfloat16)[:, :128]
    values = gptq.error_feedback(weight, Scheme(), curvature_of(INPUTS[kind]())).dequantize()
    assert mx.square(values - weight).sum() < 0.1 * mx.square(weight.astype(mx.float32)).sum()


def test_a_hessian_that_cannot_be_factored_falls_back_to_its_diagonal():
    curvature = gptq.Curvature.of(mx.array([[1.0, 2.0], [2.0, 1.0]]))
    assert mx.array_equal(curvature.feedback, mx.eye(2))


def test_tokens_are_drawn_by_their_probability():
    logits = mx.full(700, -30.0)
    logits[mx.array([3, 300, 699])] = mx.log(mx.array([0.2, 0.5, 0.3]))
    drawn = draw(mx.tile(logits, (1000, 1)), (mx.arange(1000) + 0.5) / 1000)
    assert dict(zip(*np.unique(drawn, return_counts=True), strict=True)) == {
        3: 200,
        300: 500,
        699: 300,
    }
