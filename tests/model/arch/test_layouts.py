"""A model gives the same result however transformers saved it."""

import mlx.core as mx
import pytest
from mlx_vlm.models import glm_moe_dsa

from mlxq import SourceError, convert_model
from mlxq.model.arch.renamings import as_released
from mlxq.runtime import Silence
from mlxq.storage.formats import tensor_files
from mlxq.tensor.lazy import LazyTensor
from tests.support.models import (
    FAMILIES,
    GRANITE,
    assert_same_tensors,
    change_tensors,
    config_of,
    stock_model,
    tensors_of,
)
from tests.support.opening import bound
from tests.support.published import (
    GEMMA4,
    GLM,
    GPT_OSS,
    QWEN3_5,
    QWEN3_5_MOE,
    apart,
    as_qwen3_5_saves,
    fused,
    output_error,
    own_weights,
    varied,
    whole_config,
    write,
    write_gemma4,
)


def family(name):
    return {"model_type": name, **FAMILIES[name]}


def renamed(weights, *pairs):
    for old, new in pairs:
        weights = {name.replace(old, new): array for name, array in weights.items()}
    return weights


def assert_same_result(tmp_path, config, weights, other_config, other_weights):
    first = write(tmp_path / "own", config, weights)
    second = write(tmp_path / "other", other_config, other_weights)
    reports = [convert_model(x, f"{x}-4bit", method="rtn") for x in (first, second)]
    assert_same_tensors(*(report.output for report in reports))
    assert not reports[1].dropped and stock_model(reports[1].output)
    return reports[1]


@pytest.mark.parametrize("inputs_first", [False, True])
@pytest.mark.parametrize(
    ("config", "names"),
    [
        (family("qwen3_moe"), ()),
        (family("qwen3_moe") | {"moe_intermediate_size": 128}, ()),
        (family("deepseek_v3"), [("shared_experts", "shared_expert")]),
        (family("jamba"), ()),
        (family("mixtral"), [("block_sparse_moe", "mlp")]),
        (GRANITE, [("router.layer", "router")]),
    ],
    ids=["qwen3_moe", "square", "deepseek_v3", "jamba", "mixtral", "granite"],
)
def test_fused_experts(tmp_path, config, names, inputs_first):
    weights = own_weights(config)
    saved = renamed(fused(weights, inputs_first), *names)
    assert_same_result(tmp_path, config, weights, config, saved)


@pytest.mark.parametrize("inputs_first", [False, True])
def test_a_loader_that_shifts_norms_only_on_seeing_experts_apart(tmp_path, inputs_first):
    config = QWEN3_5_MOE | {"model_type": "qwen3_next", "decoder_sparse_step": 1}
    config |= {"mlp_only_layers": [], "rope_theta": 1e6, "partial_rotary_factor": 0.25}
    saved = as_qwen3_5_saves(own_weights(config))
    assert_same_result(tmp_path, config, apart(saved), config, fused(saved, inputs_first))


def test_gpt_oss_in_bfloat16_has_gate_and_up_in_turn(tmp_path):
    weights = own_weights(GPT_OSS)
    saved = {name: array for name, array in weights.items() if ".experts." not in name}
    for layer in (f"model.layers.{i}.mlp.experts" for i in range(2)):
        for part, ending in (("weight", ""), ("bias", "_bias")):
            gate, up, down = (weights[f"{layer}.{x}_proj.{part}"] for x in ("gate", "up", "down"))
            both = mx.stack([gate, up], 2).flatten(1, 2)
            saved[f"{layer}.gate_up_proj{ending}"] = both.swapaxes(1, -1)
            saved[f"{layer}.down_proj{ending}"] = down.swapaxes(1, -1)
    assert_same_result(tmp_path, GPT_OSS, weights, GPT_OSS, saved)


@pytest.mark.parametrize("config", [family("qwen3_moe"), QWEN3_5_MOE], ids=["by_mlxq", "by_stock"])
def test_a_row_of_fused_experts_is_read_without_the_other_experts(tmp_path, config, monkeypatch):
    config = config | {"num_experts": 64}
    weights = own_weights(whole_config(config) if config["model_type"].endswith("text") else config)
    model = bound(write(tmp_path / "source", config, fused(weights)), Silence()).model
    [name] = [name for name in weights if name.endswith("layers.1.mlp.switch_mlp.up_proj.weight")]
    counts, read_into = [], tensor_files._read_into
    monkeypatch.setattr(
        tensor_files, "_read_into", lambda *a: counts.append(len(a[0])) or read_into(*a)
    )
    assert mx.array_equal(model.tensors[name].open()(130, 131)[0], weights[name][2, 2])
    assert counts == [128 * 2]


