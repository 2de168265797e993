"""The way of working that suits a GPU, run on whatever device there is."""

import mlx.core as mx
import pytest

from mlxq import OptionError, convert_model, evaluate_models
from mlxq.runtime import streams
from scripts.counting import counting
from tests.support.models import assert_same_tensors, steady_kl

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
@pytest.mark.parametrize("most_flops", [50_000, 1 << 39])
def test_a_product_that_streams_share_is_the_whole_one(rows, most_flops, monkeypatch):
    a, b = mx.random.normal((rows, 64)), mx.random.normal((64, 32))
    monkeypatch.setattr(streams, "_MOST_FLOPS", most_flops)
    monkeypatch.setattr(streams, "_LEAST_FLOPS_FOR_A_CORE", 1)
    shared = [mx.new_stream(mx.default_device()) for _ in range(3)]
    assert mx.allclose(streams.product(a, b, shared=shared), a @ b, atol=1e-4)
