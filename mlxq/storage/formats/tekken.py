"""Generating standard tokenizer files from Mistral's `tekken.json`, which only Python can read."""

from mlxq.runtime import Progress, SourceError, blaming
from mlxq.storage.formats.chat_template import TEMPLATE
from mlxq.storage.formats.folder import Folder
from mlxq.storage.formats.text import json_bytes

TEKKEN = "tekken.json"
_SPECIAL = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}


def tokenizer_files(folder: Folder, progress: Progress) -> dict[str, bytes]:
    """Convert with transformers.

    If mistral-common is installed, this also writes a chat template.
    """
    from tokenizers import processors
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    folder.fetch(name for name in folder.names if name.startswith("chat_template."))
    with blaming(SourceError, f"{TEKKEN} of {folder} is not valid"):
        tokenizer = convert_tekken_tokenizer(str(folder.path(TEKKEN)))
        backend = tokenizer.backend_tokenizer
        # Mistral's own tokenizer starts every text with this token.
        start = _SPECIAL["bos_token"]
        special_tokens = [(start, backend.token_to_id(start))]
        backend.post_processor = processors.TemplateProcessing(
            single=f"{start} $A", pair=f"{start} $A {start} $B", special_tokens=special_tokens
        )
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    files = {
        "tokenizer.json": backend.to_str().encode(),
        "tokenizer_config.json": json_bytes(settings | _SPECIAL),
    }
    if "tokenizer_config.json" in folder.names and "chat_template" in folder.json(
        "tokenizer_config.json"
    ):
        return files
    if tokenizer.chat_template:
        return files | {TEMPLATE: tokenizer.chat_template.encode()}
    progress.note(
        f"{TEKKEN} holds no chat template. For a chat model, run `pip install mistral-common`, "
        "which makes one, and convert again."
    )
    return files
