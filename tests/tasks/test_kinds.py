"""A model is converted as the kind that it is, and its config describes what the result holds."""

import json

import mlx.core as mx
import mlx_lm
import pytest
from mlx.utils import tree_flatten
from mlx_vlm import utils

from mlxq import MlxqWarning, SourceError, convert_model, evaluate_models
from mlxq.model.arch.multimodal import MultimodalArchitecture
from scripts.sweep.configs import tiny_configs
from tests.support.commands import python
from tests.support.models import (
    assert_same_tensors,
    change_config,
    change_tensors,
    config_of,
    other_warnings,
    store,
    tensors_of,
    write_model,
    write_tokenizer,
)
from tests.support.vision_models import write_vlm

UP = "model.layers.0.mlp.up_proj"


def write_any(folder, kind, **settings):
    package = utils.get_model_and_args({"model_type": kind})[0]
    config = next(tiny_configs(kind, package)) | settings
    weights = tree_flatten(MultimodalArchitecture(config, package).build().parameters())
    folder.mkdir()
    store(folder, {name: array.astype(mx.bfloat16) for name, array in weights})
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder


def test_a_generator_that_only_mlx_vlm_has(tmp_path, out):
    report = convert_model(write_any(tmp_path / "source", "cohere2_moe"), out, 8)
    assert (report.task, report.library) == ("text-generation", "mlx-vlm") and "kl" in report.check
    snippet = (out / "README.md").read_text().split("```python")[1].split("```")[0]
    python("-c", snippet.replace("max_tokens=32", "max_tokens=1"), cwd=tmp_path)


def test_an_image_encoder_is_rounded_and_not_called_a_text_model(tmp_path, out):
    source = write_any(tmp_path / "source", "dinov2")
    with pytest.raises(SourceError, match=r"neither writes nor embeds text.*--method rtn"):
        convert_model(source, out)
    convert_model(source, out, method="rtn")
    card = (out / "README.md").read_text()
    assert "okenizer" not in card and "pipeline_tag" not in card
    with pytest.raises(SourceError, match="cannot score"):
        evaluate_models(source, out)


def test_a_routers_bias_stays_float32_under_a_wrapper(tmp_path, out):
    source = write_any(tmp_path / "source", "kimi_k25")
    name = next(name for name in tensors_of(source) if name.endswith("correction_bias"))
    change_tensors(source, {name: (bias := 5 + mx.arange(4) / 1000)})
    convert_model(source, out, method="rtn")
    assert tensors_of(out)[name].tolist() == bias.tolist()


def test_a_quantized_tower_is_said_to_be_unmeasured(tmp_path, out):
    source = write_vlm(tmp_path / "vlm", "llava")
    with pytest.warns(MlxqWarning, match="text alone.*vision_tower"):
        convert_model(source, out, layers=["vision_tower=2"])
    assert (
        "not measured, since text alone does not reach it: `vision_tower`"
        in (out / "README.md").read_text()
    )
    with pytest.warns(MlxqWarning, match="text alone.*vision_tower"):
        evaluate_models(source, out, windows=1, length=8)


def test_swift_finds_the_entries_of_a_mixed_gemma(tmp_path, out):
    convert_model(write_vlm(tmp_path / "vlm", "gemma3"), out, method="rtn", layers=["up_proj=8"])
    entries = config_of(out)["quantization"]
    assert entries[UP] == entries[f"language_model.{UP}"] and entries[UP]["bits"] == 8


def test_stop_tokens_of_the_text_config_reach_mlx_lm(tmp_path, out):
    source = write_vlm(tmp_path / "vlm", "gemma3")
    change_config(source, text_config=config_of(source)["text_config"] | {"eos_token_id": [5, 6]})
    convert_model(source, out, method="rtn")
    assert mlx_lm.utils.load_config(out)["eos_token_id"] == [5, 6]


def test_dropped_draft_layers_leave_the_config(tmp_path, out):
    source = write_model(tmp_path / "moe", "deepseek_v3", num_nextn_predict_layers=1)
    change_tensors(source, {"model.layers.2.eh_proj.weight": mx.ones((128, 256))})
    report = convert_model(source, out, method="rtn")
    assert (
        report.dropped and not report.warnings and config_of(out)["num_nextn_predict_layers"] == 0
    )


@pytest.mark.parametrize(
    ("name", "classes"),
    [
        ("projector.0.weight", ["JinaForRanking"]),
        ("my_own_top.weight", ["LlamaForRewardModeling"]),
        ("score.weight", None),
        (f"{UP}.bias", ["LlamaForCausalLM"]),
        ("model.layers.1.self_attn.q_norm.weight", ["LlamaForCausalLM"]),
        (f"{UP}.pre_quant_scale", None),
    ],
)
def test_a_tensor_that_the_output_depends_on_is_not_dropped(llama, out, name, classes):
    change_tensors(llama, {name: mx.ones(256)})
    change_config(llama, architectures=classes)
    with pytest.raises(SourceError, match=name):
        convert_model(llama, out)


def test_a_head_with_values_of_its_own_counts_over_the_tie_flag(tiny, tmp_path, out):
    source = write_model(tmp_path / "source", "qwen2")
    change_config(source, tie_word_embeddings=True)
    convert_model(source, out, 8, method="rtn")
    assert_same_tensors(out, convert_model(tiny("qwen2"), tmp_path / "q", 8, method="rtn").output)
    assert config_of(out)["tie_word_embeddings"] is False


@pytest.mark.parametrize("key", ["num_hidden_layers", "n_routed_experts"])
def test_a_count_past_the_limit_is_refused_before_anything_is_built(llama, out, key):
    change_config(llama, text_config={key: 10**7})
    with pytest.raises(SourceError, match=f"{key} 10000000, over the limit"):
        convert_model(llama, out)


def test_a_shard_is_said_to_be_missing_only_where_one_may_be(llama, out):
    change_config(llama, num_hidden_layers=3)
    with pytest.raises(SourceError, match=r"lack model\.layers\.2") as failure:
        convert_model(llama, out)
    assert "shard" not in str(failure.value)
    (llama / "model.safetensors").rename(llama / "weights.00.safetensors")
    with pytest.raises(SourceError, match="is a shard missing"):
        convert_model(llama, out)


@pytest.mark.parametrize(("method", "divisor"), [("rtn", 64), ("imatrix", 256)])
def test_a_layer_that_its_scheme_wipes_out_is_named(llama, out, method, divisor):
    change_tensors(llama, {f"{UP}.weight": tensors_of(llama)[f"{UP}.weight"] / divisor})
    with pytest.warns(MlxqWarning, match=rf"should: {UP} \(nvfp4, off by \d+%\)\."):
        convert_model(llama, out, mode="nvfp4", method=method)


@pytest.mark.parametrize(
    "options", [{"bits": 2}, {"bits": 8}, {"mode": "mxfp4"}, {"mode": "mxfp8"}]
)
def test_ordinary_layers_draw_no_such_warning(llama, out, options):
    assert other_warnings(convert_model(llama, out, method="rtn", **options)) == []


def test_an_embedder_does_not_become_a_generator_for_want_of_the_extra(llama, out, without_mlx_vlm):
    (llama / "1_Pooling").mkdir()
    (llama / "1_Pooling/config.json").write_text('{"pooling_mode_lasttoken": true}')
    with pytest.raises(SourceError, match=r"embedding model.*mlxq\[vlm\]"):
        convert_model(llama, out)
