"""MXFP4, NVFP4 and BitNet. The expected values come from the formats' definitions."""

import mlx.core as mx
import numpy as np
import pytest
from mlx_vlm.models import deepseek_v4
from mlx_vlm.utils import load_model

from mlxq import OptionError, QuantizationError, SourceError, convert_model, load
from mlxq.evaluation.inspection import inspect_checkpoint
from mlxq.runtime import Silence
from tests.support.models import (
    FAMILIES,
    TOKENS,
    change_config,
    change_tensors,
    relabel,
    relative_error,
    stock_model,
    tensors_of,
)
from tests.support.published import (
    DEEPSEEK_V4,
    GPT_OSS,
    apart,
    output_error,
    own_weights,
    random_mxfp4,
    varied,
    write,
)
from tests.support.quantized_sources import SHAPE, UP, compressed, install_nvfp4


def up_values(folder):
    return stock_model(folder).model.layers[0].mlp.up_proj.weight


@pytest.fixture
def gpt_oss(tmp_path):
    weights = {name: x for name, x in own_weights(GPT_OSS).items() if ".experts." not in name}
    for seed, layer in enumerate(f"model.layers.{i}.mlp.experts" for i in range(2)):
        for part, rows in (("gate_up_proj", 256), ("down_proj", 128)):
            codes, exponents, _ = random_mxfp4((4, rows, 128), seed + rows)
            weights[f"{layer}.{part}_blocks"] = codes.reshape(4, rows, 4, 16)
            weights[f"{layer}.{part}_scales"] = exponents
            weights[f"{layer}.{part}_bias"] = (0.1 * mx.random.normal((4, rows))).astype(
                mx.bfloat16
            )
    config = GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}}
    return write(tmp_path / "gpt-oss", config, weights)


def test_gpt_oss_keeps_its_codes(gpt_oss, out):
    report = convert_model(gpt_oss, out)
    assert {x.scheme for x in report.layers} == {"mxfp4", "bfloat16"}
    assert output_error(gpt_oss, out) < 1e-5 and report.verified["source"] and not report.dropped
    assert abs(report.output_bytes - report.source_bytes) < 2000
    shown = inspect_checkpoint(gpt_oss, None, Silence())
    assert sum(x.bytes for x in shown.tensors) == sum(
        x.nbytes for x in tensors_of(gpt_oss).values()
    )


def test_four_bits_keep_the_experts_and_quantize_the_rest(gpt_oss, out):
    schemes = {x.path.rpartition(".")[2]: x.scheme for x in convert_model(gpt_oss, out, 4).layers}
    assert [schemes[k] for k in ("up_proj", "q_proj", "router")] == [
        "mxfp4",
        "4-bit/64",
        "8-bit/64",
    ]


@pytest.mark.parametrize("options", [{"bits": 8}, {"group_size": 64}, {"mode": "affine"}], ids=str)
def test_another_scheme_needs_requantize(gpt_oss, out, options):
    with pytest.raises(OptionError, match=r"MXFP4.*--requantize"):
        convert_model(gpt_oss, out, **options)
    report = convert_model(gpt_oss, out, **options, requantize=True)
    assert "mxfp4" not in {x.scheme for x in report.layers}
    assert output_error(gpt_oss, out) < (0.03 if "bits" in options else 0.5)


def test_a_scale_that_is_nan_is_refused(gpt_oss, out):
    name = "model.layers.1.mlp.experts.down_proj_scales"
    (scales := tensors_of(gpt_oss)[name])[2, 5, 1] = 255
    change_tensors(gpt_oss, {name: scales})
    with pytest.raises(QuantizationError, match="down_proj hold NaN"):
        convert_model(gpt_oss, out)


def test_compressed_mxfp4_keeps_its_codes(llama, out):
    codes, exponents, values = random_mxfp4(SHAPE)
    stored = {"weight": None, "weight_packed": codes, "weight_scale": exponents}
    change_tensors(llama, {f"{UP}.{key}": array for key, array in stored.items()})
    settings = compressed("mxfp4-pack-quantized", type="float", num_bits=4, group_size=32)
    change_config(llama, quantization_config=settings)
    assert convert_model(llama, out).layers_quantized == 1
    assert mx.array_equal(up_values(out), values)


@pytest.mark.parametrize("maker", ["modelopt", "compressed-tensors"])
@pytest.mark.parametrize("overall", [3e-4, 2.0**-14])
def test_nvfp4_is_decoded_under_requantize(llama, out, maker, overall):
    expected = install_nvfp4(llama, maker, overall)
    with pytest.raises(OptionError, match=r"NVFP4 has a scale for the whole matrix.*--requantize"):
        convert_model(llama, out)
    report = convert_model(llama, out, 8, requantize=True)
    assert relative_error(expected, up_values(out)) < 0.008 and len(report.dropped) == 1


@pytest.mark.parametrize("maker", ["modelopt", "compressed-tensors"])
def test_nvfp4_keeps_its_codes_where_the_scales_can_take_in_the_matrixs(llama, out, maker):
    expected = install_nvfp4(llama, maker, 2.0**-7)
    assert {x.scheme for x in convert_model(llama, out).layers if x.quantized} == {"nvfp4"}
    assert mx.array_equal(up_values(out), expected)


