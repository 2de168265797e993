import gc

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlxq import Scheme
from mlxq.calibration.sampler import draw
from mlxq.methods.gptq import error_feedback as gptq
from mlxq.methods.gptq import factoring
from mlxq.methods.gptq.factoring import FactoredHessian, OrderedHessian
from mlxq.runtime import streams
from mlxq.tensor.observers.directions import leading_directions
from mlxq.tensor.observers.hessian import Hessian, hessian_bytes
from mlxq.tensor.observers.moments import MeanSquares
from mlxq.tensor.scheme import BITS, GROUP_SIZES, MICROSCALED
from mlxq.tensor.solvers import search
from mlxq.tensor.solvers.ranged import round_to_nearest
from mlxq.tensor.solvers.search import stock_grid, weighted_search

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


@given(st.sampled_from(sorted(MICROSCALED)), dtypes, st.integers(0, 999))
def test_no_microscaled_group_is_worse_than_stock(mode, dtype, seed):
    weight, scheme = awkward_rows(seed, dtype), Scheme(mode)
    importance = mx.array(np.random.default_rng(seed).lognormal(0, 2, 256))
    ours, stock = (
        (mx.square(tensor.dequantize() - weight) * importance).reshape(-1, scheme.group_size).sum(1)
        for tensor in (
            weighted_search(weight, scheme, importance),
            round_to_nearest(weight, scheme),
        )
    )
    assert (ours <= stock * 1.001 + 1e-9).all()


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_the_search_undoes_half_of_the_shrinkage_of_least_squares(bits, monkeypatch):
    def shrinkage():
        found = weighted_search(weight, Scheme.for_mlx(bits)).dequantize()
        return 1 - (found * weight).sum() / (weight * weight).sum()

    weight = mx.random.normal((256, 256))
    left = shrinkage()
    monkeypatch.setattr(search, "_UNSHRINK", 0)
    assert 0.4 < left / shrinkage() < 0.6


@pytest.mark.parametrize("bits", search._STARTS_BY_BITS)
def test_starts_that_suit_the_width_leave_less_error(bits, monkeypatch):
    def error():
        found = weighted_search(weight, Scheme.for_mlx(bits), importance)
        return (mx.square(found.dequantize() - weight) * importance).sum()

    weight, importance = mx.random.normal((512, 256)), mx.exp(0.5 * mx.random.normal((256,)))
    own = error()
    monkeypatch.setattr(search, "_STARTS_BY_BITS", {})
    assert own < 0.995 * error()


@pytest.mark.parametrize("bits", [2, 4])
@pytest.mark.parametrize(("shared", "most"), [(3.0, 0.5), (0.0, 1.01)])
def test_directions_cancel_errors_where_inputs_vary_together_and_cost_little_elsewhere(
    bits, shared, most
):
    def error(*directions):
        found = weighted_search(weight, Scheme.for_mlx(bits), importance, *directions)
        return mx.square(unseen @ (found.dequantize() - weight).T).sum()

    weight, together = mx.random.normal((64, 512)), mx.random.normal((3, 512))
    x = mx.random.normal((800, 512)) + shared * mx.random.normal((800, 3)) @ together
    seen, unseen = mx.split(x * mx.exp(0.3 * mx.random.normal((512,))), 2)
    importance = mx.square(seen).mean(0)
    assert error(leading_directions([seen], importance)) < most * error()


@given(schemes, dtypes, st.integers(0, 999), st.sampled_from([0, 1, 1e6]))
def test_directions_leave_awkward_rows_finite(scheme, dtype, seed, size):
    weight = awkward_rows(seed, dtype)
    x = size * mx.random.normal((1 + seed % 7, weight.shape[1]), key=mx.random.key(seed))
    (squares := MeanSquares(x.shape[1])).update(x)
    [importance] = squares.importance()
    found = weighted_search(weight, scheme, importance, leading_directions([x], importance))
    assert mx.isfinite(found.dequantize()).all()


@given(schemes, dtypes, st.integers(0, 999))
def test_the_stock_candidate_is_the_grid_of_mx_quantize(scheme, dtype, seed):
    weight = awkward_rows(seed, dtype)
    groups = weight.astype(mx.float32).reshape(12, -1, scheme.group_size)
    found = stock_grid(groups.min(-1), groups.max(-1), 2**scheme.bits - 1, dtype)
    for ours, theirs in zip(found, mx.quantize(weight, **scheme.mlx_arguments())[1:], strict=True):
        assert mx.allclose(ours, theirs, rtol=1e-5)


