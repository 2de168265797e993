"""AWQ, GPTQ, compressed-tensors and FP8. The packed bytes come from the makers' own code."""

import mlx.core as mx
import numpy as np
import pytest

from mlxq import OptionError, SourceError, convert_model
from tests.support.commands import ROOT
from tests.support.models import (
    assert_same_tensors,
    change_config,
    change_tensors,
    config_of,
    relabel,
    stock_kl,
    tensors_of,
    write_model,
)
from tests.support.quantized_sources import compressed

LAYERS = np.load(ROOT / "tests/data/packed_layers.npz")
KINDS = sorted({name.partition("/")[0] for name in LAYERS})
K, V = (f"model.layers.0.self_attn.{name}_proj" for name in "kv")


def settings_for(kind):
    maker, _, bits = kind.partition("-")
    if maker.startswith("compressed"):
        return compressed("pack-quantized", type="int", num_bits=int(bits), group_size=64)
    own = {
        "awq": {"quant_method": "awq", "version": "GEMM"},
        "gptq_v2": {"checkpoint_format": "gptq_v2"},
        "gptqmodel": {"meta": {"quantizer": ["gptqmodel:7.7.0"]}},
    }
    return {"quant_method": "gptq", "bits": int(bits), "group_size": 64} | own.get(maker, {})


@pytest.fixture
def source(tmp_path):
    """Its k_proj is 32 by 128, as the packed layers are."""
    return write_model(
        tmp_path / "source", dtype=mx.float16, num_key_value_heads=1, num_hidden_layers=1
    )


def install(source, kind, **changes):
    arrays = {k.partition("/")[2]: mx.array(LAYERS[k]) for k in LAYERS if k.startswith(f"{kind}/")}
    expected = arrays.pop("expected")
    change_tensors(
        source, {f"{K}.weight": None} | {f"{K}.{k}": v for k, v in (arrays | changes).items()}
    )
    change_config(source, quantization_config=settings_for(kind))
    return expected


def values_in(folder, path=K):
    tensors, settings = tensors_of(folder), config_of(folder)["quantization"]
    grid = (tensors[f"{path}.{part}"].astype(mx.float32) for part in ("scales", "biases"))
    settings = {key: settings.get(path, settings)[key] for key in ("bits", "group_size")}
    return mx.dequantize(tensors[f"{path}.weight"], *grid, **settings)


@pytest.mark.parametrize("kind", KINDS)
def test_codes_are_repacked_unchanged(source, out, kind):
    expected = install(source, kind)
    report = convert_model(source, out)
    # A bias is a scale times a zero point, rounded to float16. A step is 1/128 or more.
    assert mx.abs(values_in(out) - expected).max() < 1e-3
    [layer] = [layer for layer in report.layers if layer.quantized]
    assert layer.scheme == f"{kind[-1]}-bit/64" and "repacked unchanged" in layer.reason
    assert report.dropped == [] and report.check["kl"] < 1e-4


def test_another_width_needs_requantize(source, tmp_path, out):
    expected = install(source, "awq-4")
    with pytest.raises(OptionError, match="--requantize"):
        convert_model(source, out, bits=8)
    assert convert_model(source, out, bits=8, requantize=True).layers_quantized == 8
    assert mx.abs(values_in(out) - expected).max() < 2e-3
    convert_model(source, tmp_path / "float", dequantize=True)
    assert mx.allclose(tensors_of(tmp_path / "float")[f"{K}.weight"], expected, atol=1e-4)