def test_the_count_of_experts_under_another_name(tmp_path):
    weights = as_qwen3_5_saves(own_weights(whole_config(QWEN3_5_MOE)))
    config = dict(QWEN3_5_MOE)
    config["num_local_experts"] = config.pop("num_experts")
    assert_same_result(tmp_path, QWEN3_5_MOE, fused(weights), config, apart(weights))


def test_transformers_own_table_is_read_backwards():
    """It fails if a release of transformers changes how that table is written."""
    stack = mx.random.normal((2, 6, 4))
    held = {"model.layers.0.mlp.experts.gate_up_proj": (LazyTensor.of(stack), {"stack"})}
    released = as_released(["mixtral"], held)
    tensor, origins = released["model.layers.0.block_sparse_moe.experts.1.w3.weight"]
    assert len(released) == 4 and origins == {"stack"}
    assert mx.array_equal(tensor.read(), stack[1, 3:])


def test_an_embedding_in_the_singular(tmp_path):
    config = {"model_type": "mamba", "vocab_size": 320, "hidden_size": 64, "state_size": 8}
    config |= {"intermediate_size": 128, "num_hidden_layers": 1, "conv_kernel": 4}
    config |= {"use_bias": False, "use_conv_bias": True, "time_step_rank": 32}
    weights = own_weights(config)
    saved = renamed(weights, ("embeddings", "embedding"))
    assert_same_result(tmp_path, config, weights, config, saved)


def test_a_tower_inside_the_language_model(tmp_path):
    usual, inside = (write_gemma4(tmp_path / name) for name in ("usual", "inside"))
    tensors = tensors_of(usual)
    moved = renamed(tensors, ("vision_tower.", "language_model.vision_tower."))
    change_tensors(inside, dict.fromkeys(tensors) | moved)
    reports = [convert_model(x, f"{x}-4bit", method="rtn", check=False) for x in (usual, inside)]
    assert_same_tensors(*(report.output for report in reports))


def test_heads_that_only_per_layer_config_gives(tmp_path, out):
    weights = own_weights(GEMMA4)
    config = {key: value for key, value in GEMMA4.items() if key != "global_head_dim"}
    saved = config | {"per_layer_config": {"1": {"head_dim": 64}}}
    assert_same_result(tmp_path, GEMMA4, weights, saved, weights)
    irregular = config | {"per_layer_config": {"0": {"intermediate_size": 64}}}
    with pytest.raises(SourceError, match="per_layer_config"):
        convert_model(write(tmp_path / "irregular", irregular, weights), out)


def test_experts_with_one_missing_are_refused(tmp_path, out):
    weights = apart(as_qwen3_5_saves(own_weights(whole_config(QWEN3_5_MOE))))
    del weights["model.layers.1.mlp.experts.2.up_proj.weight"]
    with pytest.raises(SourceError, match="lack"):
        convert_model(write(tmp_path / "source", QWEN3_5_MOE, weights), out)


@pytest.mark.parametrize("root", ["model.", "model.language_model.", "language_model.model."])
@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3_5"])
def test_a_language_model_saved_alone(tmp_path, kind, root):
    weights = as_qwen3_5_saves(own_weights(whole := whole_config(QWEN3_5)))
    saved = renamed(weights, ("model.", root))
    report = assert_same_result(tmp_path, whole, weights, QWEN3_5 | {"model_type": kind}, saved)
    assert report.library == "mlx-lm" and config_of(report.output)["eos_token_id"] == 261


@pytest.mark.parametrize(
    ("kind", "inner"),
    [("qwen2_vl", "qwen2"), ("qwen2_5_vl_text", "qwen2"), ("qwen3_vl_text", "qwen3")],
)
def test_the_language_model_of_other_families(tiny, tmp_path, out, kind, inner):
    source = write(tmp_path / "flat", family(inner) | {"model_type": kind}, tensors_of(tiny(inner)))
    convert_model(source, out, 8, method="rtn")
    plain = convert_model(tiny(inner), tmp_path / "plain", 8, method="rtn")
    assert output_error(plain.output, out) == 0


@pytest.mark.parametrize(
    "sharing", [{}, {"indexer_types": None, "index_topk_pattern": "FS"}], ids=["types", "pattern"]
)
def test_layers_that_share_an_indexer_go_to_mlx_vlm(tmp_path, out, sharing):
    model = glm_moe_dsa.Model(glm_moe_dsa.ModelConfig.from_dict(GLM)).language_model
    report = convert_model(write(tmp_path / "glm", GLM | sharing, fused(varied(model))), out, 8)
    assert report.library == "mlx-vlm" and report.check["kl"] < 0.02
