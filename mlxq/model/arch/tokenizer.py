"""A model's tokenizer, with the helpers that calibration and evaluation need."""

import tempfile
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from itertools import takewhile
from pathlib import Path
from typing import Any

from mlxq.model.arch import config as configs
from mlxq.model.arch.architecture import Architecture
from mlxq.model.arch.library import PLAIN_TOKENIZER, auto_tokenizer, mlx_lm
from mlxq.model.arch.origin import Origin
from mlxq.runtime import SourceError, blaming, is_machine_failure
from mlxq.storage.formats.calibration import Chat
from mlxq.storage.formats.source import CONFIG
from mlxq.storage.formats.text import json_bytes
from mlxq.storage.output.files import write_files

_DATE = datetime(2025, 6, 16, 12)
_DIRECTIVES = [f"%{code}" for code in (*"aAbBcdDeFHIjmMpSTuwxXyYzZ", "-d", "-m", "-H", "-I")]
_REPLACEMENTS = "".join(f" | replace('{x}', '{_DATE.strftime(x)}')" for x in _DIRECTIVES)
# transformers passes only data to a template, so a macro shadows its function. Jinja drops the
# newline that follows a block.
_MACRO = "{% macro strftime_now(format) %}{{ format" + _REPLACEMENTS + " }}{% endmacro %}\n"


def _dated(template: Any) -> Any:
    if isinstance(template, dict):
        return {name: _dated(text) for name, text in template.items()}
    return _MACRO + template if "strftime_now" in template else template


def with_fixed_date(holder: Any) -> Any:
    """Give the templates of a tokenizer or a processor a fixed date, in place, and return it."""
    if template := getattr(holder, "chat_template", None):
        holder.chat_template = _dated(template)
    return holder


@contextmanager
def small_files(origin: Origin, architecture: Architecture, what: str) -> Iterator[Path]:
    """Write a temporary folder with the config and the companions that the output will have."""
    files = origin.companions()
    where = str(origin.source.folder)
    # Some mlx-vlm processors run the repo's code even if they are told not to.
    if not origin.trusted:
        files = {name: content for name, content in files.items() if not name.endswith(".py")}
    with tempfile.TemporaryDirectory() as name:
        write_files(Path(name), files | {CONFIG: json_bytes(architecture.config)})
        try:
            yield Path(name)
        except Exception as error:  # transformers raises many kinds of error.
            if is_machine_failure(error):
                raise
            cause = str(error).strip().split("\n")[0].replace(name, where)
            if not origin.trusted and "trust_remote_code" in str(error):
                cause = "it needs the source's own code; read that, and pass --trust-remote-code"
            raise SourceError(f"the {what} of {where} does not load: {cause}") from error


def load_stock_tokenizer(
    origin: Origin, architecture: Architecture, settings: Mapping[str, Any] | None = None
) -> Any:
    """Return mlx-lm's tokenizer object. `settings` are those of its `tokenizer_config`."""
    if not origin.has_tokenizer:
        raise SourceError(f"{origin.source.folder} has no tokenizer")
    settings = {"trust_remote_code": origin.trusted, **PLAIN_TOKENIZER, **(settings or {})}
    origin = replace(origin, trusted=True) if settings["trust_remote_code"] else origin
    with small_files(origin, architecture, "tokenizer") as folder:
        stops = mlx_lm().utils.load_config(folder).get("eos_token_id")
        if stops is None:
            stops = configs.setting(architecture.config, "eos_token_id")
        return mlx_lm().utils.load_tokenizer(str(folder), settings, eos_token_ids=stops)


def load_pair_tokenizer(origin: Origin, architecture: Architecture) -> Any:
    """Return transformers' own tokenizer, which can also encode a pair of texts."""
    with small_files(origin, architecture, "tokenizer") as folder:
        return auto_tokenizer(folder, origin.trusted)


def render_chat(stock: Any, chat: Chat, prompt: bool, **settings: Any) -> str:
    """Render each message's content as text or, if the template needs that, as typed parts.

    Args:
        settings: Extra variables for the template, such as `tools`.
    """

    def rendered(messages: Chat) -> str:
        with blaming(SourceError, "the model's chat template rejects a chat"):
            return stock.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=prompt, **settings
            )

    def shows_text(text: str) -> bool:
        contents = (str(message.get("content") or "").strip() for message in chat)
        return any(content and content[-20:] in text for content in contents)

    typed = [dict(message) for message in chat]
    for message in typed:
        if isinstance(message.get("content"), str):
            message["content"] = [{"type": "text", "text": message["content"]}]
    try:
        text = rendered(chat)
    except SourceError as error:
        with suppress(SourceError):
            text = rendered(typed)
            if shows_text(text):
                return text
        raise error from None
    if not shows_text(text):  # The templates of some vision models drop plain text.
        with suppress(SourceError):
            return rendered(typed)
    return text


def common_prefix_length(sequences: Sequence[Sequence[Hashable]]) -> int:
    """Count the characters or tokens with which all the sequences begin."""
    columns = zip(*sequences, strict=False)
    return len(list(takewhile(lambda column: len(set(column)) == 1, columns)))


class Tokenizer:
    def __init__(self, stock: Any, config: configs.Config, context_length: int) -> None:
        self.stock = with_fixed_date(stock)
        self._config = config
        self.context_length = context_length

    def encode(self, text: str, special: bool = True) -> list[int]:
        """Encode text. Drop tokens with no embedding, because MLX does not check indices."""
        tokens = self.stock.encode(text, add_special_tokens=special, verbose=False)
        vocabulary = configs.setting(self._config, "vocab_size") or 1 << 31
        return [token for token in tokens if token < vocabulary]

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
    def stops(self) -> frozenset[int]:
        """The tokens at which stock generation stops."""
        return frozenset(self.stock.eos_token_ids)

    @property
    def has_chat_template(self) -> bool:
        return bool(self.stock.has_chat_template)

    def render(self, chat: Chat, prompt: bool = False) -> str:
        if not self.has_chat_template:
            return "\n".join(f"{message['role']}: {message.get('content', '')}" for message in chat)
        return render_chat(self.stock, chat, prompt)
