"""Multi-token-prediction heads, judged by mlx-vlm's drafter and by both libraries' loaders."""

import json
import shutil

import mlx.core as mx
import mlx_lm
import mlx_vlm.utils
import pytest
from mlx.utils import tree_flatten
from mlx_vlm.models import deepseek_v4, glm_moe_dsa
from mlx_vlm.speculative.drafters import (
    deepseek_v4_mtp,
    glm_moe_dsa_mtp,
    load_drafter,
)

import mlxq
from mlxq import MlxqWarning, OptionError, OutputError, SourceError, convert_model, evaluate_models
from tests.support.draft_heads import head_weights, write_qwen
from tests.support.models import (
    TOKENS,
    assert_same_tensors,
    change_config,
    change_tensors,
    config_of,
    other_warnings,
    relative_error,
    stock_model,
    store,
    tensors_of,
)
from tests.support.published import (
    DEEPSEEK_V4,
    GLM,
    QWEN3_5,
    QWEN3_5_MOE,
    apart,
    varied,
    write,
)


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
def test_the_head_gets_its_own_folder_and_changes_nothing_else(tmp_path, out, text):
    source, beside = write_qwen(tmp_path / "source", text), tmp_path / "out-mtp"
    (source / "LICENSE").write_text("Be kind.")
    (source / "README.md").write_text("---\nlicense: mit\n---\n")
    report = convert_model(source, out, 8)
    assert (report.settings["draft"], report.dropped, other_warnings(report)) == ("beside", [], [])
    assert 0 < worst_error(source, beside) < 0.012
    assert load_drafter(str(beside))[0].layers[0].self_attn.q_proj.bits == 8
    assert report.output_bytes == (out / "model.safetensors").stat().st_size
    assert "--draft-model" in (out / "README.md").read_text()
    assert "license: mit" in (beside / "README.md").read_text() and (beside / "LICENSE").exists()

    bare = convert_model(source, tmp_path / "bare", 8, draft=False)
    assert bare.dropped and config_of(bare.output)["text_config"]["mtp_num_hidden_layers"] == 0
    assert_same_tensors(out, bare.output)
    assert config_of(out) == config_of(bare.output)
    (target := mlx_vlm.utils.load_model(out)).set_dtype(mx.float32)
    assert relative_error(stock_model(out)(TOKENS), target.language_model(TOKENS).logits) < 0.01
    assert evaluate_models(source, out, windows=1, length=16)[0].kl < 0.01


def test_speculative_decoding_runs_and_gives_the_models_own_tokens(qwen, out):
    from mlx_vlm.generate import generate_step

    convert_model(qwen, out, 8, dtype="float32")
    model, (drafter, kind) = mlx_vlm.utils.load_model(out), load_drafter(f"{out}-mtp")

    def tokens(**draft):
        steps = generate_step(
            TOKENS[:, :8], model, None, None, max_tokens=6, temperature=0, **draft
        )
        return [int(token) for token, _ in steps]

    assert tokens(draft_model=drafter, draft_kind=kind) == tokens()


def test_rules_budgets_and_recipes_cover_the_head(qwen, tmp_path, out):
    report = convert_model(qwen, out, layers=["mtp=6:32", "mtp.fc=none"], target_bpw=6)
    drafter = load_drafter(f"{out}-mtp")[0]
    assert drafter.layers[0].mlp.up_proj.bits == 6 and "scales" not in drafter.fc
    assert 5.8 < report.bits_per_weight <= 6
    replayed = convert_model(qwen, tmp_path / "again", recipe=out / "mlxq_recipe.toml")
    assert_same_tensors(out, replayed.output)
    assert_same_tensors(tmp_path / "out-mtp", tmp_path / "again-mtp")


def test_fit_leaves_room_for_the_head(qwen, tmp_path, out):
    options = {"context": 64, "method": "rtn", "check": False}
    alone = convert_model(qwen, out, fit="16GB", draft=False, dry_run=True, **options).fit
    both = convert_model(qwen, out, fit="16GB", dry_run=True, **options).fit
    # The GPU gets 0.7 of a small Mac, and 5% of that stays free.
    memory = int((both.peak_bytes - 20_000) / 0.7 / 0.95)
    fit = convert_model(qwen, out, fit=memory, **options).fit
    sizes = [
        (folder / "model.safetensors").stat().st_size for folder in (out, tmp_path / "out-mtp")
    ]
    assert (fit.weights_bytes, fit.draft_bytes) == (sum(sizes), sizes[1])
    assert fit.peak_bytes <= fit.limit_bytes and fit.cache_bytes > alone.cache_bytes
    assert sizes[0] < alone.weights_bytes


