"""`--method learned`, judged by stock mlx-lm."""

import random

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlxq
from mlxq.methods.learned import sequential, weight
from mlxq.methods.learned.batches import split_batches
from mlxq.methods.learned.weight import LearnedWeight
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.solvers.ranged import round_to_nearest
from scripts.counting import counting
from tests.support.interrupting import Interrupting
from tests.support.models import (
    assert_same_tensors,
    relative_error,
    stock_kl,
    stock_model,
    tensors_of,
    with_own_code,
    write_model,
)

QUICK = {"method": "learned", "calibration_tokens": 256, "check": False}


def notes(report):
    return "\n".join(report.notes)


@pytest.fixture
def from_rounding(monkeypatch):
    """A tiny random model has little to learn after GPTQ, so start from rounding to nearest."""

    def rounded(rows, scheme, *_):
        return round_to_nearest(rows, scheme)

    monkeypatch.setattr("mlxq.methods.gptq.layer_solver.error_feedback", rounded)
    monkeypatch.setattr("mlxq.methods.learned.batches._BATCH_TOKENS", 128)
    # The grids have far to go, in a fifth of the usual steps.
    monkeypatch.setattr(weight, "_MOST_RELATIVE_RATE", 0.012)
    monkeypatch.setattr(weight, "_END_RATE", 0.02)
    return QUICK | {"calibration_tokens": 1024}


@pytest.mark.parametrize(
    ("family", "part"),
    [
        ("qwen3_moe", "layers.0"),
        ("lfm2", "layers.0"),
        ("qwen3", "lm_head"),
    ],
)
def test_it_learns_experts_hybrids_and_a_head(tmp_path, out, from_rounding, family, part):
    narrow = {"hidden_size": 64, "block_dim": 64, "intermediate_size": 64, "block_ff_dim": 64}
    source = write_model(tmp_path / "source", family, **narrow)
    asked = {"bits": 2, "layers": ["*=none", f"{part}=2", "mlp.gate=none"][: 2 + ("moe" in family)]}
    # So few tokens teach a random model only about texts of the same few letters.
    seen, unseen = ("".join(random.Random(seed).choices("abcdefgs", k=1024)) for seed in (0, 1))
    report = mlxq.convert_model(source, out, calibration=[seen], **asked, **from_rounding)
    assert "in 1 of 1 parts" in notes(report)
    start = mlxq.convert_model(source, tmp_path / "start", method="rtn", **asked).output
    text = mx.array(mlxq.load(source)[1].encode(unseen)).reshape(8, 128)
    if family == "lfm2":
        # At 2 bits its convolution is mostly noise, so only the block's own error means much.
        models = map(stock_model, (source, out, start))
        exact, *others = (model.layers[0](model.model.embed_tokens(text)) for model in models)
        assert relative_error(exact, others[0]) < 0.92 * relative_error(exact, others[1])
    else:
        assert stock_kl(source, out, text) < 0.7 * stock_kl(source, start, text)
    learned, rounded = tensors_of(out), tensors_of(start)
    for name in (name for name, array in learned.items() if array.dtype == mx.uint32):
        assert not mx.array_equal(learned[name], rounded[name]), name


def test_a_tied_table_that_gains_as_a_head_and_loses_more_by_its_lookups_is_not_kept(
    tmp_path, out, from_rounding
):
    source = write_model(tmp_path / "source", hidden_size=64, intermediate_size=64)
    asked = {"bits": 2, "layers": ["*=none", "embed_tokens=2"]}
    report = mlxq.convert_model(source, out, **asked, **from_rounding)
    assert "it is also the embedding" in notes(report)
    assert_same_tensors(
        out, mlxq.convert_model(source, tmp_path / "start", method="rtn", **asked).output
    )


def test_what_is_worse_on_held_out_data_is_not_kept(
    tiny, tmp_path, out, monkeypatch, from_rounding
):
    monkeypatch.setattr(weight, "_CODE_RATE", 3.0)
    monkeypatch.setattr("mlxq.methods.learned.training._MOST_STEPS", 4)
    report = mlxq.convert_model(tiny("qwen3"), out, 3, **QUICK | {"calibration_tokens": 512})
    assert "learning did not help on held-out data" in notes(report)
    monkeypatch.setattr("mlxq.methods.learned.training._MOST_STEPS", 0)
    start = mlxq.convert_model(
        tiny("qwen3"), tmp_path / "start", 3, **QUICK | {"calibration_tokens": 512}
    )
    assert_same_tensors(out, start.output)


WITHOUT_A_GRADIENT = """
def __init__(self, args):
    super().__init__(args)

    @mx.custom_function
    def opaque(x):
        return 1 * x

    @opaque.vjp
    def _(*_):
        raise ValueError("[Primitive::vjp] Not implemented for Opaque.")

    class Opaque(llama.MLP):
        def __call__(self, x):
            return opaque(super().__call__(x))

    self.model.layers[1].mlp = Opaque(args)
"""