def test_nvfp4_without_the_scale_of_its_matrix_is_refused(llama, out):
    install_nvfp4(llama, "modelopt", 1.0)
    change_tensors(llama, {f"{UP}.weight_scale_2": None})
    relabel(llama, {f"{UP}.weight_scale": "F8_E4M3"})
    with pytest.raises(SourceError, match=r"lacks its .*weight_scale_2"):
        convert_model(llama, out, requantize=True)


def test_deepseek_v4_keeps_its_fp4_experts_and_its_fp8(tmp_path, out):
    model = deepseek_v4.Model(deepseek_v4.ModelConfig.from_dict(DEEPSEEK_V4)).language_model
    floats, stored, types = {}, {}, {}
    for seed, (name, array) in enumerate(apart(varied(model)).items()):
        for new, old in (("w1", "gate_proj"), ("w2", "down_proj"), ("w3", "up_proj")):
            name = name.replace(old, new)
        floats[name] = stored[name] = array
        scale, rows = name.replace(".weight", ".scale"), array.size // array.shape[-1]
        if ".experts." in name:
            stored[name], stored[scale], floats[name] = random_mxfp4(array.shape, seed)
            types |= {name: "I8", scale: "F8_E8M0"}
        elif ".attn.w" in name:
            stored[name] = mx.to_fp8(array.reshape(rows, -1).astype(mx.float32) * 64)
            stored[scale] = mx.full((rows // 128, array.shape[-1] // 128), 121, mx.uint8)
            floats[name] = mx.from_fp8(stored[name], mx.float32) / 64
            types |= {name: "F8_E4M3", scale: "F8_E8M0"}
    settings = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    source = write(tmp_path / "fp4", DEEPSEEK_V4 | {"quantization_config": settings}, stored)
    relabel(source, types)

    def logits(folder):
        (loaded := load_model(folder)).set_dtype(mx.float32)
        return loaded(TOKENS).logits

    schemes = {x.path.split("0.")[-1]: x.scheme for x in convert_model(source, out).layers}
    assert [schemes[k] for k in ("ffn.switch_mlp.up_proj", "attn.wo_a")] == ["mxfp4", "mxfp8"]
    assert (
        relative_error(logits(write(tmp_path / "floats", DEEPSEEK_V4, floats)), logits(out)) < 1e-4
    )
    report = convert_model(source, tmp_path / "smaller", 4, method="rtn")
    assert {x.scheme for x in report.layers if "lm_head" in x.path} == {"4-bit/64"}
    assert {x.mse for x in report.layers if "attn.wo_a" in x.path or "switch_mlp" in x.path} == {0}


def packed_ternary(signs):
    quarters = mx.split((signs + 1).astype(mx.uint8), 4)
    return sum(quarter << 2 * i for i, quarter in enumerate(quarters))


@pytest.mark.parametrize(("kind", "step"), [("bitlinear", 1 / 16), ("autobitlinear", 16)])
def test_bitnet_becomes_two_bit_layers(llama, out, kind, step):
    signs = mx.random.randint(-1, 2, SHAPE)
    scale = mx.array([16], mx.bfloat16)
    change_tensors(llama, {f"{UP}.weight": packed_ternary(signs), f"{UP}.weight_scale": scale})
    change_config(llama, quantization_config={"quant_method": "bitnet", "linear_class": kind})
    assert [x.scheme for x in convert_model(llama, out).layers if x.quantized] == ["2-bit/128"]
    assert mx.array_equal(up_values(out), signs * step)


@pytest.mark.parametrize(("kind", "step"), [("bitlinear", 1 / 16), ("autobitlinear", 16)])
def test_an_architecture_with_packed_layers_of_its_own_keeps_the_bytes(tmp_path, out, kind, step):
    config = FAMILIES["llama"] | {"model_type": "bitnet"}
    weights = own_weights(config)
    weights[f"{UP}.weight"] = packed_ternary(mx.random.randint(-1, 2, SHAPE))
    weights[f"{UP}.weight_scale"] = mx.array([16], mx.bfloat16)
    settings = {"quant_method": "bitnet", "linear_class": kind}
    source = write(tmp_path / "source", config | {"quantization_config": settings}, weights)
    convert_model(source, out, 8, method="rtn")
    result = tensors_of(out)
    assert np.array_equal(result[f"{UP}.weight"], weights[f"{UP}.weight"])
    assert result[f"{UP}.weight_scale"].item() == step


def test_a_decoded_model_that_kept_its_config_is_a_float_one(llama, out):
    change_config(llama, quantization_config={"quant_method": "mxfp4", "dequantize": True})
    assert {x.scheme for x in convert_model(llama, out, method="rtn").layers} == {"4-bit/64"}


def test_it_loads_without_a_conversion(gpt_oss):
    (model := load(gpt_oss)[0]).set_dtype(mx.float32)
    assert model.layers[0].mlp.experts.up_proj.mode == "mxfp4"
    assert relative_error(stock_model(gpt_oss)(TOKENS), model(TOKENS)) < 1e-4
