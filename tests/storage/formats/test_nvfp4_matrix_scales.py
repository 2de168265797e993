"""NVFP4 keeps its codes where the loader takes a scale for each matrix. Stock loaders judge it."""

import json

import mlx.core as mx
import pytest
from mlx_lm.models.switch_layers import SwitchLinear
from mlx_lm.utils import load_model as load_in_mlx_lm
from mlx_vlm.utils import load_model as load_in_mlx_vlm

from mlxq import OptionError, QuantizationError, convert_model, load, save
from mlxq.model.arch.multimodal import MultimodalArchitecture, vlm_package
from mlxq.model.engine import materialize
from tests.support.models import (
    FAMILIES,
    TOKENS,
    change_config,
    relabel,
    relative_error,
    tensors_of,
)
from tests.support.published import (
    GEMMA4,
    apart,
    fused,
    own_weights,
    random_fp4,
    varied,
    write,
    write_gemma4,
)
from tests.support.quantized_sources import compressed

MOE = FAMILIES["qwen3_moe"] | {"model_type": "qwen3_moe"}
# mlx-vlm alone has code for it.
COHERE = FAMILIES["mistral"] | {
    "model_type": "cohere2_moe",
    "intermediate_size": 64,
    "num_experts": 4,
    "num_experts_per_tok": 2,
}
SETTINGS = {
    "modelopt": {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"},
    "compressed-tensors": compressed(
        "nvfp4-pack-quantized", type="float", num_bits=4, strategy="tensor_group", group_size=16
    ),
}


def write_pair(tmp_path, config, weights, is_fp4, maker="modelopt", is_fp8=lambda name: False):
    """Write a release, and the floats that it stands for."""
    floats, stored, types = dict(weights), dict(weights), {}
    for seed, (name, array) in enumerate(weights.items()):
        stem = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
        if is_fp8(name):
            stored[name] = mx.to_fp8(array.astype(mx.float32) * 300)
            stored[f"{stem}weight_scale"] = mx.array(1 / 300)
            floats[name] = (mx.from_fp8(stored[name], mx.float32) / 300).astype(mx.bfloat16)
            types[name] = "F8_E4M3"
        if not is_fp4(name):
            continue
        codes, values = random_fp4(array.shape, seed)
        scales = mx.random.randint(0x60, 0x70, (*array.shape[:-1], array.shape[-1] // 16))
        scales = scales.astype(mx.uint8)
        halves = (2,) if "gate_up" in name else ()
        overall = mx.random.uniform(1e-4, 6e-4, (*array.shape[:-2], *halves))
        by_row = mx.repeat(overall.flatten(), array[..., 0].size // overall.size)
        floats[name] = values * mx.repeat(mx.from_fp8(scales, mx.float32), 16, -1)
        floats[name] *= by_row.reshape(*array.shape[:-1], 1)
        stored[f"{stem}weight_scale"] = scales
        types[f"{stem}weight_scale"] = "F8_E4M3"
        if maker == "modelopt":
            stored |= {name: codes, f"{stem}weight_scale_2": overall}
        else:
            del stored[name]
            stored |= {
                f"{stem}weight_packed": codes,
                f"{stem}weight_global_scale": 1 / overall[None],
            }
    source = write(tmp_path / "release", config | {"quantization_config": SETTINGS[maker]}, stored)
    relabel(source, types)
    return source, write(tmp_path / "floats", config, floats)


def logits(model):
    model.set_dtype(mx.float32)
    output = model(TOKENS)
    return getattr(output, "logits", output)


def in_mlx_lm(folder):
    """Its kernel needs a GPU for these scales, so MLX itself turns the experts into floats."""
    model, _ = load_in_mlx_lm(folder)
    for block in model.layers:
        experts = block.mlp.switch_mlp
        for name, layer in list(experts.items()):
            if "global_scale" in layer:
                floats = SwitchLinear(1, 1, 1, bias=False)
                parts = zip(layer.weight, layer.scales, layer.global_scale, strict=True)
                floats.weight = mx.stack([dequantized(*part) for part in parts])
                experts[name] = floats
    return logits(model)


def dequantized(codes, scales, overall):
    return mx.dequantize(codes, scales, mode="nvfp4", global_scale=overall, dtype=mx.float32)


def of_experts(name):
    return ".experts." in name


@pytest.mark.parametrize("maker", SETTINGS)
def test_experts_keep_their_codes_in_mlx_lm(tmp_path, out, maker, monkeypatch):
    source, floats = write_pair(tmp_path, MOE, apart(own_weights(MOE)), of_experts, maker)
    report = convert_model(source, out)
    assert {x.scheme for x in report.layers if "switch_mlp" in x.path} == {"nvfp4"}
    assert any("current release of mlx-lm" in note for note in report.notes)
    expected = in_mlx_lm(floats)
    assert relative_error(expected, in_mlx_lm(out)) < 1e-4
    for folder in (source, out):
        assert relative_error(expected, logits(load(folder)[0])) < 1e-4
    monkeypatch.setattr(materialize, "has_gpu", lambda: True)
    saved = save(load(out)[0], tmp_path / "saved")
    assert "model.layers.0.mlp.switch_mlp.up_proj.global_scale" in tensors_of(saved)
    assert relative_error(expected, in_mlx_lm(saved)) < 1e-4


def test_fp8_beside_them_is_decoded_or_takes_the_bits_that_are_asked_for(tmp_path, out):
    def of_attention(name):
        return "self_attn" in name and "_proj" in name

    weights = apart(own_weights(MOE))
    source, floats = write_pair(tmp_path, MOE, weights, of_experts, is_fp8=of_attention)
    convert_model(source, out)
    assert relative_error(in_mlx_lm(floats), in_mlx_lm(out)) < 1e-4
    report = convert_model(source, tmp_path / "small", 4)
    schemes = {x.path.rpartition(".")[2]: x.scheme for x in report.layers}
    assert (schemes["q_proj"], schemes["up_proj"]) == ("4-bit/64", "nvfp4")
    assert relative_error(in_mlx_lm(floats), in_mlx_lm(tmp_path / "small")) < 0.5
    # Swift's decoder throws on any other key.
    entries = json.loads((tmp_path / "small" / "config.json").read_text())["quantization"]
    keys = {key for entry in entries.values() if isinstance(entry, dict) for key in entry}
    assert keys == {"bits", "group_size", "mode"}


@pytest.mark.parametrize("method", ["fp8", "mxfp8"])
def test_an_fp8_config_that_also_declares_nvfp4_experts(tmp_path, out, method):
    weights = apart(own_weights(MOE))
    source, floats = write_pair(tmp_path, MOE, weights, of_experts, is_fp8=lambda x: "q_proj" in x)
    layers = {"layers.0.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16}}
    settings = {"quant_method": method, "fmt": "e4m3", "weight_block_size": [128, 128]}
    settings |= {"moe_quant_algo": "NVFP4", "quant_algo": "MIXED_PRECISION", "group_size": 16}
    change_config(source, quantization_config=settings | {"quantized_layers": layers})
    assert "nvfp4" in {layer.scheme for layer in convert_model(source, out).layers}
    assert relative_error(in_mlx_lm(floats), in_mlx_lm(out)) < 1e-4


def test_the_few_layers_without_a_place_are_decoded_and_not_rounded(tmp_path, out):
    weights = apart(own_weights(MOE))
    source, floats = write_pair(tmp_path, MOE, weights, lambda name: "_proj" in name)
    report = convert_model(source, out)
    assert {x.scheme for x in report.layers if "self_attn" in x.path} == {"bfloat16"}
    assert relative_error(in_mlx_lm(floats)[0, :4], in_mlx_lm(out)[0, :4]) < 0.01
    report = convert_model(source, tmp_path / "rounded", requantize=True)
    assert {x.scheme for x in report.layers if x.quantized} == {"nvfp4", "4-bit/32"}


def test_fused_experts_have_a_scale_for_each_half(tmp_path, out):
    source, floats = write_pair(tmp_path, MOE, fused(own_weights(MOE)), of_experts)
    convert_model(source, out)
    convert_model(floats, tmp_path / "unfused", 16)
    assert relative_error(in_mlx_lm(tmp_path / "unfused")[0, :4], in_mlx_lm(out)[0, :4]) < 0.01


def test_a_model_of_mlx_vlm_alone_keeps_the_codes_of_dense_layers_too(tmp_path, out, monkeypatch):
    weights = varied(MultimodalArchitecture(COHERE, vlm_package(COHERE)).build().language_model)
    source, floats = write_pair(tmp_path, COHERE, apart(weights), lambda name: "_proj" in name)
    report = convert_model(source, out)
    assert {x.scheme for x in report.layers if "_proj" in x.path} == {"nvfp4"}
    expected = logits(load_in_mlx_vlm(floats))
    assert relative_error(expected, logits(load_in_mlx_vlm(out))) < 1e-4
    monkeypatch.setattr(materialize, "has_gpu", lambda: True)
    assert relative_error(expected, logits(load(out)[0])) < 1e-4


def test_a_model_that_both_libraries_run_stays_open_to_both(tmp_path, out):
    whole = write_gemma4(tmp_path / "whole")
    config = json.loads((whole / "config.json").read_text()) | {"text_config": GEMMA4}

    def of_the_mlp(name):
        return name.startswith("language_model") and ".mlp." in name

    source, _ = write_pair(tmp_path, config, tensors_of(whole), of_the_mlp)
    with pytest.raises(OptionError, match=r"whole matrix.*--requantize"):
        convert_model(source, out)


def test_a_scale_that_is_not_finite_is_refused(tmp_path, out):
    weights = apart(own_weights(MOE))
    source, _ = write_pair(tmp_path, MOE, weights, of_experts)
    [file] = source.glob("*.safetensors")
    name = "model.layers.1.mlp.experts.2.up_proj.weight_scale_2"
    content = file.read_bytes()
    stored = tensors_of(source)[name]
    file.write_bytes(content.replace(bytes(memoryview(stored)), bytes(memoryview(stored * mx.nan))))
    with pytest.raises(QuantizationError, match=f"{name} is not finite"):
        convert_model(source, out)
