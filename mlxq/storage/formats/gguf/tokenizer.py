"""Building tokenizer files from GGUF metadata. transformers rebuilds the vocabulary and merges."""

import json
from collections.abc import Callable
from typing import Any

from mlxq.runtime import SourceError, blaming
from mlxq.storage.formats.companions import TOKENIZER
from mlxq.storage.formats.text import json_bytes

_SPECIAL = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_CONTROL = 3
_USER_DEFINED = 4
_SPLIT_DIGITS = ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone")
_WHOLE_WORDS_FIRST = ("llama3", "llama-v3", "llama-bpe", "tekken")
# llama.cpp ends a turn at these tokens, whichever end-of-text token the file declares.
_TURN_ENDS = (
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<end_of_turn>",
    "<turn|>",
)


def _tokenizer_settings(metadata: dict[str, Any]) -> dict[str, Any]:
    stated = {key: value for key, value in metadata.items() if key.startswith("tokenizer.")}
    return {key.removeprefix("tokenizer.ggml."): value for key, value in stated.items()}


def special_ids(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return config.json's `bos_token_id` and `eos_token_id`."""
    stated = _tokenizer_settings(metadata)
    ends = [stated.get(f"{name}_token_id") for name in ("eos", "eot", "eom")]
    ends += [i for i, token in enumerate(stated.get("tokens", ())) if token in _TURN_ENDS]
    ends = [i for i in dict.fromkeys(ends) if i is not None]
    end = ends[0] if len(ends) == 1 else ends
    ids = {"bos_token_id": stated.get("bos_token_id"), "eos_token_id": end}
    return {key: value for key, value in ids.items() if value not in (None, [])}


def _backend(metadata: dict[str, Any]) -> Any:
    from tokenizers import normalizers, pre_tokenizers, processors
    from transformers.integrations.gguf import gguf_tokenizer_mapping as library

    stated = _tokenizer_settings(metadata)
    names = library.GGUF_TOKENIZER_MAPPING["tokenizer"]
    given = {
        new: metadata[f"tokenizer.{k}"] for k, new in names.items() if f"tokenizer.{k}" in metadata
    }
    backend, _ = library.convert_gguf_tokenizer(metadata["general.architecture"], given)
    splitting = stated.get("pre", "default")
    if splitting in _SPLIT_DIGITS:
        digits = pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    if splitting in _WHOLE_WORDS_FIRST:
        backend.model.ignore_merges = True
    if "qwen" in splitting:
        backend.normalizer = normalizers.NFC()
    # Gemma's tokenizer class adds no prefix space.
    is_gemma = metadata["general.architecture"].startswith("gemma")
    if stated["model"] == "llama" and not stated.get("add_space_prefix", True) and not is_gemma:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
    opens = stated.get(
        "add_bos_token", stated["model"] == "llama" or splitting in _WHOLE_WORDS_FIRST
    )
    added = [name for name, on in (("bos", opens), ("eos", stated.get("add_eos_token"))) if on]
    ids = {name: stated[f"{name}_token_id"] for name in added}
    single = [piece for piece in ("bos", "$A", "eos") if piece in (*added, "$A")]
    special = [{"id": k, "ids": [i], "tokens": [stated["tokens"][i]]} for k, i in ids.items()]
    backend.post_processor = processors.TemplateProcessing(single, special_tokens=special)
    return backend


def _with_whole_tokens(backend: Any, stated: dict[str, Any]) -> str:
    """Return tokenizer.json with the original spelling and id of each control and user token.

    transformers would respell tokens outside the byte alphabet, such as DeepSeek's, as ordinary
    pieces.
    """
    saved = json.loads(backend.to_str())
    tokens = stated["tokens"]
    kinds = dict(enumerate(stated.get("token_type") or ()))
    whole = {i: kind == _CONTROL for i, kind in kinds.items() if kind in (_CONTROL, _USER_DEFINED)}
    if stated["model"] == "gpt2":
        vocabulary = {text: i for text, i in saved["model"]["vocab"].items() if i not in whole}
        known = set(vocabulary.values())
        unknown = {token: i for i, token in enumerate(tokens) if i not in known}
        saved["model"]["vocab"] = vocabulary | unknown
        added = {x["id"]: x for x in saved["added_tokens"] if x["id"] < len(tokens)}
        plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        for i, special in whole.items():
            added[i] = {"id": i, "content": tokens[i], "special": special, **plain}
        saved["added_tokens"] = [added[i] for i in sorted(added)]
    return json.dumps(saved, ensure_ascii=False)


def _has_known_splitting(stated: dict[str, Any]) -> bool:
    """Whether the rules that split text into words are known. The file only has their name."""
    from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

    known = ("default", "gpt-2", *_SPLIT_DIGITS, *GGUF_PRE_TOKENIZER_SPLITS)
    return stated.get("model") != "gpt2" or stated.get("pre", "default") in known


def _checked_original(original: dict[str, Any] | None, stated: dict[str, Any]) -> str:
    """Return the model's own tokenizer.json, or refuse if it is missing or is another model's."""
    problem = (
        f"the GGUF file names the pre-tokenizer {stated['pre']!r}, whose rules are unknown, so "
        "text would be split into the wrong tokens"
    )
    if original is None:
        raise SourceError(f"{problem}; put the original model's tokenizer.json beside the file")
    with blaming(SourceError, "the tokenizer.json beside the GGUF file is not valid"):
        numbered = {i: token for token, i in original["model"]["vocab"].items()}
    tokens = stated["tokens"]
    if not numbered or any(i >= len(tokens) or tokens[i] != x for i, x in numbered.items()):
        raise SourceError(f"{problem}, and the tokenizer.json beside it has another vocabulary")
    return json.dumps(original, ensure_ascii=False)


def tokenizer_files(
    metadata: dict[str, Any], original: Callable[[], dict[str, Any] | None]
) -> dict[str, bytes]:
    """Rebuild the files. `original` reads a tokenizer.json, if the metadata is not enough."""
    stated = _tokenizer_settings(metadata)
    if "tokens" not in stated:
        return {}
    text = None if _has_known_splitting(stated) else _checked_original(original(), stated)
    try:
        files = {TOKENIZER: (text or _with_whole_tokens(_backend(metadata), stated)).encode()}
        ids = {name: stated.get(f"{key}_token_id") for name, key in _SPECIAL.items()}
        settings = {
            f"{name}_token": stated["tokens"][i] for name, i in ids.items() if i is not None
        }
    except Exception as error:  # tokenizers raises plain Exceptions.
        raise SourceError(f"cannot rebuild the GGUF file's tokenizer: {error!r}") from error
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    settings["clean_up_tokenization_spaces"] = False
    if template := stated.get("tokenizer.chat_template"):
        files["chat_template.jinja"] = template.encode()
    return files | {"tokenizer_config.json": json_bytes(settings)}
