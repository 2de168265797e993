"""The scripts from which a model writes its own calibration text."""

import json
from collections import Counter

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlx_lm.utils import load_tokenizer

import mlxq
from mlxq.calibration import sampler
from mlxq.calibration.conversations import built_in_conversations
from mlxq.calibration.sampler import Sampler, Script
from mlxq.calibration.scripts import LONG_WINDOW, Scripts, window_counts
from mlxq.calibration.windows import WINDOW
from mlxq.conversion.options import ConvertOptions
from mlxq.conversion.sizes import resolve
from mlxq.model.arch.causal_lm import CausalLM
from mlxq.model.arch.tokenizer import Tokenizer
from mlxq.model.engine.materialize import run_on_streams
from mlxq.source.binding import bind_model
from mlxq.texts import built_in
from tests.support.models import CALLING_TEMPLATE, stock_model, write_model
from tests.support.opening import bound

_TURNS = "{% for message in messages %}<user>{{ message.content }}{% endfor %}<bot>"


def scripts_of(folder, template, length, count):
    write_model(folder)
    (folder / "chat_template.jinja").write_text(template)
    stock = load_tokenizer(folder)
    tokenizer = Tokenizer(stock, {}, context_length=2048)
    writer = Scripts(tokenizer, built_in_conversations(tokenizer), np.random.default_rng(0))
    return stock, writer.by_length({length: count})[length]


def short_chats(folder, system_prompt):
    stock, scripts = scripts_of(folder, f"<system>{system_prompt}{_TURNS}", WINDOW, 40)
    pairs = [(script.opening, stock.decode(script.opening)) for script in scripts]
    return [(opening, text) for opening, text in pairs if "<bot>" in text]


def test_a_long_system_prompt_leaves_room_for_the_questions(tmp_path):
    whole = short_chats(tmp_path / "short", "")
    cut = short_chats(tmp_path / "long", "Think at length. " * 40)

    assert len({tuple(opening[:WINDOW]) for opening, _ in cut}) == len(whole) > 1
    for (_, expected), (_, text) in zip(whole, cut, strict=True):
        assert text.startswith("<sys")
        assert text.endswith(expected.removeprefix("<system>"))


def test_a_short_system_prompt_stays_whole(tmp_path):
    prompt = "You are a helpful assistant, made for tests."
    chats = short_chats(tmp_path / "model", prompt)

    assert chats
    assert all(text.startswith(f"<system>{prompt}<user>") for _, text in chats)


def test_a_script_with_tools_and_its_replies_are_what_the_template_renders(tmp_path):
    stock, scripts = scripts_of(tmp_path / "model", CALLING_TEMPLATE, LONG_WINDOW, 4)
    opening, result, request = map(stock.decode, [scripts[3].opening, *scripts[3].turns[:2]])
    pool = json.loads(built_in("openings.json"))["tools"]
    tools = sorted((x for x in pool if x["name"] in opening), key=lambda x: opening.find(x["name"]))
    uses = [use for tool in tools for use in tool["uses"]]
    [(first, answer)], [(second, _)] = ([x for x in uses if x[0] in t] for t in (opening, request))
    roles = "user", "assistant", "tool", "assistant", "user"
    contents = first, "CALL", answer, "REPLY", second
    chat = [{"role": role, "content": x} for role, x in zip(roles, contents, strict=True)]
    expected = stock.apply_chat_template(
        chat, tools=[{"function": x} for x in tools], add_generation_prompt=True, tokenize=False
    )
    assert f"{opening}CALL{result}REPLY{request}" == expected


@pytest.mark.parametrize("memory", [1, 1 << 40], ids=["one by one", "all at once"])
def test_the_next_turn_replaces_each_stop_token_until_there_is_none(llama, monkeypatch, memory):
    monkeypatch.setattr(sampler, "total_memory", lambda: memory)
    model = CausalLM(bound(llama, mlxq.Progress()).architecture, stock_model(llama))
    turns = [[301, 302, 303], [305]]

    def sampled(turns):
        scripts = [Script([7, number], turns) for number in range(3)]
        writer = Sampler(model, run_on_streams, stops=range(100))
        return writer.sample(scripts, 40, np.random.default_rng(0), mlxq.Progress())

    for plain, window in zip(sampled([]), sampled(turns), strict=True):
        stop = next(place for place in range(2, 40) if plain[place] < 100)
        assert window[: stop + 3] == plain[:stop] + turns[0]
        before_second = window[stop + 3 : window.index(305, stop + 3)]
        assert min(before_second, default=100) >= 100 > min(window[stop:])


@given(st.integers(16, 200_000), st.integers(16, 4096), st.booleans())
def test_the_windows_hold_the_tokens_and_fit_the_context(tokens, context, has_conversations):
    counts = window_counts(tokens, context, has_conversations)
    assert abs(sum(n * count for n, count in counts.items()) - tokens) <= WINDOW / 2
    assert max(counts) <= (min(context, LONG_WINDOW) if has_conversations else WINDOW)


@pytest.mark.parametrize("has_template", [True, False])
def test_half_of_a_chat_models_set_is_long_conversations(llama, has_template):
    if not has_template:
        (llama / "chat_template.jinja").unlink()
    opened, progress = bound(llama, mlxq.Progress()), mlxq.Progress()
    size = resolve(ConvertOptions(method="gptq", calibration_tokens=4096))
    request = size.calibration_request(lambda: bind_model(opened, progress).model, progress)
    calibration = opened.task.calibration_set(request)
    batches = calibration.full()

    tokens = Counter()
    for batch in batches:
        tokens[batch.shape[1]] += batch.size
    assert tokens == ({128: 2048, 512: 2048} if has_template else {128: 4096})
    assert [x.shape for x in batches] == [x.shape for x in calibration.shaped_like_full()]
    start = load_tokenizer(llama).convert_tokens_to_ids("<|im_start|>")
    assert all(mx.all(batch[:, 0] == start) for batch in batches if batch.shape[1] == 512)
    assert any(x[0, 0] == start for x in calibration.for_sensitivity()) == has_template
