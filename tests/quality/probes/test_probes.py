"""The probes, judged by stock mlx-lm's own greedy generation."""

import json
import math
import re

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlx.utils import tree_flatten
from mlx_lm.generate import generate_step

import mlxq
from mlxq.calibration import windows
from mlxq.quality.probes import comparing
from mlxq.quality.probes.comparing import paired_result
from mlxq.quality.probes.conversations import PROBES, Conversation
from mlxq.quality.probes.greedy import right_items
from mlxq.texts import built_in
from tests.support.models import CHAT_TEMPLATE, stock_model, write_model
from tests.support.opening import bound

TURNS = """
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>
{{ m.reasoning_content }}
</think>

{% endif %}{{ m.content }}
{%- for c in m.tool_calls or [] -%}
<call>{{ c.function.name }}({{ c.function.arguments | tojson }}) {{ c.id }}</call>
{%- endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
ABLE = "{% if tools %}{{ tools | tojson }}{% endif %}" + TURNS


def greedy(model, prompt, count):
    return [token for token, _ in generate_step(mx.array(prompt), model, max_tokens=count)]


def tokenizer_with(folder, template, thinks=False):
    source = write_model(folder, max_position_embeddings=4096)
    (source / "chat_template.jinja").write_text(template)
    if thinks:
        settings = json.loads((file := source / "tokenizer_config.json").read_text())
        file.write_text(json.dumps(settings | {"extra_special_tokens": ["<think>", "</think>"]}))
    return bound(source, mlxq.Progress()).task.tokenizer


def scored_texts(tokenizer, conversations):
    return [
        "|".join(tokenizer.stock.decode(x.tokens[span.start : span.stop]) for span in spans)
        for x in conversations
        for spans in x.spans
    ]


@pytest.mark.parametrize("family", ["gemma2", "qwen3_moe", "jamba"])
def test_an_item_is_right_exactly_where_greedy_generation_gives_its_tokens(tiny, family):
    model, conversations = stock_model(tiny(family)), []
    expected = [[True, False, True], [False, True]]
    for number, verdicts in enumerate(expected):
        tokens, spans = [], []
        for is_right in verdicts:
            tokens += [(37 * (len(tokens) + i) + number) % 256 for i in range(9)]
            reply = greedy(model, tokens, 3)
            reply[2 * number] += not is_right
            spans.append([range(len(tokens), len(tokens) + 3)])
            tokens += reply
        conversations.append(Conversation(tokens, spans, frozenset()))
    lazy = bound(tiny(family), mlxq.Progress()).model
    assert right_items(lazy, conversations, mlxq.Progress()) == expected


def test_each_probe_scores_what_decides_it_in_the_templates_own_form(tmp_path):
    tokenizer = tokenizer_with(tmp_path / "able", ABLE, thinks=True)
    forms = {
        "stop": r"<\|im_end\|>",
        "tool_call": r'<call>\w+\(\{"\w+": .*\w',
        "reasoning": r"\n</think>\| \d+",
        "copy": r" (\w+_[A-Z\d]{6}|\d{9}|\w+ = .*\))",
        "retrieval": r" \d{4}",
    }
    for name, form in forms.items():
        conversations = PROBES[name](tokenizer, 1500)
        texts = scored_texts(tokenizer, conversations)
        assert len(texts) == 20 and all(re.fullmatch(form, text) for text in texts), texts
        assert conversations == PROBES[name](tokenizer, 1500), "the items come from a seed"


def test_each_first_call_opens_its_own_conversation(tmp_path):
    tokenizer = tokenizer_with(tmp_path / "able", ABLE)
    first, later = (PROBES[name](tokenizer, None) for name in ("first_call", "tool_call"))
    assert scored_texts(tokenizer, first) == scored_texts(tokenizer, later)[:10]
    assert all(tokenizer.stock.decode(x.tokens).count("<call>") == 1 for x in first)


@pytest.mark.parametrize("length", [1600, 9000])
def test_retrieval_fills_its_length_and_hides_facts_at_all_depths(tmp_path, length):
    tokenizer = tokenizer_with(tmp_path / "able", ABLE)
    conversations = PROBES["retrieval"](tokenizer, length)
    limit = min(length, 4096)  # The model's context.
    assert all(limit - 70 < len(x.tokens) <= limit for x in conversations)
    logbook = tokenizer.stock.decode(conversations[0].tokens).partition("What is")[0]
    depths = [logbook.index(x) / len(logbook) for x in scored_texts(tokenizer, conversations[:1])]
    assert min(depths) < 0.35 and max(depths) > 0.65 and depths != sorted(depths)


def test_the_items_share_no_phrase_with_the_calibration_text(tmp_path):
    def phrases(text):
        words = text.lower().split()
        return {tuple(words[i : i + 5]) for i in range(len(words) - 4)}

    tokenizer = tokenizer_with(tmp_path / "able", ABLE, thinks=True)
    texts = [
        tokenizer.stock.decode(x.tokens)
        for probe in PROBES.values()
        for x in probe(tokenizer, None)
    ]
    openings = json.loads(built_in("openings.json"))
    calibration = [*windows.built_in_texts(), *json.loads(built_in("head.json"))]
    calibration += (text for _, text in tree_flatten(openings))
    calibration += (str(x) for _, x in tree_flatten(json.loads(built_in("conversations.json"))))
    assert not phrases(" ".join(texts)) & phrases(" ".join(calibration))


@pytest.mark.parametrize(
    ("template", "reasons"),
    [
        (
            CHAT_TEMPLATE,
            {"tool_call": "takes no tools", "reasoning": "thinking", "stop": "only 0 of 20"},
        ),
        (CHAT_TEMPLATE.replace("<|im_end|>", "."), {"stop": "none of its stop tokens"}),
        (None, dict.fromkeys(PROBES, "no chat template")),
    ],
    ids=["plain", "endless", "none"],
)
def test_what_does_not_apply_is_said_and_is_no_pass(llama, converted, run, template, reasons):
    (llama / "chat_template.jinja").unlink()
    if template:
        (llama / "chat_template.jinja").write_text(template)
    flags = ["--probes", "--windows", 1, "--length", 48]
    probes = json.loads(run("evaluate", llama, converted, *flags, "--json"))["probes"]
    assert list(probes) == ["stop", "tool_call", "first_call", "reasoning", "copy", "retrieval"]
    assert all(list(result) == ["not_applicable"] for result in probes.values())
    assert all(reason in probes[name]["not_applicable"] for name, reason in reasons.items())


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=20, max_size=60))
def test_a_loss_is_called_only_where_the_paired_items_show_one(pairs):
    result = paired_result(*zip(*pairs, strict=True))
    low, high = result["interval"]
    assert -1 <= low <= result["checkpoint"] - result["source"] <= high <= 1
    lost, gained = pairs.count((True, False)), pairs.count((False, True))
    by_chance = sum(math.comb(lost + gained, k) for k in range(gained + 1)) / 2 ** (lost + gained)
    assert by_chance < 0.06 if result["loss"] else by_chance > 0.01


def test_the_interval_covers_the_truth_as_often_as_it_says():
    outcomes = [(True, True), (True, False), (False, True), (False, False)]
    drawn = np.random.default_rng(0).choice(4, (1000, 20), p=[0.6, 0.25, 0.05, 0.1])
    results = (paired_result(*zip(*(outcomes[x] for x in row), strict=True)) for row in drawn)
    assert 930 < sum(x["interval"][0] <= -0.2 <= x["interval"][1] for x in results) < 985


@pytest.mark.real
def test_a_damaged_stop_token_fails_stop_though_the_kl_is_small(monkeypatch, tmp_path):
    monkeypatch.setattr(comparing, "PROBES", {"stop": PROBES["stop"]})
    repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
    source, tokenizer = mlx_lm.load(repo)
    damaged, _ = mlx_lm.load(repo)
    damaged.model.embed_tokens.weight[tokenizer.eos_token_id] *= 0.3
    [result] = mlxq.evaluate_models((source, tokenizer), damaged, windows=1, length=64, probes=True)
    stop = result.probes["stop"]
    assert result.kl < 0.01 and stop["loss"] and stop["source"] > 0.8 > 0.2 > stop["checkpoint"]

    conversation = PROBES["stop"](bound(repo, mlxq.Progress()).task.tokenizer, None)[0]
    [[span], *_] = conversation.spans
    question = "Which planet do we live on? Answer in one short sentence."
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True
    )
    assert conversation.tokens[: span.start] == prompt + tokenizer.encode("We live on Earth.")
    damaged.set_dtype(mx.float32)
    assert greedy(damaged, conversation.tokens[: span.start], 1) != [tokenizer.eos_token_id]


def test_a_call_may_be_shown_in_the_instructions_alone(tmp_path):
    example = 'Write <use></use> so:\n<use>\n{"name": <name>, "arguments": <object>}\n</use>\n'
    template = "{% if tools %}{{ tools | tojson }}" + example + "{% endif %}" + CHAT_TEMPLATE
    tokenizer = tokenizer_with(tmp_path / "shown", template)
    texts = scored_texts(tokenizer, PROBES["tool_call"](tokenizer, None))
    assert all(re.fullmatch(r'<use>\n\{"name": "\w+", "arguments": \{.*\w', x) for x in texts)
