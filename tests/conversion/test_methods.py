"""Sampled text, distillation and adapters in whole conversions."""

import json

import mlx.core as mx
import mlx_lm
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers

import mlxq
from mlxq import SourceError, convert_model
from mlxq.calibration import sampler
from mlxq.conversion.options import ConvertOptions
from mlxq.conversion.sizes import resolve
from mlxq.methods.gptq import error_feedback as gptq
from mlxq.methods.gptq import layer_solver as feedback
from mlxq.model.engine import materialize
from mlxq.runtime import Progress
from mlxq.runtime.ranks import ALONE
from mlxq.source.binding import bind_model
from tests.support.models import (
    TOKENS,
    assert_same_tensors,
    change_tensors,
    kl,
    steady_kl,
    stock_kl,
    stock_model,
    store,
    tensors_of,
    write_model,
)
from tests.support.opening import bound

GPTQ = {"method": "gptq", "calibration_tokens": 1024, "check": False}


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({}, 16_384),
        ({"distill": True}, 49_152),
        ({"distill": True, "distill_tokens": 512}, 16_384),
        ({"distill": True, "distill_tokens": 32_768}, 24_576),
        ({"distill": True, "distill_tokens": 1_000_000}, 49_152),
        ({"distill": True, "calibration_tokens": 1024}, 1024),
    ],
    ids=str,
)
def test_gptq_takes_more_text_before_a_long_tuning(llama, options, tokens):
    opened, asked = bound(llama, Progress()), resolve(ConvertOptions(method="gptq", **options))
    samples = opened.task.calibration_set(
        asked.calibration_request(lambda: opened.model, Progress(), ALONE)
    )
    assert sum(batch.size for batch in samples.shaped_like_full()) == tokens


def test_gptq_tries_harder_before_tuning(llama, tmp_path, monkeypatch):
    efforts = []

    def spy(*arguments):
        efforts.append(arguments[-1])
        return gptq.error_feedback(*arguments)

    monkeypatch.setattr(feedback, "error_feedback", spy)
    runs = {"plain": ({}, gptq.NORMAL_EFFORT)}
    runs["tuned"] = {"distill": True, "distill_tokens": 512}, gptq.THOROUGH_EFFORT
    for name, (options, expected) in runs.items():
        convert_model(llama, tmp_path / name, **GPTQ, **options)
        assert efforts and all(effort is expected for effort in efforts)
        efforts.clear()


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "deepseek_v3", "jamba"])
def test_each_sampled_token_is_drawn_from_stocks_prediction_for_the_text_before_it(
    tmp_path, monkeypatch, family
):
    source = write_model(tmp_path / family, family, mx.float32)  # A GPU samples in the stored type.
    steps, draw = [], sampler.draw

    def spy(logits, uniform):
        steps.append((logits, draw(logits, uniform)[:, 0]))
        return steps[-1][1][:, None]

    monkeypatch.setattr(sampler, "draw", spy)
    opened = bound(source, Progress())
    request = resolve(ConvertOptions(**GPTQ)).calibration_request(
        lambda: bind_model(opened, Progress()).model, Progress(), ALONE
    )
    windows = mx.concatenate(opened.task.calibration_set(request).full())
    logits, drawn = (mx.stack(x, 1) for x in zip(*steps, strict=True))
    assert kl(stock_model(source)(windows[:, :-1]), logits) < 1e-4
    assert mx.array_equal(windows[:, -16:], drawn[:, -16:])  # Past the longest opening.


def test_sampled_text_follows_the_seed(llama, tmp_path):
    runs = [
        convert_model(llama, tmp_path / str(i), seed=s, **GPTQ).output
        for i, s in enumerate((1, 1, 2))
    ]
    assert_same_tensors(runs[0], runs[1])
    assert stock_kl(runs[0], runs[2]) > 0


def test_a_source_too_large_for_memory_samples_from_a_quantized_copy(llama, out, monkeypatch):
    from_floats = convert_model(llama, out.with_name("usual"), **GPTQ).output
    monkeypatch.setattr(materialize, "usable_memory", lambda: 300_000)
    assert "sampling from a 6-bit copy" in str(convert_model(llama, out, **GPTQ).notes)
    assert steady_kl(llama, out) < 1.3 * steady_kl(llama, from_floats)


