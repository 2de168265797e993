"""A model's tokenizer, as calibration and evaluation need it."""

import tempfile
from pathlib import Path
from typing import Any

from mlxq.arch import config as configs
from mlxq.arch.architecture import Architecture
from mlxq.arch.library import mlx_lm
from mlxq.formats.calibration import Chat
from mlxq.formats.source import CONFIG, Source
from mlxq.formats.text import json_bytes
from mlxq.formats.writer import write_files
from mlxq.runtime.errors import SourceError


def load_stock_tokenizer(
    source: Source, architecture: Architecture, trust_remote_code: bool
) -> Any:
    """mlx-lm's tokenizer object, from just the files that the output will have."""
    if not source.has_tokenizer:
        raise SourceError(f"{source.folder} has no tokenizer")
    with tempfile.TemporaryDirectory() as name:
        write_files(Path(name), source.companions() | {CONFIG: json_bytes(architecture.config)})
        try:
            stops = mlx_lm().utils.load_config(Path(name)).get("eos_token_id")
            settings = {"trust_remote_code": trust_remote_code}
            return mlx_lm().utils.load_tokenizer(name, settings, eos_token_ids=stops)
        except Exception as error:  # transformers raises many kinds.
            cause = str(error).strip().split("\n")[0].replace(name, str(source.folder))
            raise SourceError(f"the tokenizer of {source.folder} does not load: {cause}") from error


def render_chat(stock: Any, chat: Chat, prompt: bool) -> str:
    def rendered(messages: Chat) -> str:
        return stock.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)

    try:
        text, content = rendered(chat), chat[-1].get("content")
        if isinstance(content, str) and content.strip()[-20:] not in text:
            # The templates of vision models may take only typed parts, and drop plain text.
            text = rendered(
                [m | {"content": [{"type": "text", "text": m["content"]}]} for m in chat]
            )
    except Exception as error:  # A template can raise anything.
        raise SourceError(f"the model's chat template rejects a chat: {error}") from error
    return text


class Tokenizer:
    def __init__(self, source: Source, architecture: Architecture, trust_remote_code: bool) -> None:
        self._stock = load_stock_tokenizer(source, architecture, trust_remote_code)
        self._vocabulary = configs.setting(architecture.config, "vocab_size") or 1 << 31
        self.context_length = architecture.context_length

    def encode(self, text: str, special: bool = True) -> list[int]:
        """Leaves out tokens that the model has no embedding for: MLX checks no index."""
        tokens = self._stock.encode(text, add_special_tokens=special, verbose=False)
        return [token for token in tokens if token < self._vocabulary]

    @property
    def opening(self) -> list[int]:
        """The token that the model expects at the start of a sequence, if any."""
        first = self.encode("a")[:1]
        return [] if first == self.encode("a", special=False)[:1] else first

    @property
    def closing(self) -> list[int]:
        last = self.encode("a")[-1:]
        return [] if last == self.encode("a", special=False)[-1:] else last

    @property
    def has_chat_template(self) -> bool:
        return bool(self._stock.has_chat_template)

    def render(self, chat: Chat, prompt: bool = False) -> str:
        if not self.has_chat_template:
            return "\n".join(f"{message['role']}: {message.get('content', '')}" for message in chat)
        return render_chat(self._stock, chat, prompt)
