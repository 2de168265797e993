"""Every method on every kind of architecture, judged by stock mlx-lm."""

from statistics import median

import mlx.core as mx
import mlx_lm
import pytest

import mlxq
from tests.support.models import (
    FAMILIES,
    TOKENS,
    UNTRAINED,
    assert_same_tensors,
    config_of,
    kl,
    own_text,
    steady_kl,
    stock_kl,
    stock_model,
    tensors_of,
    write_model,
)

pytestmark = pytest.mark.filterwarnings("error::mlxq.MlxqWarning", f"ignore:{UNTRAINED}")


@pytest.mark.parametrize("family", FAMILIES)
def test_stock_mlx_lm_loads_the_result_and_it_is_close_to_the_source(tiny, family, out):
    report = mlxq.convert_model(tiny(family), out, bits=8)
    assert report.settings["method"] == "imatrix" and report.layers_quantized > 8
    # The median, since a random router sends the odd token to another expert on the least change.
    wanted, found = (stock_model(folder)(TOKENS)[0] for folder in (tiny(family), out))
    assert 0 < median(map(kl, wanted, found)) < 0.003 and kl(wanted, found) < 0.03
    assert 0 < report.check["kl"] < 0.01
    assert report.output_bytes == sum(file.stat().st_size for file in out.glob("*.safetensors"))
    ours, stock = mlxq.load(out)[0], mlx_lm.load(str(out))[0]
    assert mx.array_equal(ours(TOKENS[:, :8]), stock(TOKENS[:, :8]))


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "gpt2"])
def test_rtn_gives_the_tensors_of_mlx_lm_convert(tiny, family, tmp_path, out):
    mlxq.convert_model(tiny(family), out, method="rtn")
    mlx_lm.convert(str(tiny(family)), str(tmp_path / "stock"), quantize=True)
    assert_same_tensors(out, tmp_path / "stock")


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "qwen3_moe", "deepseek_v3", "jamba"])
def test_each_method_loses_less_than_the_one_before(tiny, family, tmp_path):
    def loss(method, **options):
        output = mlxq.convert_model(
            tiny(family), tmp_path / method, 3, method=method, check=False, **options
        ).output
        return stock_kl(tiny(family), output, text)

    text = own_text(tiny(family))
    rtn, imatrix, gptq = loss("rtn"), loss("imatrix"), loss("gptq", calibration_tokens=2048)
    assert gptq < 0.93 * imatrix < 0.85 * rtn


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_the_default_beats_stock_rounding_at_every_width(tiny, bits, tmp_path, out):
    mlxq.convert_model(tiny("llama"), out, bits, check=False)
    mlxq.convert_model(tiny("llama"), tmp_path / "rtn", bits, method="rtn")
    assert steady_kl(tiny("llama"), out) < steady_kl(tiny("llama"), tmp_path / "rtn")


@pytest.mark.parametrize("mode", ["mxfp4", "nvfp4", "mxfp8"])
def test_microscaled_modes_match_stock(tiny, mode, tmp_path, out):
    mlxq.convert_model(tiny("llama"), out, mode=mode, method="rtn")
    mlx_lm.convert(str(tiny("llama")), str(tmp_path / "stock"), quantize=True, q_mode=mode)
    assert_same_tensors(out, tmp_path / "stock")
    assert config_of(out)["quantization"] == config_of(tmp_path / "stock")["quantization"]


@pytest.mark.parametrize("mode", ["mxfp4", "nvfp4"])
def test_the_methods_improve_on_each_other_in_four_bit_floats(tiny, mode, tmp_path):
    def loss(method, **options):
        folder = tmp_path / method
        mlxq.convert_model(tiny("llama"), folder, mode=mode, method=method, check=False, **options)
        return stock_kl(tiny("llama"), folder, text)

    text = own_text(tiny("llama"))
    assert loss("gptq", calibration_tokens=2048) < loss("imatrix") < loss("rtn")


def test_mixed_recipes_match_stock(tiny, tmp_path, out):
    source, recipe = tiny("qwen2"), {"quant_predicate": "mixed_3_6"}
    mlxq.convert_model(source, out, method="rtn", **recipe)
    mlx_lm.convert(str(source), str(tmp_path / "stock"), quantize=True, **recipe)
    assert_same_tensors(out, tmp_path / "stock")
    # Stock's config gives these layers a group size of null.
    with pytest.warns(mlxq.MlxqWarning, match="itself quantized"):
        assert mlxq.evaluate_models(out, tmp_path / "stock", windows=1, length=16)[0].kl == 0


@pytest.mark.parametrize("method", ["imatrix", "gptq"])
def test_experts_that_see_no_token_are_still_solved_well(method, tmp_path, out):
    source = write_model(
        tmp_path / "moe", "qwen3_moe", num_experts=24, num_experts_per_tok=1, num_hidden_layers=1
    )
    (text := tmp_path / "short.txt").write_text("abc")
    report = mlxq.convert_model(source, out, method=method, calibration=text, exact_errors=True)
    experts = [layer.sqnr_db for layer in report.layers if "switch_mlp" in layer.path]
    assert len(experts) == 3 and min(experts) > 16
    assert all(mx.isfinite(array).all() for array in tensors_of(out).values())


def test_gptq_does_not_bend_weights_for_tokens_that_met_another_expert(tmp_path, out):
    settings = {"num_experts_per_tok": 1, "norm_topk_prob": True, "num_hidden_layers": 3}
    source = write_model(tmp_path / "moe", "qwen3_moe", **settings)
    report = mlxq.convert_model(
        source, out, 8, method="gptq", calibration_tokens=1024, exact_errors=True, check=False
    )
    assert min(layer.sqnr_db for layer in report.layers if layer.sqnr_db) > 30


def test_gptq_on_latent_attention_whose_keys_and_values_have_other_shapes(tmp_path, out):
    """Two stacks are given the latent, and one of them multiplies it from the other side."""
    source = write_model(tmp_path / "mla", "deepseek_v3", kv_lora_rank=128, num_hidden_layers=1)
    mlxq.convert_model(source, out, method="gptq", calibration_tokens=1024, check=False)
    mlxq.convert_model(source, tmp_path / "rtn", method="rtn")
    assert steady_kl(source, out) < steady_kl(source, tmp_path / "rtn")


def test_a_model_with_thousands_of_tensors(tmp_path, out):
    settings = {"num_experts": 400, "num_hidden_layers": 1, "hidden_size": 64}
    source = write_model(tmp_path / "moe", "qwen3_moe", **settings)
    mlxq.convert_model(source, out, method="rtn")
    mlx_lm.convert(str(source), str(tmp_path / "stock"), quantize=True)
    assert_same_tensors(out, tmp_path / "stock")