def test_a_checkpoint_that_holds_its_head_gives_it_up_unshifted(qwen, tmp_path, out):
    """As mlxq 0.1.0 wrote them."""
    convert_model(qwen, held := tmp_path / "held", 8, method="rtn")
    head = {f"mtp.{name}": x for name, x in tensors_of(tmp_path / "held-mtp").items()}
    mx.save_safetensors(str(held / "model.safetensors"), tensors_of(held) | head, {"format": "mlx"})
    (held / "model.safetensors.index.json").unlink()
    change_config(held, text_config=config_of(held)["text_config"] | {"mtp_num_hidden_layers": 1})
    assert mx.array_equal(mlxq.load(held)[0](TOKENS), mlx_lm.load(str(held))[0](TOKENS))
    convert_model(held, out, 8, method="rtn", requantize=True)
    assert worst_error(qwen, tmp_path / "out-mtp") < 0.02
    assert not [name for name in tensors_of(out) if "mtp" in name]


@pytest.mark.parametrize("write_source", [write_glm, write_deepseek])
def test_so_does_a_head_that_is_stored_as_further_blocks(tmp_path, out, write_source):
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


def test_a_head_that_is_incomplete_is_left_out_only_when_asked(qwen, out):
    change_tensors(qwen, {"mtp.fc.weight": None})
    with pytest.raises(OptionError, match=r"no draft head to keep.*fc\.weight"):
        convert_model(qwen, out, draft=True)
    with pytest.raises(SourceError, match=r"draft head.*fc\.weight.*--no-draft"):
        convert_model(qwen, out, method="rtn")
    assert "draft" not in convert_model(qwen, out, method="rtn", draft=False).settings


@pytest.mark.parametrize("has_index", [True, False])
def test_a_head_in_a_file_that_the_index_does_not_name(qwen, tmp_path, out, has_index):
    convert_model(qwen, tmp_path / "whole", method="rtn")
    head = {name: x for name, x in tensors_of(qwen).items() if name.startswith("mtp.")}
    change_tensors(qwen, dict.fromkeys(head))
    if has_index:
        index = {"weight_map": dict.fromkeys(tensors_of(qwen), "model.safetensors")}
        (qwen / "model.safetensors.index.json").write_text(json.dumps(index))
    store(qwen, head, "mtp.safetensors")
    convert_model(qwen, out, method="rtn")
    assert_same_tensors(out, tmp_path / "whole")
    assert_same_tensors(tmp_path / "out-mtp", tmp_path / "whole-mtp")


def test_an_uploaded_card_names_no_head_that_was_not_sent(qwen, out, hub):
    convert_model(qwen, out, method="rtn")
    mlxq.upload_model(out, "me/with")
    shutil.rmtree(f"{out}-mtp")
    with pytest.warns(MlxqWarning, match="not uploaded"):
        mlxq.upload_model(out, "me/without")
    assert "-mtp" in hub.card("me/with") and "-mtp" not in hub.card("me/without")


@pytest.mark.parametrize("options", [{"draft": True}, {"layers": ["mtp=8"]}], ids=str)
def test_asking_for_a_head_that_is_not_there(llama, out, options):
    with pytest.raises(OptionError, match="no draft head"):
        convert_model(llama, out, **options)


@pytest.mark.parametrize("options", [{"draft": False}, {"drop": "mtp"}], ids=str)
def test_a_head_is_not_lost_for_want_of_the_extra(qwen, tmp_path, out, without_mlx_vlm, options):
    with pytest.raises(SourceError, match=r"draft head.*mlxq\[vlm\].*--no-draft"):
        convert_model(qwen, out, method="rtn")
    assert convert_model(qwen, out, method="rtn", **options).dropped
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "qwen"]