def factored_hessian(x, float_x=None, missing=None, group=64):
    hessian = Hessian(x.shape[1])
    hessian.update(x, float_x, missing)
    return FactoredHessian.of(OrderedHessian.of(*hessian.damped(), group))


def correlated(samples=2000, width=128):
    shared = mx.random.normal((samples, 24)) @ mx.random.normal((24, width))
    return shared + mx.random.normal((samples, width))


@pytest.mark.parametrize(("width", "later_groups"), [(128, 8), (320, 2)])
def test_the_blocked_sweep_is_the_column_by_column_algorithm(monkeypatch, width, later_groups):
    """Each group is rounded as in the paper, as if the other groups of its step were exact."""
    monkeypatch.setattr(factoring, "_LATER_GROUPS", later_groups)
    weight, factored = mx.random.normal((width, 8)), factored_hessian(correlated(width=width))
    found = gptq._round_with_feedback(
        weight[None], None, factored, lambda x: x.affine(Scheme(), mx.float32, [(0.0, 0.0)]), 2
    )
    solved_codes, scales, biases = (np.array(x[0], np.float64) for x in found)
    w, hessian = np.array(weight, np.float64), np.array(factored.hessian[0], np.float64)
    codes = 0 * w

    def inverse_factor(columns):
        return np.linalg.cholesky(np.linalg.inv(hessian[np.ix_(columns, columns)])).T

    spans = [(step.columns.start, step.columns.stop) for step in factored.steps]
    assert [end - first for first, end in spans] == ([64, 128, 64, 64] if width > 128 else [64, 64])
    for first, end in spans:
        for start in range(first, end, 64):
            factor = inverse_factor(np.r_[start : start + 64, end:width])
            trial = w[start : start + 64].copy()
            scale, bias = np.ptp(trial, axis=0) / 15, trial.min(0)
            for i in range(64):
                codes[start + i] = np.clip(np.round((trial[i] - bias) / scale), 0, 15)
                gap = trial[i] - (codes[start + i] * scale + bias)
                trial[i:] -= np.outer(factor[i, i:64] / factor[i, i], gap)
        factor = inverse_factor(np.r_[:width])
        for i in range(first, end):  # Later groups see the grid as it was refitted.
            value = solved_codes[i] * scales[i // 64] + biases[i // 64]
            w[i:] -= np.outer(factor[i, i:] / factor[i, i], w[i] - value)
    assert (solved_codes == codes).mean() > 0.98


def output_error(x, weight, tensor):
    return mx.square(x @ (tensor.dequantize() - weight).T).mean().item()


def errors_by_effort(*efforts):
    x, weight = correlated(), mx.random.normal((256, 128))
    solved = (gptq.error_feedback(weight, Scheme(), factored_hessian(x), effort=e) for e in efforts)
    return [output_error(x, weight, tensor) for tensor in solved]


def test_racing_grids_beats_any_one_of_them():
    alone = (gptq.Effort([grid], 1) for grid in gptq.NORMAL_EFFORT.candidates[1::4])
    raced, *others = errors_by_effort(gptq.NORMAL_EFFORT, *alone)
    assert raced < 0.9 * min(others)


def test_more_grids_and_more_sweeps_each_lower_the_output_error():
    halfway = gptq.THOROUGH_EFFORT._replace(sweeps=gptq.NORMAL_EFFORT.sweeps)
    usual, more_grids, great = errors_by_effort(gptq.NORMAL_EFFORT, halfway, gptq.THOROUGH_EFFORT)
    assert great < more_grids < 0.97 * usual


@pytest.mark.parametrize("mode", MICROSCALED)
def test_feedback_lowers_the_output_error_of_microscaled_modes(mode):
    x, weight, scheme = correlated(), mx.random.normal((32, 128)) / 8, Scheme(mode)
    solved = gptq.error_feedback(weight, scheme, factored_hessian(x, group=scheme.group_size))
    searched = weighted_search(weight, scheme, mx.square(x).mean(0))
    assert output_error(x, weight, solved) < 0.5 * output_error(x, weight, searched)


def test_an_expert_of_few_tokens_borrows_correlations_from_the_others():
    x, weight, own, pooled = correlated(), mx.random.normal((32, 128)), Hessian(128), Hessian(128)
    own.update(x[:8])
    pooled.update(x[8:1000])
    curvatures = (
        FactoredHessian.of(OrderedHessian.of(*own.damped(prior), 64)) for prior in (pooled, None)
    )
    helped, alone = (
        output_error(x[1000:], weight, gptq.error_feedback(weight, Scheme(), c)) for c in curvatures
    )
    assert helped < 0.8 * alone


def test_a_layer_makes_up_for_what_its_outputs_lack():
    x, weight, lack = correlated(), mx.random.normal((32, 128)), mx.random.normal((32, 128))
    solved = (
        gptq.error_feedback(weight, Scheme(), factored_hessian(x, x, m)) for m in (x @ lack.T, None)
    )
    told, untold = (output_error(x, weight + lack, tensor) for tensor in solved)
    assert told < 0.3 * untold


@pytest.mark.parametrize("bits", BITS)
def test_feedback_and_then_refinement_each_lower_the_output_error(bits):
    x, weight, scheme = (
        correlated(),
        mx.random.normal((32, 128)).astype(mx.float16),
        Scheme.for_mlx(bits),
    )

    def error(tensor):
        return mx.square(x @ (tensor.dequantize() - weight).T).mean().item()

    refined = error(gptq.error_feedback(weight, scheme, factored_hessian(x)))
    no_sweep = gptq.NORMAL_EFFORT._replace(sweeps=0)
    assert refined < error(
        gptq.error_feedback(weight, scheme, factored_hessian(x), effort=no_sweep)
    )
    assert refined < 0.4 * error(weighted_search(weight, scheme, mx.square(x).mean(0)))


def test_aiming_undoes_some_of_the_earlier_error():
    float_x, weight = correlated(), mx.random.normal((32, 128))
    x = 0.9 * float_x
    errors = [
        mx.square(
            x @ gptq.error_feedback(weight, Scheme(), c).dequantize().T - float_x @ weight.T
        ).mean()
        for c in (factored_hessian(x, float_x), factored_hessian(x))
    ]
    assert errors[0] < 0.5 * errors[1]


INPUTS = {
    "all zero": lambda: mx.zeros((50, 128)),
    "one sample": lambda: mx.random.normal((1, 128)),
    "rank one": lambda: mx.random.normal((5000, 1)) * mx.ones(128),
    "dead columns": lambda: correlated() * (mx.arange(128) % 3 == 0),
    "one huge column": lambda: correlated() * mx.where(mx.arange(128) == 5, 1e8, 1e-4),
}


@pytest.mark.parametrize(
    "effort", [gptq.NORMAL_EFFORT, gptq.THOROUGH_EFFORT], ids=["usual", "great"]
)
@pytest.mark.parametrize("kind", INPUTS)
def test_degenerate_inputs_give_sane_weights(kind, effort):
    weight, factored = awkward_rows(0, mx.bfloat16)[:, :128], factored_hessian(INPUTS[kind]())
    values = gptq.error_feedback(weight, Scheme(), factored, effort=effort).dequantize()
    assert mx.square(values - weight).sum() < 0.1 * mx.square(weight.astype(mx.float32)).sum()


def test_a_hessian_that_is_not_positive_definite_is_damped_until_it_is():
    hessians = mx.array([[[1.0, 2.0], [2.0, 1.0]], [[2.0, 1.0], [1.0, 2.0]]])
    factored = FactoredHessian.of(OrderedHessian.of(hessians, None, None, 2))
    [factor] = (step.roots for step in factored.steps)
    assert mx.allclose(factor @ factor.swapaxes(1, 2), factored.hessian)
    assert factored.hessian[0, 0, 1] == 2 and mx.array_equal(factored.hessian[1], hessians[1])


def test_error_feedback_still_pays_with_a_hessian_of_ten_bits_of_mantissa():
    """As TF32 leaves it. All the columns share one large part, as after a norm with a bias."""
    x = 30 * mx.random.normal((4096, 1)) + mx.random.normal((4096, 1024))
    (hessian := Hessian(1024)).update(x)
    exact = hessian.damped()[0]
    coarse = (exact.view(mx.uint32) & 0xFFFFE000).view(mx.float32)
    assert np.linalg.eigvalsh(np.array(coarse)).min() < 0
    weight, factored = (
        mx.random.normal((32, 1024)),
        FactoredHessian.of(OrderedHessian.of(coarse, None, None, 64)),
    )
    solved = gptq.error_feedback(weight, Scheme(), factored)
    searched = weighted_search(weight, Scheme(), mx.square(x).mean(0))
    assert output_error(x, weight, solved) < 0.2 * output_error(x, weight, searched)


@pytest.mark.parametrize("group", [128, 64, 16, 2])
def test_drift_and_shortfall_are_solved_for_in_any_blocks(group):
    x, weight = correlated(), mx.random.normal((128, 5))
    drift, shortfall = (mx.random.normal((128, count)) for count in (128, 5))
    arrays = (array[None] for array in (mx.arange(128), x.T @ x, drift, shortfall))
    factored = FactoredHessian.of(OrderedHessian(group, *arrays))
    targets = factored.targets(weight[None], factored.pull(weight[None], 0))
    changes = np.zeros((0, 5))
    for step, target in zip(factored.steps, targets, strict=True):
        best = np.array(target[0]) - np.array(step.feedback[0]).T @ changes
        changes = np.concatenate([changes, best - np.array(weight[step.columns])])
    wanted = np.linalg.solve(
        *(np.array(a, np.float64) for a in (x.T @ x, drift @ weight + shortfall))
    )
    assert np.abs(changes - wanted).max() < 1e-3 * np.abs(wanted).max()


@settings(max_examples=10)
@given(
    st.lists(st.sampled_from([0, 1, 30, 200]), min_size=1, max_size=4), st.sampled_from([64, 800])
)
def test_experts_have_the_same_hessians_together_as_apart(counts, width):
    loudness = mx.exp(2 * mx.random.normal((sum(counts), 1)))
    x = loudness * mx.random.normal((sum(counts), width))
    (prior := Hessian(width)).update(correlated(50, width))
    together = Hessian.of_experts(x, np.array(counts)).damped(prior, by_noise=2)[0]
    for found, end, count in zip(together, np.cumsum(counts).tolist(), counts, strict=True):
        alone = Hessian(width)
        if count:
            alone.update(x[end - count : end])
        assert mx.allclose(found, alone.damped(prior, by_noise=2)[0], atol=1e-4)


def test_error_feedback_leaves_no_arrays_for_the_garbage_collector():
    weight, factored = mx.random.normal((64, 128)), factored_hessian(correlated())
    gc.collect()
    gc.disable()
    try:
        mx.eval(gptq.error_feedback(weight, Scheme(), factored).dequantize())
        mx.synchronize()
        held = mx.get_active_memory()
        gc.collect()
    finally:
        gc.enable()
    assert held - mx.get_active_memory() < weight.nbytes


def test_tokens_are_drawn_by_their_probability():
    logits = mx.full(700, -30.0)
    logits[mx.array([3, 300, 699])] = mx.log(mx.array([0.2, 0.5, 0.3]))
    drawn = draw(mx.tile(logits, (1000, 1)), (mx.arange(1000) + 0.5) / 1000)
    assert dict(zip(*np.unique(drawn, return_counts=True), strict=True)) == {
        3: 200,
        300: 500,
        699: 300,
    }


@pytest.mark.parametrize("width", [64, 768, 1184, 3200])
def test_a_hessian_summed_in_strips_is_the_whole_product(width):
    x, hessian = mx.random.normal((24, width)), Hessian(width)
    other = Hessian(width, streams=streams.streams())
    hessian.update(x[:10])
    other.update(x[10:])
    hessian.add(other)
    assert sum(strip.nbytes for strip in hessian.strips) == hessian_bytes(width)
    found, wanted = np.array(hessian.damped()[0]), np.array(x).T @ np.array(x)
    for matrix in (found, wanted):
        np.fill_diagonal(matrix, 0)
        matrix /= np.abs(matrix).max()
    assert np.abs(found - wanted).max() < 1e-5
