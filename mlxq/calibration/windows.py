"""The tokens that a model is calibrated and scored on."""

import json
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from mlxq.model.arch.tokenizer import Tokenizer
from mlxq.quality.breakdown import Domains
from mlxq.quality.divergence import spread_windows
from mlxq.runtime import Progress, SourceError
from mlxq.storage.formats.calibration import Document
from mlxq.storage.formats.text import read_text
from mlxq.texts import built_in

Batch = TypeVar("Batch")

WINDOW = 128
_PASSAGE_CHARACTERS = 2000


def _passages() -> list[tuple[str, str]]:
    """Return the built-in text to score on, as (domain, text)."""
    _, *parts = re.split(r"^=== (.*)\n", built_in("evaluation.txt"), flags=re.MULTILINE)
    return list(zip(parts[::2], parts[1::2], strict=True))


def evaluation_text(path: Path | None = None) -> str:
    return "".join(text for _, text in _passages()) if path is None else read_text(path)


def domain_openings() -> list[str]:
    """Return some built-in text for each domain, from the start of its first passage."""
    names, texts = zip(*_passages(), strict=True)
    starts = [names.index(name) for name in dict.fromkeys(names)]
    return ["".join(texts[start:])[:_PASSAGE_CHARACTERS] for start in starts]


def domains_of(windows: np.ndarray, tokenizer: Tokenizer) -> Domains:
    """Label windows that are spread over the built-in text."""
    names, texts = zip(*_passages(), strict=True)
    tokens = tokenizer.encode("".join(texts), special=True)
    ends = [len(tokenizer.encode(text, special=True)) for text in accumulate(texts)]
    passage = np.searchsorted(ends, np.arange(len(tokens)), "right").clip(max=len(names) - 1)
    labels = np.array(names)[passage]
    window_labels = labels[spread_windows(range(len(tokens)), *windows.shape)]
    length = min(WINDOW, windows.shape[1])
    extra = {}
    for name in dict.fromkeys(names):
        positions = np.flatnonzero(labels == name)
        if (window_labels == name).sum() < length // 2 and positions.size:
            extra[name] = np.array(tokens, np.int32)[positions[:length]]
    return Domains(list(dict.fromkeys(names)), window_labels, extra)


def built_in_texts() -> list[str]:
    """Return the built-in texts to calibrate on."""
    return json.loads(built_in("calibration.json"))


def _windows_of_texts(texts: list[str], tokenizer: Tokenizer) -> list[list[int]]:
    tokens = [t for text in texts for t in tokenizer.encode(f"{text}\n", special=False)]
    return _windows(tokens, tokenizer)


def built_in_windows(tokenizer: Tokenizer) -> list[list[int]]:
    return _windows_of_texts(built_in_texts(), tokenizer)


def head_windows(tokenizer: Tokenizer, budget: int) -> list[list[int]]:
    """Return extra built-in windows of varied text, with at most `budget` tokens."""
    windows = _windows_of_texts(json.loads(built_in("head.json")), tokenizer)
    return spread(windows, max(budget, 0) // len(windows[0]))


def trial_windows(tokenizer: Tokenizer) -> list[list[int]]:
    """Return the built-in texts and a chat. Activations often peak on a chat's special tokens."""
    windows = [tokenizer.encode(text) for text in built_in_texts()]
    if tokenizer.has_chat_template:
        with suppress(SourceError):  # Some templates accept only their own kind of message.
            chat = tokenizer.render([{"role": "user", "content": "Hello"}], prompt=True)
            windows.append(tokenizer.encode(chat, special=False))
    return usable(windows)


def _windows(tokens: list[int], tokenizer: Tokenizer) -> list[list[int]]:
    """Cut windows of one length that are spread over the tokens, to run as one batch."""
    opening = tokenizer.opening
    closing = tokenizer.closing
    most = min(WINDOW, tokenizer.context_length) - len(opening + closing)
    count = max(1, math.ceil(len(tokens) / most - 0.25))
    length = min(most, math.ceil(len(tokens) / count))
    windows = spread_windows(tokens, count, length).tolist()
    return usable([[*opening, *window, *closing] for window in windows])


def usable(windows: list[list[int]]) -> list[list[int]]:
    """Return the windows that have a token to predict."""
    windows = [window for window in windows if len(window) > 1]
    if not windows:
        raise SourceError("the calibration text gives fewer than two tokens that the model knows")
    return windows


def rendered(
    documents: list[Document], tokenizer: Tokenizer, budget: int, progress: Progress
) -> list[str]:
    """Render enough of the documents for `budget` tokens as text."""
    texts = []
    objections = []
    # No token is shorter than a byte, so this many documents are always enough.
    chosen = spread(documents, budget)
    for document in chosen:
        try:
            texts.append(document if isinstance(document, str) else tokenizer.render(document))
        except SourceError as error:
            objections.append(error)
    if not texts:
        raise objections[0]
    if objections:
        share = f"{len(objections)} of {len(chosen)}"
        progress.warn(f"Left out {share} calibration records, as {objections[0]}.")
    return texts


def _cut_into_passages(text: str) -> list[str]:
    ended = f"{text}\n"
    starts = range(0, len(text), _PASSAGE_CHARACTERS)
    return [ended[start : start + _PASSAGE_CHARACTERS] for start in starts]


def document_windows(
    texts: list[str], tokenizer: Tokenizer, budget: int, progress: Progress
) -> list[list[int]]:
    """Cut windows from all the texts. Above `budget` tokens, use passages spread over them."""
    passages = [passage for text in spread(texts, budget) for passage in _cut_into_passages(text)]
    count = 8
    while True:
        tokens = [t for p in spread(passages, count) for t in tokenizer.encode(p, special=False)]
        if len(tokens) >= budget or count >= len(passages):
            break
        count = math.ceil(count * min(1.05 * budget / max(len(tokens), 1), 8))
    windows = _windows(tokens, tokenizer)
    kept = spread(windows, math.ceil(budget / len(windows[0])))
    if count < len(passages) or len(kept) < len(windows):
        progress.note(
            f"Calibrating on {sum(map(len, kept))} tokens spread over the file; "
            "--calibration-tokens and --distill-tokens can use more of it."
        )
    return kept


def spread(items: Sequence[Any], count: int) -> list[Any]:
    """Choose at most `count` items, evenly from first to last."""
    places = np.linspace(0, len(items) - 1, min(count, len(items)))
    return [items[round(place)] for place in places]


def mixed_batches(
    windows: Sequence[list[int]], batched: Callable[[list[list[int]]], list[Batch]]
) -> list[Batch]:
    """Batch the windows of each length separately, and mix the lengths so any part has them all."""
    lengths = dict.fromkeys(map(len, windows))
    batches = [x for n in lengths for x in batched([w for w in windows if len(w) == n])]
    if len(lengths) == 1:
        return batches
    return [batches[number] for number in np.random.default_rng(0).permutation(len(batches))]