def test_a_group_index_that_reorders_needs_requantize(source, tmp_path, out):
    expected = install(source, "gptq-4", g_idx=mx.arange(128) // 64)
    assert convert_model(source, tmp_path / "plain").settings["method"] == "repack"
    # Swapping the scales and zero points of the two groups, and the index too, changes nothing.
    swapped = {k: mx.array(LAYERS[f"gptq-4/{k}"][::-1].copy()) for k in ("scales", "qzeros")}
    install(source, "gptq-4", g_idx=1 - mx.arange(128) // 64, **swapped)
    with pytest.raises(OptionError, match=r"g_idx.*--requantize"):
        convert_model(source, out)
    convert_model(source, out, bits=8, requantize=True)
    assert mx.abs(values_in(out) - expected).max() < 2e-3


def test_plain_int8_with_a_scale_for_each_channel(source, out):
    codes, scales = (
        mx.random.randint(-128, 128, (32, 128)).astype(mx.int8),
        mx.full((32, 1), 2.0**-9),
    )
    change_tensors(source, {f"{K}.weight": codes, f"{K}.weight_scale": scales})
    change_config(source, quantization_config=compressed("int-quantized", type="int", num_bits=8))
    convert_model(source, out)
    assert mx.array_equal(values_in(out), codes * scales)


@pytest.mark.parametrize(
    ("name", "shape", "settings"),
    [
        ("weight_scale", (), {"quant_method": "fp8"}),
        ("weight_scale", (320, 1), compressed("float-quantized", type="float", num_bits=8)),
        ("weight_scale_inv", (3, 2), {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    ],
)
def test_fp8_scales_are_applied_and_then_it_is_quantized(tmp_path, out, name, shape, settings):
    source, path = (
        write_model(tmp_path / "fp8", hidden_size=192, intermediate_size=320),
        "model.layers.0.mlp.up_proj",
    )
    codes, scales = (
        mx.to_fp8(100 * mx.random.normal((320, 192))),
        1e-3 * mx.random.uniform(0.2, 1, shape),
    )
    change_tensors(source, {f"{path}.weight": codes, f"{path}.{name}": scales})
    relabel(source, {f"{path}.weight": "F8_E4M3"})
    change_config(source, quantization_config=settings)
    report = convert_model(source, out, bits=8)
    if shape == (3, 2):
        scales = mx.array(np.kron(scales, np.ones((128, 128), np.float32))[:320, :192])
    expected = mx.from_fp8(codes, mx.float32) * scales
    assert mx.abs(values_in(out, path) - expected).max() < 0.02 * mx.abs(expected).max()
    assert report.dropped == [] and report.layers_kept == 0


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        ({"quant_method": "awq", "version": "gemv"}, r"awq \(gemv\)"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        (compressed("marlin-24", type="int"), "marlin-24"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"quant_method": "bitnet", "quantization_mode": "online"}, "quantization_mode = online"),
        ({"quant_method": "bitnet", "use_rms_norm": True}, "use_rms_norm = True"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "backend = llm-awq"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "rotation = hadamard"),
        ({"quant_method": "gptq", "adapter": {"name": "lora"}}, "adapter = "),
        ({"quant_method": "fp8", "fmt": "e4m3fnuz"}, "fmt = e4m3fnuz"),
        ({"quant_method": "fp8", "not_yet_invented": 3}, "not_yet_invented = 3"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (compressed("pack-quantized", strategy="attn_head"), "strategy = attn_head"),
    ],
)
def test_other_formats_are_refused_by_name(llama, out, settings, name):
    change_config(llama, quantization_config=settings)
    if "load_in_8bit" in settings:  # Beside floats alone, that config would be a stale one.
        change_tensors(llama, {f"{K}.weight": mx.zeros((64, 128), mx.int8)})
    with pytest.raises(SourceError, match=name):
        convert_model(llama, out)


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
        {"quant_method": "bitsandbytes", "load_in_8bit": True},
        {"quant_method": "gptq", "bits": 4, "group_size": 128},
        {"quant_method": "awq", "bits": 4, "group_size": 128},
        {"bits": 4, "group_size": 64},
    ],
    ids=str,
)
def test_floats_under_a_stale_config_are_floats(llama, out, converted, settings):
    change_config(llama, quantization_config=settings)
    convert_model(llama, out, method="rtn")
    assert_same_tensors(out, converted)
    assert config_of(out) == config_of(converted)


def test_the_settings_that_autoround_0_15_always_writes(source, out):
    install(source, "gptq-4")
    added = dict.fromkeys(("static_kv_granularity", "static_attention_granularity"), "tensor")
    change_config(source, quantization_config=settings_for("gptq-4") | added)
    assert convert_model(source, out).settings["method"] == "repack"


def test_a_setting_that_is_unknown_and_off_changes_nothing(source, out):
    install(source, "gptq-4")
    change_config(source, quantization_config=settings_for("gptq-4") | {"rotation": None})
    assert convert_model(source, out).settings["method"] == "repack"


def test_a_setting_whose_tensors_are_absent_is_refused(source, out):
    install(source, "gptq-4", g_idx=None)
    change_config(source, quantization_config=settings_for("gptq-4") | {"desc_act": True})
    with pytest.raises(SourceError, match="desc_act"):
        convert_model(source, out)


def test_awq_activation_scales_divide_the_next_layers_inputs(source, tmp_path, out):
    expected = install(source, "awq-4")
    plain = write_model(
        tmp_path / "plain", dtype=mx.float16, num_key_value_heads=1, num_hidden_layers=1
    )
    down, scales = "model.layers.0.mlp.down_proj.weight", mx.exp(mx.random.normal((256,)))
    change_tensors(source, {"model.layers.0.mlp.act.scales": scales})
    change_tensors(plain, {f"{K}.weight": expected, down: tensors_of(plain)[down] / scales})
    assert convert_model(source, out, 8, requantize=True, method="rtn").dropped == []
    assert stock_kl(plain, out) < 1e-3


@pytest.mark.parametrize("stated", [{"scale_fmt": "ue8m0"}, {}])
def test_fp8_scales_in_bytes_are_exponents_if_the_config_says_so(source, out, stated):
    codes = mx.to_fp8(100 * mx.random.normal((32, 128)))
    change_tensors(
        source, {f"{K}.weight": codes, f"{K}.weight_scale_inv": mx.array([[117]], mx.uint8)}
    )
    relabel(source, {f"{K}.weight": "F8_E4M3"})
    change_config(source, quantization_config={"quant_method": "fp8", **stated})
    if not stated:
        with pytest.raises(SourceError, match="scale_fmt ue8m0"):
            convert_model(source, out)
        return
    convert_model(source, out, 8, method="rtn")
    assert mx.allclose(values_in(out), mx.from_fp8(codes, mx.float32) / 1024, atol=5e-3)
