"""The KL on replies, and the smoke check's tool call, judged by stock mlx-lm."""

import json
import re
import shutil
from dataclasses import replace
from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.utils import load_tokenizer

import mlxq
from mlxq.quality import divergence
from mlxq.quality.probes import comparing
from mlxq.texts import built_in
from tests.support.models import (
    CHAT_TEMPLATE,
    change_tensors,
    kl,
    stock_model,
    tensors_of,
    write_model,
)
from tests.support.opening import bound

WITH_TOOLS = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}"
    "{{ c.function.arguments | tojson }}{% endfor %}{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHORT = {"windows": 1, "length": 16}


def model_with(folder, template, **config):
    source = write_model(folder, **{"max_position_embeddings": 2048} | config)
    (source / "chat_template.jinja").unlink()
    if template:
        (source / "chat_template.jinja").write_text(template)
    return source


def stock_reply_kl(source, checkpoint, turns, tools=None):
    """The mean KL over the predictions of each reply's tokens, and of the token that ends it."""
    tokenizer = load_tokenizer(source)
    models = stock_model(source), stock_model(checkpoint)
    means, counts = [], []
    for request, reply in turns:
        chat = [{"role": "user", "content": request}]
        prompt = tokenizer.apply_chat_template(chat, tools=tools, add_generation_prompt=True)
        tokens = mx.array([prompt + tokenizer.encode(reply, add_special_tokens=False)])
        means.append(kl(*(model(tokens)[:, len(prompt) - 1 :] for model in models)))
        counts.append(tokens.size - len(prompt) + 1)
    return np.average(means, weights=counts)


def schema(name, description, parameters):
    properties = {key: {"type": kind} for key, kind in parameters.items()}
    parameters = {"type": "object", "properties": properties, "required": [*properties]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


@pytest.mark.parametrize("logits_at_once", [1 << 27, 1 << 17], ids=["one group", "several"])
def test_the_kl_on_replies_is_what_stock_mlx_lm_gives(tmp_path, out, monkeypatch, logits_at_once):
    monkeypatch.setattr(divergence, "_LOGITS_AT_ONCE", logits_at_once)
    source = model_with(tmp_path / "source", WITH_TOOLS)
    mlxq.convert_model(source, out, bits=3, method="rtn")
    result, itself = mlxq.evaluate_models(source, [out, source], **SHORT)

    texts = json.loads(built_in("replies.json"))
    calls = [(ask, f"<call>{name}{json.dumps(values)}") for ask, name, values in texts["calls"]]
    expected = {
        "chats": stock_reply_kl(source, out, texts["chats"]),
        "tool calls": stock_reply_kl(source, out, calls, [schema(**x) for x in texts["tools"]]),
    }
    assert result.by_reply == pytest.approx(expected, rel=2e-3)
    assert itself.by_reply == {"chats": 0, "tool calls": 0}


def test_damage_to_a_special_token_shows_in_replies_and_not_in_plain_text(tmp_path):
    source = model_with(tmp_path / "source", CHAT_TEMPLATE, tie_word_embeddings=False)
    damaged = shutil.copytree(source, tmp_path / "damaged")
    name = "model.embed_tokens.weight"
    table = tensors_of(source)[name]
    table[load_tokenizer(source).convert_tokens_to_ids("<|im_end|>")] *= -1
    change_tensors(damaged, {name: table})
    [result] = mlxq.evaluate_models(source, damaged, **SHORT)
    assert result.kl == 0 and result.by_reply["chats"] > 0


@pytest.mark.parametrize(
    ("template", "context", "kinds"),
    [(CHAT_TEMPLATE, 2048, ["chats"]), (WITH_TOOLS, 512, ["chats"]), (None, 2048, [])],
    ids=["no tools", "a short context", "no template"],
)
def test_only_the_kinds_that_a_model_supports_are_scored(tmp_path, run, template, context, kinds):
    source = model_with(tmp_path / "source", template, max_position_embeddings=context)
    flags = [source, source, "--windows", 1, "--length", 16]
    assert [*json.loads(run("evaluate", *flags, "--json")).get("by_reply", [])] == kinds
    assert ("KL on replies" in run("evaluate", *flags)) == bool(kinds)


def test_the_card_compares_the_replies_with_stock_rounding(hub, llama, out):
    metrics = mlxq.convert_model(llama, out, upload_repo="me/q").evaluation
    ours, stock = (x["by_reply"]["chats"] for x in (metrics, metrics["stock"]))
    assert ours < stock
    assert f"chats {ours:.3g} (stock rounding: chats {stock:.3g})" in hub.card("me/q")


def always_right(model):
    """A random model calls no tool. This one reads each next token from its input."""
    return replace(model, forward=lambda _, x: mx.roll(x, -1, 1)[..., None] == mx.arange(320))


def test_the_check_runs_the_source_only_if_the_result_fails_and_it_is_local(tmp_path):
    opened = bound(model_with(tmp_path / "source", WITH_TOOLS), mlxq.Progress())
    wrong, right = opened.model, always_right(opened.model)
    never_run = replace(wrong, forward=None)
    check = partial(opened.task.tool_call_metrics, progress=mlxq.Progress())
    assert check(never_run, right) == {"calls_tool": True}
    assert check(right, wrong) == {"calls_tool": False, "source_calls_tool": True}
    assert check(wrong, wrong) == {"calls_tool": False, "source_calls_tool": False}
    assert check(replace(never_run, is_remote=True), wrong) == {"calls_tool": False}


@pytest.mark.parametrize(
    ("verdicts", "shown"),
    [
        ([True], "right"),
        ([False, False], "wrong, like the source's"),
        ([False, True], "wrong, unlike the source's"),
    ],
)
def test_a_conversion_reports_its_tool_call(tmp_path, out, run, monkeypatch, verdicts, shown):
    """A random model predicts no text and calls no tool, so both are given."""
    given = iter(verdicts)
    monkeypatch.setattr(comparing, "right_items", lambda *_: [[next(given)]])
    monkeypatch.setattr("mlxq.tasks.generation._NEAR_CHANCE", 10)
    summary = run("convert", model_with(tmp_path / "source", WITH_TOOLS), "-o", out)
    assert re.search(f"Tool call:? +{shown}", summary)
    assert f"tool call: {shown}" in (out / "README.md").read_text()
    assert ("--probes" in run.printed.err) == (verdicts == [False, True])
