"""Mistral's own files, and chat templates that lie where mlx-lm does not look."""

import base64
import json
import re

import mlx.core as mx
import mlx_lm
import pytest
from tokenizers import Tokenizer

from mlxq import MlxqError, SourceError, convert_model
from tests.support.models import (
    CHAT_TEMPLATE,
    FAMILIES,
    TOKENS,
    change_config,
    relative_error,
    stock_model,
    store,
    tensors_of,
    write_model,
)

PARAMS = {
    "dim": 128,
    "n_layers": 2,
    "head_dim": 32,
    "hidden_dim": 256,
    "n_heads": 4,
    "n_kv_heads": 2,
    "norm_eps": 1e-5,
    "rope_theta": FAMILIES["mistral"]["rope_theta"],
    "vocab_size": 320,
}
OWN_NAMES = {
    r"^model\.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    r"self_attn\.(.)_proj": r"attention.w\1",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
}


def write_tekken(folder):
    """After 20 control tokens come the bytes, and then "th" and "the"."""
    controls = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"]
    pieces = [*(bytes([number]) for number in range(256)), b"th", b"the"]
    encoded = [base64.b64encode(piece).decode() for piece in pieces]
    settings = {"pattern": r"\w+|\W", "version": "v7", "default_num_special_tokens": 20}
    document = {
        "config": settings | {"num_vocab_tokens": 258, "default_vocab_size": 278},
        "vocab": [{"rank": n, "token_bytes": x, "token_str": None} for n, x in enumerate(encoded)],
        "special_tokens": [
            {"rank": n, "token_str": x, "is_control": True} for n, x in enumerate(controls)
        ],
    }
    (folder / "tekken.json").write_text(json.dumps(document))


@pytest.fixture
def release(tmp_path):
    """The release, and the same tensors for mlx-lm to run with Mistral's own rotary embedding."""
    reference = write_model(tmp_path / "reference", "mistral")
    change_config(reference, rope_traditional=True)
    tensors = tensors_of(reference)
    for pattern, replacement in OWN_NAMES.items():
        tensors = {re.sub(pattern, replacement, name): x for name, x in tensors.items()}
    folder = tmp_path / "release"
    folder.mkdir()
    store(folder, tensors, "consolidated.safetensors")
    (folder / "params.json").write_text(json.dumps(PARAMS))
    write_tekken(folder)
    return folder, reference


def test_it_gives_the_same_model_with_a_tokenizer_that_apps_read(release, out):
    source, reference = release
    convert_model(source, out, 16)
    assert relative_error(stock_model(reference)(TOKENS), stock_model(out)(TOKENS)) < 1e-4
    expected = [1, 3, 277, 20 + ord("!")]
    assert Tokenizer.from_file(str(out / "tokenizer.json")).encode("[INST]the!").ids == expected
    assert (out / "tekken.json").read_bytes() == (source / "tekken.json").read_bytes()
    assert mlx_lm.load(str(out))[1].eos_token_ids == {2}


def test_a_setting_that_is_not_applied_is_refused_by_name(release, out):
    source, _ = release
    (source / "params.json").write_text(json.dumps(PARAMS | {"kv_lora_rank": 64}))
    with pytest.raises(SourceError, match="kv_lora_rank"):
        convert_model(source, out)


def test_a_tower_is_refused_unless_it_is_left_out_on_purpose(release, out):
    source, _ = release
    tower = {"vision_encoder.ln_pre.weight": mx.random.normal((64,))}
    store(source, tensors_of(source) | tower, "consolidated.safetensors")
    (source / "params.json").write_text(json.dumps(PARAMS | {"vision_encoder": {"dim": 64}}))
    with pytest.raises(SourceError, match="--text-only"):
        convert_model(source, out, method="rtn")
    assert convert_model(source, out, method="rtn", text_only=True).dropped == list(tower)


@pytest.mark.parametrize(
    "name",
    ["chat_template.json", "processor_config.json", "additional_chat_templates/default.jinja"],
)
def test_a_template_is_put_where_every_loader_finds_it(llama, out, name):
    (llama / "chat_template.jinja").unlink()
    (llama / name).parent.mkdir(exist_ok=True)
    is_json = name.endswith(".json")
    text = json.dumps({"chat_template": CHAT_TEMPLATE}) if is_json else CHAT_TEMPLATE
    (llama / name).write_text(text)
    convert_model(llama, out, method="rtn")
    chat = [{"role": "user", "content": "Hello"}]
    rendered = mlx_lm.load(str(out))[1].apply_chat_template(chat, tokenize=False)
    assert rendered == "<|im_start|>user\nHello<|im_end|>\n"


def test_a_tokenizer_that_needs_its_own_code_names_the_flag(llama, out):
    (llama / "tokenizer.json").rename(llama / "tiktoken.model")
    (llama / "own.py").write_text("raise SystemExit('it ran')")
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (llama / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(MlxqError, match="--trust-remote-code"):
        convert_model(llama, out)
