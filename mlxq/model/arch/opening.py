"""Opening a checkpoint as a user would, with the library's public `load`, but reading no weights.

Each function returns what it opened in addition to the model, and lets the library's errors
through.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from mlxq.model.arch.advice import tower_layers
from mlxq.model.arch.library import auto_tokenizer, mlx_audio, mlx_lm, mlx_vlm
from mlxq.model.arch.private import whisper_processor
from mlxq.nn.module_tree import leaves
from mlxq.storage.formats.companions import PROCESSOR_CONFIGS

TOKENIZER = "tokenizer"
PROCESSOR = "processor"
TEMPLATE = "chat template"
DRAFTING = "drafting"
_GREETING = "Good morning"


@dataclass(frozen=True)
class Opened:
    """The `parts` of a checkpoint that opened successfully.

    Attributes:
        objection: Why the chat template is not among them.
        lacks_processor: `load` requires a processor, which the source does not have, so the parts
            were opened one by one.
    """

    parts: list[str]
    objection: str = ""
    lacks_processor: bool = False


def _has_processor(folder: Path) -> bool:
    return any((folder / name).exists() for name in PROCESSOR_CONFIGS)


def _with_template(parts: list[str], render: Callable[[Any], Any]) -> Opened:
    """Render a plain message. A valid template may still accept only its own kind of message."""
    try:
        text = str(render(_GREETING))
    except (TemplateError, TypeError) as error:
        # A plain TemplateError comes from the template's own `raise_exception`.
        if type(error) is not TemplateError:
            render([{"type": "text", "text": _GREETING}])
        return Opened(parts, f"its chat template rejects a plain message ({error})")
    if _GREETING not in text:
        return Opened(parts, "its chat template leaves out the text of a plain message")
    return Opened([*parts, TEMPLATE])


def _without_template(parts: list[str], folder: Path) -> Opened:
    if file := next(folder.glob("chat_template.*"), None):
        return Opened(parts, f"it does not find the chat template in {file.name}")
    return Opened(parts)


def _with_tokenizers_template(tokenizer: Any, folder: Path) -> Opened:
    def render(content: Any) -> str:
        chat = [{"role": "user", "content": content}]
        return tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)

    if getattr(tokenizer, "has_chat_template", None) or tokenizer.chat_template:
        return _with_template([TOKENIZER], render)
    return _without_template([TOKENIZER], folder)


def open_in_mlx_lm(folder: Path, trusted: bool) -> Opened:
    trust = {"trust_remote_code": trusted}
    _, tokenizer = mlx_lm().load(str(folder), tokenizer_config=trust, lazy=True, **trust)
    return _with_tokenizers_template(tokenizer, folder)


def open_in_mlx_vlm(folder: Path, trusted: bool) -> Opened:
    library = mlx_vlm()
    has_processor = _has_processor(folder)
    try:
        model, processor = library.load(str(folder), lazy=True, trust_remote_code=trusted)
    except (OSError, ValueError, TypeError, AttributeError, KeyError, ImportError):
        if has_processor:
            raise
        opened = _with_tokenizers_template(auto_tokenizer(folder, trusted), folder)
        return replace(opened, lacks_processor=True)
    # For an unknown processor class, transformers returns a bare tokenizer instead.
    is_processor = hasattr(processor, "tokenizer") or hasattr(processor, "image_processor")
    if has_processor and not is_processor and tower_layers(model, leaves(model)):
        raise ValueError("its processor's class is unknown, so it would take no image or audio")
    parts = [TOKENIZER, PROCESSOR] if has_processor and is_processor else [TOKENIZER]
    holders = processor, getattr(processor, "tokenizer", None)
    if not any(getattr(holder, "chat_template", None) for holder in holders):
        return _without_template(parts, folder)
    images = int(has_processor and getattr(processor, "image_processor", None) is not None)

    def render(content: Any) -> Any:
        return library.apply_chat_template(processor, model.config, content, num_images=images)

    return _with_template(parts, render)


def open_embedder(folder: Path, trusted: bool) -> Opened:
    """Open a model with `load_embedding_model`, and its tokenizer with transformers."""
    mlx_vlm().embedding_loader.load_embedding_model(folder, lazy=True)
    auto_tokenizer(folder, trusted)
    return Opened([TOKENIZER])


def open_reranker(folder: Path, trusted: bool) -> Opened:
    mlx_vlm().reranker_loader.load_reranker(folder, lazy=True, trust_remote_code=trusted)
    return Opened([TOKENIZER])


def open_whisper(folder: Path, trusted: bool) -> Opened:
    """Open a Whisper model.

    Fail if its processor does not load, which the loader only warns about.
    """
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = mlx_audio().utils.load_model(folder, True, True, model_type="whisper")
    if whisper_processor(model) is not None:
        return Opened([TOKENIZER, PROCESSOR])
    if _has_processor(folder):
        raise ValueError(" ".join(str(warning.message) for warning in caught))
    auto_tokenizer(folder, trusted)
    return Opened([TOKENIZER])
