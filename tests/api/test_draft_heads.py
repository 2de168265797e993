"""Multi-token-prediction heads, judged by mlx-vlm's drafter and by both libraries' loaders."""

import mlx.core as mx
import mlx_vlm.utils
import pytest
from mlx.utils import tree_flatten
from mlx_vlm.models import deepseek_v4, glm_moe_dsa
from mlx_vlm.speculative.drafters import (
    deepseek_v4_mtp,
    glm_moe_dsa_mtp,
    load_drafter,
    qwen3_5_mtp,
)

from mlxq import MlxqWarning, OptionError, OutputError, convert_model, evaluate_models
from tests.support.models import (
    TOKENS,
    assert_same_tensors,
    change_tensors,
    config_of,
    other_warnings,
    relative_error,
    stock_model,
    tensors_of,
)
from tests.support.published import (
    DEEPSEEK_V4,
    GLM,
    QWEN3_5,
    QWEN3_5_MOE,
    apart,
    as_qwen3_5_saves,
    fused,
    own_weights,
    varied,
    whole_config,
    write,
)


def head_weights(package, text):
    return varied(package.Model(package.ModelConfig.from_dict({"text_config": dict(text)})), seed=2)


def write_qwen(folder, text=QWEN3_5):
    text = text | {"mtp_num_hidden_layers": 1}
    head = {f"mtp.{name}": array for name, array in head_weights(qwen3_5_mtp, text).items()}
    return write(folder, text, fused(as_qwen3_5_saves(own_weights(whole_config(text)) | head)))


def write_glm(folder):
    config = GLM | {"num_nextn_predict_layers": 1}
    model = glm_moe_dsa.Model(glm_moe_dsa.ModelConfig.from_dict(config)).language_model
    head = {
        name.replace("mtp.", "model.layers.2.").replace("head_norm", "head.norm"): array
        for name, array in head_weights(glm_moe_dsa_mtp, config).items()
    }
    return write(folder, config, apart(varied(model) | head))


def write_deepseek(folder):
    config = DEEPSEEK_V4 | {"num_nextn_predict_layers": 1, "compress_ratios": [0, 0, 0]}
    model = deepseek_v4.Model(deepseek_v4.ModelConfig.from_dict(config)).language_model
    head = {f"mtp.0.{name}": x for name, x in head_weights(deepseek_v4_mtp, config).items()}
    return write(folder, config, varied(model) | head)


def worst_error(source, result):
    """Between the drafters that mlx-vlm makes of the two."""
    drafters = [load_drafter(str(folder))[0] for folder in (source, result)]
    weights = [stock_weights(drafter) for drafter in drafters]
    assert weights[0].keys() == weights[1].keys()
    return max(relative_error(array, weights[1][name]) for name, array in weights[0].items())


def stock_weights(module):
    arrays = dict(tree_flatten(module.parameters()))
    for path, layer in module.named_modules():
        if "scales" in layer:
            parts = [
                arrays.pop(f"{path}.{k}") for k in ("weight", "scales", "biases") if k in layer
            ]
            arrays[f"{path}.weight"] = mx.dequantize(
                *parts, group_size=layer.group_size, bits=layer.bits
            )
    return {name: array.astype(mx.float32) for name, array in arrays.items()}


@pytest.fixture
def qwen(tmp_path):
    return write_qwen(tmp_path / "qwen")


