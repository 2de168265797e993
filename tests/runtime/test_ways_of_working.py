"""The way of working that suits a GPU, run on whatever device there is."""

import errno
import threading
from collections import defaultdict
from itertools import count

import mlx.core as mx
import pytest

from mlxq import (
    OptionError,
    OutputError,
    QuantizationError,
    Scheme,
    convert_model,
    evaluate_models,
)
from mlxq.calibration.windows import evaluation_text
from mlxq.methods import rtn
from mlxq.methods.distill.distillation import Tuning
from mlxq.methods.gptq import collecting, factoring
from mlxq.methods.gptq.error_feedback import error_feedback
from mlxq.runtime import streams
from mlxq.storage.output import shards
from mlxq.tensor import checks
from scripts.counting import counting
from tests.support.models import (
    assert_same_tensors,
    change_tensors,
    steady_kl,
    tensors_of,
    write_model,
)

GPTQ = {"method": "gptq", "calibration_tokens": 2048}


def both_ways(source, folder, monkeypatch, **options):
    outputs = []
    for way in ("cpu", "gpu"):
        monkeypatch.setenv(streams.WAY, way)
        assert streams.on_cpu() == (way == "cpu")
        outputs.append(convert_model(source, folder / way, **options).output)
    return outputs


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "deepseek_v3"])
def test_rounding_and_scoring_give_the_same(family, tiny, tmp_path, monkeypatch):
    outputs = both_ways(tiny(family), tmp_path, monkeypatch, method="rtn")
    assert_same_tensors(*outputs)
    [as_gpu] = evaluate_models(tiny(family), outputs[0], windows=2, length=64)
    monkeypatch.setenv(streams.WAY, "cpu")
    [as_cpu] = evaluate_models(tiny(family), outputs[0], windows=2, length=64)
    assert as_gpu.kl == pytest.approx(as_cpu.kl, rel=1e-3)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"target_bpw": 5}),
        ("llama", GPTQ | {"distill": True, "distill_tokens": 2048}),
        ("llama", GPTQ | {"mode": "mxfp4"}),
        ("qwen3_moe", GPTQ),
    ],
    ids=str,
)
def test_calibrated_methods_lose_as_much(family, options, tiny, tmp_path, monkeypatch):
    outputs = both_ways(tiny(family), tmp_path, monkeypatch, **options)
    as_cpu, as_gpu = (steady_kl(tiny(family), output) for output in outputs)
    assert as_gpu == pytest.approx(as_cpu, rel=0.05)


def test_another_setting_is_refused(llama, out, monkeypatch):
    monkeypatch.setenv(streams.WAY, "metal")
    with pytest.raises(OptionError, match=streams.WAY):
        convert_model(llama, out)


def test_a_large_product_is_evaluated_in_bounded_parts(monkeypatch):
    a, b = mx.random.normal((100, 64)), mx.random.normal((64, 32))
    monkeypatch.setattr(streams, "_MOST_FLOPS", 50_000)
    with counting() as counts:
        found = streams.product(a, b)
    assert 40_000 < counts.most_flops <= 50_000 and not counts.waits
    assert mx.allclose(found, a @ b, atol=1e-4)


@pytest.mark.parametrize("rows", [1, 2, 7, 100])
@pytest.mark.parametrize("stack", [(), (3,)])
def test_a_product_in_parts_is_the_whole_one(rows, stack, monkeypatch):
    a, b = mx.random.normal((*stack, rows, 64)), mx.random.normal((*stack, 64, 32))
    monkeypatch.setattr(streams, "_MOST_FLOPS", 20_000)
    assert mx.allclose(streams.product(a, b), a @ b, atol=1e-4)


@pytest.fixture
def as_gpu(monkeypatch):
    monkeypatch.setenv(streams.WAY, "gpu")


def test_other_cores_read_and_write_while_the_device_stays_on_the_calling_thread(
    llama, out, monkeypatch, as_gpu
):
    threads = defaultdict(set)

    def watched(owner, name):
        usual = getattr(owner, name)

        def watch(*arguments):
            threads[name].add(threading.current_thread())
            return usual(*arguments)

        monkeypatch.setattr(owner, name, watch)

    for owner, name in ((checks, "_are_finite"), (rtn, "round_to_nearest"), (shards, "_write_all")):
        watched(owner, name)
    convert_model(llama, out, method="rtn")
    caller = threading.current_thread()
    assert threads["round_to_nearest"] == {caller}
    assert threads["_are_finite"] - {caller} and threads["_write_all"].isdisjoint({caller})


