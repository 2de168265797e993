"""PEFT's adapters, against their definitions in numpy. scripts/check_peft.py asks PEFT itself."""

import json

import mlx.core as mx
import numpy as np
import pytest
from transformers import AutoTokenizer

import mlxq
from mlxq import MlxqWarning, Progress, SourceError, convert_model
from mlxq.storage.formats.adapters.names import Names
from tests.support.models import (
    CHAT_TEMPLATE,
    change_tensors,
    config_of,
    stock_model,
    store,
    tensors_of,
    write_tokenizer,
)
from tests.support.opening import bound
from tests.support.published import write_shared_gemma4

RANK, SCALE = 4, 2.0
TABLE, HEAD, UP = "model.embed_tokens", "lm_head", "model.layers.0.mlp.up_proj"


def noise(*shape, size=0.05):
    return np.array(size * mx.random.normal(shape))


def floats(folder):
    return {k: np.array(x.astype(mx.float32)) for k, x in tensors_of(folder).items()}


@pytest.fixture
def write(tmp_path):
    def write_adapter(tensors, **settings):
        (folder := tmp_path / "adapter").mkdir(exist_ok=True)
        config = {"peft_type": "LORA", "r": RANK, "lora_alpha": SCALE * RANK, **settings}
        (folder / "adapter_config.json").write_text(json.dumps(config))
        arrays = {f"base_model.model.{name}": mx.array(x) for name, x in tensors.items()}
        store(folder, arrays, "adapter_model.safetensors")
        return folder

    return write_adapter


def merged(source, adapter):
    opened = bound(source, Progress(), adapter=adapter)
    return {
        k.removesuffix(".weight"): np.array(t.read().astype(mx.float32))
        for k, t in opened.model.tensors.items()
    }


def factors(path, weight):
    a, b = noise(RANK, weight.shape[1]), noise(len(weight), RANK)
    return {f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b}, SCALE * b @ a


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-4)


@pytest.mark.parametrize("path", [UP, "model.layers.1.mlp.down_proj"])
@pytest.mark.parametrize("start", ["pissa", "olora", "gaussian"])
def test_a_start_taken_from_the_weight_is_taken_out_of_it(llama, write, path, start):
    weight = floats(llama)[f"{path}.weight"]
    saved, update = factors(path, weight)
    (u, s, v), (q, r) = np.linalg.svd(weight), np.linalg.qr(weight)
    taken = {"pissa": u[:, :RANK] * s[:RANK] @ v[:RANK], "olora": SCALE * q[:, :RANK] @ r[:RANK]}
    found = merged(llama, write(saved, init_lora_weights=start))[path]
    close(found, weight - taken.get(start, 0) + update)


@pytest.mark.parametrize(
    "settings",
    [
        {"init_lora_weights": "pissa_niter_4"},
        {"init_lora_weights": "loftq"},
        {"alora_invocation_tokens": [1, 2]},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"not_yet_invented": True},
    ],
    ids=str,
)
def test_other_settings_are_refused_by_name(llama, out, write, settings):
    adapter = write(factors(UP, np.zeros((256, 128)))[0], **settings)
    with pytest.raises(SourceError, match=next(iter(settings))):
        convert_model(llama, out, adapter=adapter)


@pytest.mark.parametrize("trained", [[TABLE], [HEAD], [TABLE, HEAD]], ids=str)
def test_tied_layers_that_were_trained_apart_are_untied(llama, out, write, trained):
    table = floats(llama)[f"{TABLE}.weight"]
    saved = {f"{path}.weight": table + noise(*table.shape) for path in trained}
    convert_model(llama, out, 8, method="rtn", adapter=write(saved, modules_to_save=trained))
    model = stock_model(out)
    for path, layer in ((TABLE, model.model.embed_tokens), (HEAD, model.lm_head)):
        np.testing.assert_allclose(layer.weight, saved.get(f"{path}.weight", table), atol=0.01)


def test_tied_layers_that_were_trained_as_one_stay_tied(llama, write):
    table, rows = floats(llama)[f"{TABLE}.weight"], noise(2, 128)
    saved = {f"{TABLE}.weight": 2 * table}
    found = merged(llama, write(saved, modules_to_save=[TABLE], ensure_weight_tying=True))
    assert HEAD not in found and np.array_equal(found[TABLE], 2 * table)
    saved = {f"{TABLE}.token_adapter.trainable_tokens_delta": rows}
    found, table[[300, 5]] = merged(llama, write(saved, trainable_token_indices=[300, 5])), rows
    assert HEAD not in found and np.array_equal(found[TABLE], table)


def test_a_head_that_the_architecture_cannot_untie_is_refused(tiny, out, write):
    adapter = write({f"{HEAD}.weight": noise(320, 128)}, modules_to_save=[HEAD])
    with pytest.raises(SourceError, match="always uses the embedding as its head"):
        convert_model(tiny("gemma2"), out, adapter=adapter)


def test_added_tokens_bring_their_rows_and_their_tokenizer(llama, tmp_path, out, write):
    adapter = write({f"{TABLE}.weight": noise(323, 128)})
    with pytest.raises(SourceError, match="has no tokenizer"):
        convert_model(llama, tmp_path / "bare", method="rtn", adapter=adapter)
    write_tokenizer(adapter)
    (adapter / "tokenizer.json").write_text((llama / "tokenizer.json").read_text() + "\n")
    (adapter / "chat_template.jinja").unlink()
    convert_model(llama, out, adapter=adapter)
    assert config_of(out)["vocab_size"] == len(stock_model(out).model.embed_tokens.weight) == 323
    assert (out / "tokenizer.json").read_bytes() == (adapter / "tokenizer.json").read_bytes()
    assert (out / "chat_template.jinja").exists()


