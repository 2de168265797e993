"""Tiny random models, stored as Hugging Face stores them, and ways to look at checkpoints."""

import json
import re
import textwrap

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import _get_classes, dequantize_model, load_model, load_tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = 320
TOKENS = mx.array([[(37 * i * i + 11) % 256 for i in range(48)]])
# What the check rightly says of every random model.
UNTRAINED = "THE SOURCE, AS READ, DOES NOT WORK"
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
)
CALLING_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}{% endfor %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_DENSE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-5,
    "rope_theta": 50_000.0,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_QWEN_MOE = (
    _DENSE
    | _EXPERTS
    | {"num_experts": 4, "decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}
)
FAMILIES = {
    "llama": _DENSE | {"tie_word_embeddings": True},
    "mistral": _DENSE,
    "qwen2": _DENSE,
    "qwen3": _DENSE,
    "phi3": _DENSE,
    "gemma2": _DENSE | {"tie_word_embeddings": True},
    "gemma3_text": _DENSE | {"sliding_window": 16, "sliding_window_pattern": 2},
    "gpt2": {
        "vocab_size": VOCABULARY,
        "n_ctx": 512,
        "n_positions": 512,
        "n_embd": 128,
        "n_head": 4,
        "n_layer": 2,
        "layer_norm_epsilon": 1e-5,
    },
    "mixtral": _DENSE | _EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": _QWEN_MOE,
    "deepseek_v3": _DENSE
    | _EXPERTS
    | {
        "num_key_value_heads": 4,
        "n_routed_experts": 4,
        "n_shared_experts": 1,
        "first_k_dense_replace": 1,
        "kv_lora_rank": 64,
        "q_lora_rank": 64,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 64,
        "v_head_dim": 32,
    },
    "jamba": _DENSE
    | _EXPERTS
    | {
        "attn_layer_offset": 1,
        "attn_layer_period": 2,
        "expert_layer_offset": 1,
        "expert_layer_period": 2,
        "mamba_d_conv": 4,
        "mamba_d_state": 8,
        "mamba_expand": 2,
        "num_experts": 4,
    },
    "lfm2": _DENSE
    | {
        "norm_eps": 1e-5,
        "conv_bias": False,
        "conv_L_cache": 3,
        "block_dim": 128,
        "block_ff_dim": 256,
        "block_multiple_of": 64,
        "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": False,
        "full_attn_idxs": [1],
    },
}
GRANITE = FAMILIES["mixtral"] | {
    "model_type": "granitemoe",
    **dict.fromkeys(("logits_scaling", "attention_multiplier", "embedding_multiplier"), 1.0),
    "residual_multiplier": 1.0,
    "attention_bias": False,
}


def write_tokenizer(folder):
    """Bytes, and a few merges."""
    merges = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("i", "n")]
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)


def _as_hugging_face(name, array, family):
    if family == "gpt2":
        is_conv1d = array.ndim == 2 and ".h." in name
        return {name.removeprefix("model."): array.T if is_conv1d else array}
    if "switch_mlp" in name and family in ("mixtral", "qwen3_moe", "deepseek_v3"):
        if family == "mixtral":
            name = (
                name.replace("gate_proj", "w1").replace("down_proj", "w2").replace("up_proj", "w3")
            )
        return {name.replace("switch_mlp", f"experts.{i}"): x for i, x in enumerate(array)}
    return {name: array}


def random_like(name, array):
    """Matrices with columns of uneven size, as trained ones have. Norms near their usual value."""
    if array.ndim < 2 or re.search("A_log|conv", name):
        return array * mx.exp(0.4 * mx.random.normal(array.shape)) if "norm" in name else array
    columns = mx.exp(0.4 * mx.random.normal(array.shape[-1:]))
    return mx.random.normal(array.shape) * columns * 0.8 * array.shape[-1] ** -0.5


def write_model(folder, family="llama", dtype=mx.bfloat16, **settings):
    mx.random.seed(1)
    config = {"model_type": family, "eos_token_id": 261, **FAMILIES[family], **settings}
    model_class, arguments = _get_classes(config)
    tensors = {}
    for name, array in tree_flatten(model_class(arguments.from_dict(config)).parameters()):
        tensors |= _as_hugging_face(name, random_like(name, array).astype(dtype), family)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    store(folder, tensors)
    return folder