def test_reading_stays_a_few_items_ahead_of_the_work(as_gpu):
    taken = []
    items = (taken.append(number) or number for number in range(100))
    results = streams.pipelined(mx.array, lambda n, x: (x.item(), len(taken) - n), items, True)
    values, leads = zip(*results, strict=True)
    assert values == tuple(range(100)) and max(leads) == streams._READS_AHEAD + 1


def test_nan_that_another_core_reads_names_its_tensor(tmp_path, out, as_gpu):
    source = write_model(tmp_path / "source", "qwen3_moe", num_experts=16)
    name = "model.layers.1.mlp.experts.9.up_proj.weight"
    weight = tensors_of(source)[name]
    weight[33, 5] = mx.nan
    change_tensors(source, {name: weight})
    with pytest.raises(QuantizationError, match=name):
        convert_model(source, out, method="rtn")


def test_a_tensor_that_failed_to_be_written_is_not_recorded_as_finished(
    llama, tmp_path, out, monkeypatch
):
    write_all, calls = shards._write_all, count()

    def fail_once(*arguments):
        if next(calls) == 20:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_all(*arguments)

    monkeypatch.setattr(shards, "_write_all", fail_once)
    with pytest.raises((OSError, OutputError), match="space"):
        convert_model(llama, out, method="rtn")
    assert "Resuming" in str(convert_model(llama, out, method="rtn").notes)
    assert_same_tensors(out, convert_model(llama, tmp_path / "whole", method="rtn").output)


def counts_of(source, output, **options):
    with counting() as counts:
        convert_model(source, output, check=False, calibration=[evaluation_text()], **options)
    return counts


@pytest.mark.parametrize("method", ["gptq", "learned"])
def test_more_experts_take_hardly_more_launches_or_waits(tmp_path, as_gpu, method):
    counts = []
    for experts in (4, 16):
        config = {"num_experts": experts, "num_hidden_layers": 1}
        source = write_model(tmp_path / str(experts), "qwen3_moe", **config)
        counts.append(counts_of(source, source / "out", method=method, calibration_tokens=512))
    few, many = counts
    assert many.launches < 1.25 * few.launches and many.waits < 1.25 * few.waits


def test_the_number_of_experts_at_once_does_not_change_the_result(
    tiny, tmp_path, out, monkeypatch, as_gpu
):
    options = {"method": "gptq", "calibration_tokens": 512, "check": False}
    together = convert_model(tiny("qwen3_moe"), tmp_path / "together", **options)
    monkeypatch.setattr(collecting, "_CHUNKS_OF_HESSIANS", 0)
    assert_same_tensors(together.output, convert_model(tiny("qwen3_moe"), out, **options).output)


def test_a_column_takes_under_two_launches_and_the_cpu_factors_only_small_blocks(
    monkeypatch, as_gpu
):
    width, factored_sizes, cholesky = 2048, [], factoring.upper_cholesky
    monkeypatch.setattr(
        factoring, "upper_cholesky", lambda x: factored_sizes.append(x.shape[-1]) or cholesky(x)
    )
    hessian, weight = streams.evaluated((mx.eye(width), mx.random.normal((8, width))))
    with counting() as counts:
        factored = factoring.FactoredHessian.of(
            factoring.OrderedHessian.of(hessian, None, None, 64)
        )
        error_feedback(weight, Scheme(), factored)._evaluated()
    assert counts.launches < 2 * width and max(factored_sizes) <= width // 8


def test_a_step_of_distillation_waits_once(llama, out, monkeypatch, as_gpu):
    waits, step = [], Tuning._step

    def counted(*arguments):
        with counting() as counts:
            state = step(*arguments)
        waits.append(counts.waits)
        return state

    monkeypatch.setattr(Tuning, "_step", counted)
    convert_model(llama, out, method="rtn", distill=True, distill_tokens=2048)
    assert len(waits) > 1 and set(waits) == {1}