@pytest.mark.parametrize("text", [QWEN3_5, QWEN3_5_MOE], ids=["dense", "moe"])
def test_the_head_stays_in_the_checkpoint_and_changes_nothing_else(tmp_path, out, text):
    source = write_qwen(tmp_path / "source", text)
    report = convert_model(source, out, 8)
    assert (report.settings["draft"], report.dropped, other_warnings(report)) == ("inside", [], [])
    assert 0 < worst_error(source, out) < 0.012
    assert load_drafter(str(out))[0].layers[0].self_attn.q_proj.bits == 8
    assert config_of(out)["text_config"]["mtp_num_hidden_layers"] == 1
    assert report.output_bytes == (out / "model.safetensors").stat().st_size
    assert "--draft-model" in (out / "README.md").read_text()

    bare = convert_model(source, tmp_path / "bare", 8, draft=False)
    assert bare.dropped and config_of(bare.output)["text_config"]["mtp_num_hidden_layers"] == 0
    assert_same_tensors({k: x for k, x in tensors_of(out).items() if "mtp" not in k}, bare.output)
    expected = stock_model(bare.output)(TOKENS)
    assert mx.array_equal(stock_model(out)(TOKENS), expected)
    (target := mlx_vlm.utils.load_model(out)).set_dtype(mx.float32)
    assert relative_error(expected, target.language_model(TOKENS).logits) < 0.01
    assert evaluate_models(source, out, windows=1, length=16)[0].kl < 0.01


def test_speculative_decoding_runs_and_gives_the_models_own_tokens(qwen, out):
    from mlx_vlm.generate import generate_step

    convert_model(qwen, out, 8, dtype="float32")
    model, (drafter, kind) = mlx_vlm.utils.load_model(out), load_drafter(str(out))

    def tokens(**draft):
        steps = generate_step(
            TOKENS[:, :8], model, None, None, max_tokens=6, temperature=0, **draft
        )
        return [int(token) for token, _ in steps]

    assert tokens(draft_model=drafter, draft_kind=kind) == tokens()


def test_rules_budgets_and_recipes_cover_the_head(qwen, tmp_path, out):
    report = convert_model(qwen, out, layers=["mtp=6:32", "mtp.fc=none"], target_bpw=6)
    drafter = load_drafter(str(out))[0]
    assert drafter.layers[0].mlp.up_proj.bits == 6 and "scales" not in drafter.fc
    assert 5.8 < report.bits_per_weight <= 6
    replayed = convert_model(qwen, tmp_path / "again", recipe=out / "mlxq_recipe.toml")
    assert_same_tensors(out, replayed.output)


def test_a_second_conversion_does_not_shift_the_heads_norms_again(qwen, tmp_path, out):
    convert_model(qwen, first := tmp_path / "first", 8, method="rtn")
    convert_model(first, floats := tmp_path / "floats", dequantize=True)
    convert_model(floats, out, 8, method="rtn")
    assert worst_error(qwen, out) < 0.02


@pytest.mark.parametrize("write_source", [write_glm, write_deepseek])
def test_a_head_that_cannot_load_from_the_checkpoint_goes_beside_it(tmp_path, out, write_source):
    source, beside = write_source(tmp_path / "source"), tmp_path / "out-mtp"
    report = convert_model(source, out, 8, method="rtn")
    assert (report.settings["draft"], report.dropped) == ("beside", [])
    assert 0 < worst_error(source, beside) < 0.012
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "out-mtp", "source"]
    assert config_of(out)["num_nextn_predict_layers"] == 0 and mlx_vlm.utils.load_model(out)
    out.rename(tmp_path / "moved")
    with pytest.raises(OutputError, match="out-mtp already exists"):
        convert_model(source, out, method="rtn")
    convert_model(source, out, 4, method="rtn", overwrite=True)
    assert config_of(beside)["quantization"]["bits"] == 4


def test_a_head_that_is_incomplete_is_left_out_with_a_warning_or_refused(qwen, out):
    change_tensors(qwen, {"mtp.fc.weight": None})
    with pytest.raises(OptionError, match=r"no draft head to keep.*fc\.weight"):
        convert_model(qwen, out, draft=True)
    with pytest.warns(MlxqWarning, match=r"draft head is left out.*fc\.weight"):
        assert "draft" not in convert_model(qwen, out, method="rtn").settings


@pytest.mark.parametrize("options", [{"draft": True}, {"layers": ["mtp=8"]}], ids=str)
def test_asking_for_a_head_that_is_not_there(llama, out, options):
    with pytest.raises(OptionError, match="no draft head"):
        convert_model(llama, out, **options)