def store(folder, tensors, name="model.safetensors"):
    mx.eval(tensors)
    mx.save_safetensors(str(folder / name), tensors, {"format": "pt"})


def tensors_of(folder):
    tensors = {
        k: v for file in folder.glob("[!.]*.safetensors") for k, v in mx.load(str(file)).items()
    }
    mx.eval(tensors)
    return tensors


def change_tensors(folder, changes):
    """None removes a tensor."""
    store(folder, {k: v for k, v in (tensors_of(folder) | changes).items() if v is not None})


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def change_config(folder, **changes):
    config = {k: v for k, v in (config_of(folder) | changes).items() if v is not None}
    (folder / "config.json").write_text(json.dumps(config))


def assert_same_tensors(first, second):
    first, second = (x if isinstance(x, dict) else tensors_of(x) for x in (first, second))
    assert first and first.keys() == second.keys()
    for name, array in first.items():
        assert array.dtype == second[name].dtype and mx.array_equal(array, second[name]), name


def stock_model(folder):
    """As stock mlx-lm loads it, in float32."""
    model, _ = load_model(folder, trust_remote_code=True)
    model.set_dtype(mx.float32)
    return dequantize_model(model)


def kl(logits, other):
    p, q = (x - mx.logsumexp(x, -1, keepdims=True) for x in (logits, other))
    return (mx.exp(p) * (p - q)).sum(-1).mean().item()


def stock_kl(source, checkpoint, tokens=TOKENS):
    return kl(stock_model(source)(tokens), stock_model(checkpoint)(tokens))


def steady_kl(source, checkpoint):
    """For comparing checkpoints: on TOKENS alone, equally good ones differ by a third."""
    return stock_kl(source, checkpoint, mx.random.randint(0, 256, (64, 48), key=mx.random.key(1)))


def own_text(source, count=16, length=64):
    """Tokens that stock mlx-lm samples from the model: what it would really meet."""
    model, tokens = stock_model(source), mx.random.randint(0, 256, (count, 1), key=mx.random.key(9))
    cache = make_prompt_cache(model)
    for i in range(length - 1):
        logits = model(tokens[:, -1:], cache=cache)
        tokens = mx.concatenate([tokens, mx.random.categorical(logits, key=mx.random.key(i))], 1)
        mx.eval(tokens)
    return tokens


def relative_error(expected, found):
    return mx.sqrt(mx.square(expected - found).sum() / mx.square(expected).sum()).item()


def with_own_code(folder, body):
    """Make the folder's Llama a subclass with this body, which the stock loader runs too."""
    lines = [
        "import mlx.core as mx",
        "from mlx_lm.models import llama",
        "from mlx_lm.models.llama import ModelArgs",
        "class Model(llama.Model):",
        textwrap.indent(textwrap.dedent(body), "    "),
    ]
    (folder / "own.py").write_text("\n".join(lines))
    change_config(folder, model_file="own.py")
    return folder


def relabel(folder, dtypes):
    """Give tensors of bytes the safetensors types that MLX cannot write."""
    content = (file := folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    text = json.dumps(header | {k: header[k] | {"dtype": v} for k, v in dtypes.items()}).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + content[end:])


def other_warnings(report):
    return [warning for warning in report.warnings if not warning.startswith(UNTRAINED)]


def write_adapter(folder):
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "base_model_name_or_path": "org/tiny"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    layer = "base_model.model.model.layers.0.self_attn.q_proj"
    factors = {"lora_A": mx.random.normal((2, 128)), "lora_B": 0.1 * mx.random.normal((128, 2))}
    tensors = {f"{layer}.{name}.weight": factor for name, factor in factors.items()}
    store(folder, tensors, "adapter_model.safetensors")
    return folder


def with_similar_special_tokens(folder, family="llama", **config):
    """A model whose special tokens' embeddings differ by less than their rounding error."""
    name = "model.embed_tokens.weight"
    source = write_model(folder, family, **config)
    table = tensors_of(source)[name]
    ids = mx.array(list(load_tokenizer(source).get_added_vocab().values()))
    table[ids] = 3 * table[ids[0]] + 0.03 * table[ids]
    change_tensors(source, {name: table})
    return source