def test_a_large_source_on_a_cpu_writes_the_same_text_from_its_files(llama, out, monkeypatch):
    monkeypatch.setattr(sampler, "_LEAST_BATCH", 1)  # A batch for each core.
    monkeypatch.setattr(materialize, "has_gpu", lambda: False)
    from_memory = convert_model(llama, out.with_name("usual"), **GPTQ).output
    monkeypatch.setattr(materialize, "_fits_in_float32", lambda _: False)
    monkeypatch.delattr(materialize, "_fitting_copy")
    assert_same_tensors(from_memory, convert_model(llama, out, **GPTQ).output)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_distillation_keeps_the_codes_and_lowers_the_loss(tiny, tmp_path, out, family):
    plain = convert_model(tiny(family), tmp_path / "plain", 2, method="rtn").output
    report = convert_model(tiny(family), out, 2, method="rtn", distill=True, distill_tokens=6000)
    assert report.distillation["kl_after"] < report.distillation["kl_before"]
    assert steady_kl(tiny(family), out) < steady_kl(tiny(family), plain)
    before, after = tensors_of(plain), tensors_of(out)
    changed = {name for name in before if not mx.array_equal(before[name], after[name])}
    assert "model.norm.weight" in changed and all(
        before[name].dtype != mx.uint32 for name in changed
    )


def write_mlx_adapter(source, folder, kind, keys):
    """Returns the logits that mlx-lm gives with the adapter attached."""
    model, settings = (
        stock_model(source).freeze(),
        {"rank": 4, "scale": 2.0, "dropout": 0.0, "keys": keys},
    )
    linear_to_lora_layers(model, 2, settings, use_dora=kind == "dora")
    arrays = {
        k: v + 0.05 * mx.random.normal(v.shape)
        for k, v in tree_flatten(model.trainable_parameters())
    }
    folder.mkdir()
    store(folder, arrays, "adapters.safetensors")
    config = {"fine_tune_type": kind, "num_layers": 2, "lora_parameters": settings}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return model.load_weights(list(arrays.items()), strict=False).eval()(TOKENS)


@pytest.mark.parametrize(
    ("family", "kind", "keys"),
    [
        ("qwen2", "lora", ["self_attn.q_proj", "mlp.down_proj", "model.embed_tokens"]),
        ("llama", "dora", ["self_attn.v_proj", "mlp.up_proj"]),
        ("qwen3_moe", "lora", ["mlp.switch_mlp.down_proj", "self_attn.o_proj"]),
    ],
)
def test_an_adapter_of_mlx_lm_is_merged(tiny, tmp_path, out, family, kind, keys):
    source, adapter = tiny(family), tmp_path / "adapter"
    wanted = write_mlx_adapter(source, adapter, kind, keys)
    convert_model(source, out, 8, adapter=adapter)
    assert kl(wanted, stock_model(out)(TOKENS)) < 0.05 * kl(wanted, stock_model(source)(TOKENS))
    assert mx.allclose(mlxq.fuse_lora(stock_model(source), adapter)(TOKENS), wanted, atol=1e-3)
    attached = mlx_lm.load(str(source), adapter_path=str(adapter))[0]
    attached.set_dtype(mx.float32)
    assert mx.allclose(mlxq.fuse_lora(attached)(TOKENS), wanted, atol=1e-3)
    assert not any("lora" in name for name, _ in tree_flatten(attached.parameters()))


def test_an_adapter_of_peft_is_merged(llama, tmp_path, out):
    path, adapter = "model.layers.1.mlp.up_proj", tmp_path / "adapter"
    adapter.mkdir()
    a, b = 0.1 * mx.random.normal((4, 128)), 0.1 * mx.random.normal((256, 4))
    factors = {f"base_model.model.{path}.lora_{k}.weight": v for k, v in (("A", a), ("B", b))}
    store(adapter, factors, "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    convert_model(llama, out, method="rtn", adapter=adapter)
    merged = tensors_of(llama)[f"{path}.weight"] + 2 * b @ a
    change_tensors(llama, {f"{path}.weight": merged.astype(mx.bfloat16)})
    assert_same_tensors(out, convert_model(llama, tmp_path / "merged", method="rtn").output)
    store(
        adapter,
        {k.replace(".1.", ".9."): v for k, v in factors.items()},
        "adapter_model.safetensors",
    )
    with pytest.raises(SourceError, match=r"layers\.9.*the model lacks"):
        convert_model(llama, tmp_path / "other", adapter=adapter)