def test_dora_on_a_transposed_weight_and_a_lora_bias(tiny, write):
    path, stored = "h.0.mlp.c_fc", floats(tiny("gpt2"))
    saved, update = factors(f"transformer.{path}", (weight := stored[f"{path}.weight"].T))
    lengths, bias = 1 + noise(512), noise(512)
    saved |= {
        f"transformer.{path}.lora_magnitude_vector": lengths,
        f"transformer.{path}.lora_B.bias": bias,
    }
    found = merged(tiny("gpt2"), write(saved, use_dora=True, lora_bias=True, fan_in_fan_out=True))
    directions = (weight + update) / np.linalg.norm(weight + update, axis=1, keepdims=True)
    close(found[f"model.{path}"], lengths[:, None] * directions)
    close(found[f"model.{path}.bias"], stored[f"{path}.bias"] + SCALE * bias)


@pytest.mark.parametrize(
    ("asked", "stored"),
    [
        ("model.language_model.layers.0.q.weight", "language_model.model.layers.0.q.weight"),
        ("model.language_model.layers.0.q.weight", "model.layers.0.q.weight"),
        ("lm_head.weight", "language_model.lm_head.weight"),
        ("model.vision_tower.layers.0.q.weight", "vision_tower.vision_model.layers.0.q.weight"),
    ],
)
def test_the_names_of_other_versions_of_transformers(asked, stored):
    assert Names([stored, "visual.layers.0.q.weight"]).find(asked) == stored


def test_a_vocabulary_that_is_cut_to_the_bases_tokenizer_needs_no_other(llama, out, write):
    convert_model(llama, out, method="rtn", adapter=write({f"{TABLE}.weight": noise(262, 128)}))
    assert config_of(out)["vocab_size"] == 262


@pytest.mark.parametrize("is_stored", [True, False])
def test_lora_on_layers_that_share_another_layers_keys(tmp_path, out, write, is_stored):
    """Gemma 4 never calls them, so B stays zero. Some of its releases store them all the same."""
    source = write_shared_gemma4(tmp_path / "source")
    used, idle = "model.layers.0.self_attn.q_proj", "model.layers.3.self_attn.k_proj"
    if is_stored:
        change_tensors(source, {f"{idle}.weight": mx.ones((64, 128), mx.bfloat16)})
    weight = floats(source)[f"{used}.weight"]
    saved, update = factors(used, weight)
    saved |= {
        f"{idle}.lora_A.weight": noise(RANK, 128),
        f"{idle}.lora_B.weight": noise(64, RANK, size=0),
    }
    convert_model(source, out, bits=16, adapter=write(saved))
    [found] = [
        x for name, x in floats(out).items() if name.endswith("layers.0.self_attn.q_proj.weight")
    ]
    np.testing.assert_allclose(found, weight + update, atol=4e-3)


def template_of(folder):
    return AutoTokenizer.from_pretrained(folder).chat_template


def embed_template(folder, template):
    settings = json.loads((file := folder / "tokenizer_config.json").read_text())
    file.write_text(json.dumps(settings | {"chat_template": template}))
    (folder / "chat_template.jinja").unlink()


@pytest.mark.parametrize("of_base", ["file", "embedded"])
@pytest.mark.parametrize("of_adapter", ["file alone", "file", "embedded", "none"])
def test_the_adapters_template_is_kept_and_else_the_bases(llama, out, write, of_base, of_adapter):
    trained = CHAT_TEMPLATE + "{# trained #}"
    adapter = write(factors(UP, np.zeros((256, 128)))[0])
    if of_base == "embedded":
        embed_template(llama, CHAT_TEMPLATE)
    if of_adapter != "file alone":
        write_tokenizer(adapter)
    (adapter / "chat_template.jinja").write_text(trained)
    if of_adapter in ("embedded", "none"):
        embed_template(adapter, trained if of_adapter == "embedded" else None)
    convert_model(llama, out, method="rtn", adapter=adapter)
    expected = CHAT_TEMPLATE if of_adapter == "none" else trained
    embedded = json.loads((out / "tokenizer_config.json").read_text()).get("chat_template")
    assert template_of(out) == expected and embedded in (None, expected)


def test_the_adapters_generation_and_processor_configs_are_kept(llama, tmp_path, out, write):
    adapter = write(factors(UP, np.zeros((256, 128)))[0])
    names = ("generation_config.json", "preprocessor_config.json")
    for name in names:
        (llama / name).write_text('{"top_k": 1}')
        (adapter / name).write_text('{"top_k": 2}')
    convert_model(llama, out, method="rtn", adapter=adapter)
    saved = mlxq.save(mlxq.load(llama, adapter_path=adapter)[0], tmp_path / "saved")
    assert {(x / name).read_text() for name in names for x in (out, saved)} == {'{"top_k": 2}'}


def test_an_update_to_a_part_that_the_model_never_runs_is_dropped_with_that_part(llama, write):
    """As `all-linear` gives SigLIP's pooling head one. An update to any other part is refused."""
    idle, other = "vision_tower.head.mlp.fc1", "model.extra"
    change_tensors(llama, {f"{path}.weight": mx.ones((64, 64)) for path in (idle, other)})
    weights = floats(llama)
    saved, update = factors(UP, weights[f"{UP}.weight"])
    adapter = write(saved | factors(idle, weights[f"{idle}.weight"])[0])
    with pytest.warns(MlxqWarning, match="does not use model.extra"):
        close(merged(llama, adapter)[UP], weights[f"{UP}.weight"] + update)
    with pytest.raises(SourceError, match=r"changes model\.extra\.weight, which .* does not read"):
        merged(llama, write(saved | factors(other, weights[f"{other}.weight"])[0]))