def test_a_block_without_a_gradient_keeps_gptqs_result_and_the_others_learn(
    tmp_path, out, from_rounding
):
    source = with_own_code(
        write_model(tmp_path / "source", num_hidden_layers=3), WITHOUT_A_GRADIENT
    )
    options = from_rounding | {"trust_remote_code": True}
    told = notes(mlxq.convert_model(source, out, 2, **options))
    assert "model.layers.1: gptq's result is kept, since MLX has no gradient for it" in told
    assert "model.layers.0: learned with the unweighted error" in told and "of 4 parts" in told


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"calibration_tokens": 16}, "too short to hold some of it out"),
        ({"mode": "nvfp4"}, "only affine schemes are learned"),
    ],
)
def test_what_cannot_be_learned_is_said(tiny, converted, out, options, reason):
    report = mlxq.convert_model(tiny("llama"), out, **QUICK | options)
    assert reason in notes(report) and "Learning lowered" not in notes(report)
    assert stock_kl(tiny("llama"), out) < 1.5 * stock_kl(tiny("llama"), converted)


def test_a_block_that_does_not_fit_in_memory_keeps_gptqs_result(tiny, tmp_path, out, monkeypatch):
    options = QUICK | {"layers": ["*=none", "layers.0=4"]}
    with monkeypatch.context() as short_of_memory:
        short_of_memory.setattr(sequential, "usable_memory", lambda: 1000)
        report = mlxq.convert_model(tiny("llama"), out, **options)
    assert "since learning it would take" in notes(report)
    monkeypatch.setattr("mlxq.methods.learned.training._MOST_STEPS", 0)
    assert_same_tensors(
        out, mlxq.convert_model(tiny("llama"), tmp_path / "start", **options).output
    )


def test_it_works_with_a_budget_and_distillation(tiny, out):
    options = QUICK | {"calibration_tokens": 1024, "distill": True, "distill_tokens": 512}
    report = mlxq.convert_model(tiny("llama"), out, target_bpw=3.5, **options)
    assert 3.45 < report.bits_per_weight <= 3.5 and report.distillation


def test_memory_is_flat_in_depth(tmp_path, from_rounding):
    def held_between_blocks(depth):
        source = write_model(tmp_path / str(depth), num_hidden_layers=depth)
        progress, held = Interrupting(), []
        progress.advance = lambda *_: held.append((progress.stages[-1], mx.get_active_memory()))
        before = mx.get_active_memory()
        mlxq.convert_model(source, tmp_path / f"out-{depth}", progress=progress, **QUICK)
        size = sum(x.nbytes for x in tensors_of(source).values())
        return np.array([max(x for stage, x in held if stage == "Quantizing") - before, size])

    memory, size = held_between_blocks(5) - held_between_blocks(2)
    assert memory < 0.3 * size


def test_a_step_waits_for_the_device_once(tiny, tmp_path, monkeypatch, from_rounding):
    monkeypatch.setenv("MLXQ_WORK_AS", "gpu")

    def waits(steps):
        monkeypatch.setattr("mlxq.methods.learned.training._MOST_STEPS", steps)
        monkeypatch.setattr(weight, "_CODE_RATE", 3.0)  # So that both runs keep the same.
        options = QUICK | {
            "layers": ["*=none", "layers.1=4"],
            "statistics": tmp_path / "statistics",
        }
        with counting() as counts:
            mlxq.convert_model(tiny("llama"), tmp_path / "out", overwrite=True, **options)
        return counts.waits

    waits(0)
    assert waits(4) - waits(1) == 3


@given(st.sampled_from([2, 3, 4, 8]), st.sampled_from([(6, 64), (3, 5, 128)]), st.integers(0, 99))
def test_variables_start_at_the_given_codes_and_store_what_they_compute(bits, shape, seed):
    floats = mx.random.normal(shape, key=mx.random.key(seed)).astype(mx.bfloat16)
    start = round_to_nearest(floats.reshape(-1, shape[-1]), mlxq.Scheme.for_mlx(bits, 32))
    residuals = mx.random.normal(start.shape, key=mx.random.key(seed + 1))
    layer = LearnedWeight(start, residuals, LazyTensor.of(floats))
    assert mx.array_equal(layer.quantized().dequantize(), start.dequantize())
    for number in range(1, 12):
        layer.step(layer.values(), number, 1.0)
    stored = layer.quantized().dequantize()
    assert mx.allclose(layer.as_weight(layer.values()), stored.reshape(shape), atol=1e-5)
    assert mx.square(stored).sum() < mx.square(start.dequantize()).sum()


@given(st.integers(1, 40), st.integers(2, 300), st.integers(0, 20))
def test_every_window_is_trained_on_or_held_out_once(windows, length, images):
    tokens = mx.arange(windows * length).reshape(windows, length)
    training, held_out = split_batches([tokens, *({"image": n} for n in range(images))])
    arrays = [x for x in training + held_out if isinstance(x, mx.array)]
    assert sorted(mx.concatenate(arrays).flatten().tolist()) == list(range(tokens.size))
    assert len(training + held_out) == len(arrays) + images and len(training) >= len(held_out)
    assert any(isinstance(x, mx.array) for x in held_out) == (windows > 1)
    assert any(isinstance(x, dict) for x in held_out) == (images > 1)
