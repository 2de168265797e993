"""The forms of leading families' chat templates, as the probes and calibration read them."""

import json

import pytest

import mlxq
from mlxq.model.arch.chat_form import NoSuchForm
from mlxq.quality.probes.conversations import PROBES
from tests.support.models import CHAT_TEMPLATE, write_model
from tests.support.opening import bound

NAME, ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
THINK = ["<think>", "</think>"]


def template(call="", prompt="", end="<|im_end|>"):
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}:"
        f"{{% for c in m.tool_calls or [] %}}{call}{{% endfor %}}{{{{ m.content }}}}{end}"
        f"{{% endfor %}}{{% if add_generation_prompt %}}<|im_start|>assistant:{prompt}{{% endif %}}"
    )


@pytest.fixture
def tokenizer_with(tmp_path):
    def tokenizer(text, special=()):
        source = write_model(tmp_path / "source", max_position_embeddings=4096)
        (source / "chat_template.jinja").write_text(text)
        settings = json.loads((file := source / "tokenizer_config.json").read_text())
        file.write_text(json.dumps(settings | {"extra_special_tokens": list(special)}))
        return bound(source, mlxq.Progress()).task.tokenizer

    return tokenizer


def first_item(tokenizer, probe):
    """Return the text before the first item's reply, and the parts of it that are scored."""
    conversation = PROBES[probe](tokenizer, None)[0]
    spans = [range(conversation.spans[0][0].start), *conversation.spans[0]]
    return [tokenizer.stock.decode(conversation.tokens[x.start : x.stop]) for x in spans]


def test_the_prompt_and_a_call_may_part_inside_a_special_token(tokenizer_with):
    """As in Gemma 4, where only the generation prompt has an empty thought."""
    text = template(f"<|call>{NAME}{ARGUMENTS}", "<|channel>thought<channel|>")
    before, call = first_item(
        tokenizer_with(text, ["<|channel>", "<channel|>", "<|call>"]), "tool_call"
    )
    assert before.endswith("<channel|>") and call.startswith("<|call>")


@pytest.mark.parametrize("special", [THINK, []], ids=["tokens", "plain text"])
def test_a_model_that_always_thinks_closes_its_thought_once(tokenizer_with, special):
    text = template(f"<think></think>\n<call>{NAME}{ARGUMENTS}", "<think>")
    before, call = first_item(tokenizer_with(text, special), "tool_call")
    assert before.count("</think>") == 1 and call.startswith("<call>")


def test_the_id_of_a_call_is_given_and_not_scored(tokenizer_with):
    text = template(f"[CALL]{NAME}[ID]{{{{ c.id }}}}[ARGS]{ARGUMENTS}")
    _, name, arguments = first_item(tokenizer_with(text, ["[CALL]", "[ID]", "[ARGS]"]), "tool_call")
    assert name.endswith("[ID]") and arguments.startswith("[ARGS]{")


def test_each_reply_is_a_last_one_where_only_that_ends_in_a_stop_token(tokenizer_with):
    """As in gpt-oss."""
    end = "{{ '<|im_end|>' if loop.last and m.role == 'assistant' else '<|end|>' }}"
    tokenizer = tokenizer_with(template(end=end), ["<|end|>"])
    assert first_item(tokenizer, "stop")[1] == "<|im_end|>"
    assert [len(x.spans) for x in PROBES["stop"](tokenizer, None)] == [1] * 20


def test_tokens_for_thinking_do_not_make_a_thinking_model(tokenizer_with):
    with pytest.raises(NoSuchForm, match="no thinking"):
        PROBES["reasoning"](tokenizer_with(CHAT_TEMPLATE, THINK), None)


def test_a_template_sees_a_fixed_date_and_is_copied_unchanged(tokenizer_with, tmp_path, out):
    text = "\n{% if strftime_now is defined %}{{ strftime_now('%d %b %Y, %A') }}{% endif %}"
    rendered = tokenizer_with(text + CHAT_TEMPLATE).render([{"role": "user", "content": "Hi"}])
    assert rendered.startswith("\n16 Jun 2025, Monday<|im_start|>")
    mlxq.convert_model(tmp_path / "source", out, check=False)
    assert mlxq.load(out)[1].chat_template == text + CHAT_TEMPLATE
