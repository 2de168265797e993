"""Cancelling the rounding error of special tokens in the first block, judged by stock mlx-lm."""

import json

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlx_lm.utils import load_tokenizer

import mlxq
from mlxq.calibration.conversations import built_in_conversations
from mlxq.methods import special_tokens
from mlxq.methods.gptq import few_samples
from mlxq.tensor.scheme import Scheme
from mlxq.texts import built_in
from tests.support.models import (
    CALLING_TEMPLATE,
    change_tensors,
    stock_model,
    tensors_of,
    with_similar_special_tokens,
    write_model,
)
from tests.support.opening import bound


def first_block_errors(source, checkpoint):
    """The mean error after the first block, at a chat's special tokens and at its other tokens."""
    tokenizer = load_tokenizer(source)
    chat = [
        {"role": "user", "content": "Name a river."},
        {"role": "assistant", "content": "The Loire."},
    ]
    tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True)
    models = (stock_model(folder).model for folder in (source, checkpoint))
    exact, rounded = (x.layers[0](x.embed_tokens(mx.array([tokens])), "causal") for x in models)
    errors = np.linalg.norm(np.array(exact - rounded)[0], axis=1)
    is_special = np.isin(tokens, list(tokenizer.get_added_vocab().values()))
    return errors[is_special].mean(), errors[~is_special].mean()


def without_correction(monkeypatch):
    monkeypatch.setattr(special_tokens, "_are_confusable", lambda *_: False)


def correctable(folder, tied):
    # The layer needs enough inputs to single out the special tokens, as in a real model.
    config = {"tie_word_embeddings": tied, "intermediate_size": 2048, "num_hidden_layers": 1}
    source = with_similar_special_tokens(folder, **config)
    # Random attention would add a large error that depends on the context, and cannot be cancelled.
    name = "model.layers.0.self_attn.o_proj.weight"
    change_tensors(source, {name: 0.05 * tensors_of(source)[name]})
    return source


@pytest.mark.parametrize(("method", "tied"), [("gptq", True), ("learned", False)])
def test_sequential_methods_cancel_all_of_the_error_and_not_half(
    tmp_path, out, monkeypatch, method, tied
):
    source = correctable(tmp_path / "source", tied)
    options = {"bits": 3, "method": method, "calibration_tokens": 2048, "check": False}
    report = mlxq.convert_model(source, out, **options)
    without_correction(monkeypatch)
    mlxq.convert_model(source, plain := tmp_path / "plain", **options)

    special, others = first_block_errors(source, out)
    plain_special, plain_others = first_block_errors(source, plain)
    assert special < 0.5 * plain_special and others < 1.15 * plain_others
    assert any("model.layers.0.mlp.down_proj" in note for note in report.notes)


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
def test_the_first_block_cancels_most_of_the_error(tmp_path, out, monkeypatch, tied):
    source = correctable(tmp_path / "source", tied)
    report = mlxq.convert_model(source, out, bits=3)
    without_correction(monkeypatch)
    mlxq.convert_model(source, plain := tmp_path / "plain", bits=3)

    special, others = first_block_errors(source, out)
    plain_special, plain_others = first_block_errors(source, plain)
    assert special < 0.25 * plain_special and others < 1.15 * plain_others
    ours, theirs = tensors_of(out), tensors_of(plain)
    changed = {k.rpartition(".")[0] for k in ours if not mx.array_equal(ours[k], theirs[k])}
    assert changed == {"model.layers.0.mlp.down_proj"}
    assert any("model.layers.0.mlp.down_proj" in note for note in report.notes)


@pytest.mark.parametrize(
    ("family", "options", "corrected"),
    [
        ("qwen3_moe", {}, ["model.layers.0.self_attn.o_proj"]),
        ("llama", {"layers": ["down_proj=none"]}, ["model.layers.0.self_attn.o_proj"]),
        ("llama", {"mode": "nvfp4"}, ["model.layers.0.mlp.down_proj"]),
        ("llama", {"layers": ["embed_tokens=none"]}, []),
        ("llama", {"method": "rtn"}, []),
        ("gemma2", {}, []),  # A norm follows each projection.
    ],
    ids=str,
)
def test_the_last_quantized_matrix_that_adds_to_the_stream_is_used(
    tmp_path, out, family, options, corrected
):
    source = with_similar_special_tokens(tmp_path / "source", family)
    notes = mlxq.convert_model(source, out, **options).notes
    assert [x.split(", so ")[1].split()[0] for x in notes if "special tokens" in x] == corrected


def test_distinct_special_tokens_need_no_correction(llama, out):
    assert not any("special tokens" in note for note in mlxq.convert_model(llama, out).notes)


def test_every_way_to_convert_gives_the_same_correction(tmp_path, out, monkeypatch):
    source = with_similar_special_tokens(tmp_path / "source")
    name = "model.layers.0.mlp.down_proj.weight"
    three, _ = mlxq.convert_model(source, tmp_path / "sizes", bits=[3, 4])
    expected = tensors_of(three.output)
    loaded, _ = mlxq.load(source, bits=3)
    assert mx.array_equal(loaded.model.layers[0].mlp.down_proj.weight, expected[name])

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(special_tokens, "solve_with_few_samples", interrupt)
        mlxq.convert_model(source, out, bits=3)
    mlxq.convert_model(source, out, bits=3)
    assert all(mx.array_equal(array, expected[key]) for key, array in tensors_of(out).items())


@settings(max_examples=8)
@given(st.integers(0, 1000), st.sampled_from([3, 40, 300]))
def test_blocks_of_columns_reach_the_loss_of_the_whole_hessian(seed, samples):
    """At 8 bits the loss is that of the ridge solution, which numpy computes directly."""
    random = np.random.default_rng(seed)
    x, wanted = random.normal(size=(samples, 224)), random.normal(size=(samples, 8))
    weight, damping = random.normal(size=(8, 224)) / 20, random.uniform(5, 20, 224)

    def loss(change):
        return np.square(x @ change.T - wanted).sum() + (change**2 * damping).sum()

    best = np.linalg.solve(x.T @ x + np.diag(damping), x.T @ wanted).T
    arrays = [mx.array(a, mx.float32) for a in (weight, x, wanted, damping)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(few_samples, "_BLOCK_COLUMNS", 64)
        solved = few_samples.solve_with_few_samples(arrays[0], Scheme("uint8", 32), *arrays[1:])
    assert loss(np.array(solved.dequantize()) - weight) < 1.05 * loss(best)


def test_calls_and_results_are_rendered_as_the_template_renders_them(tmp_path):
    source = write_model(tmp_path / "source", max_position_embeddings=4096)
    (source / "chat_template.jinja").write_text(CALLING_TEMPLATE)
    conversations = built_in_conversations(bound(source, mlxq.Progress()).task.tokenizer)
    texts = json.loads(built_in("conversations.json"))
    chat = []
    for request, name, _, result, answer in texts["calls"]:
        call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": name}}]}
        chat += [{"role": "user", "content": request}, call, {"role": "tool", "content": result}]
        chat.append({"role": "assistant", "content": answer})
    tools = [{"function": tool} for tool in texts["tools"]]
    expected = load_tokenizer(source).apply_chat_template(chat, tools=tools)
    assert [*conversations.by_kind] == ["chats", "calls"]
    assert conversations.by_kind["calls"] == expected
