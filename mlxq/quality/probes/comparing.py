"""Comparing each checkpoint's probe results with its source's."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain, islice
from typing import Any

from mlxq.model.arch.chat_form import NoSuchForm
from mlxq.model.arch.tokenizer import Tokenizer
from mlxq.model.engine.model import LazyModel
from mlxq.quality.behaviour import CALLS_TOOL, NOT_APPLICABLE, SOURCE_CALLS_TOOL, ProbeResults
from mlxq.quality.metrics import Metrics
from mlxq.quality.probes.conversations import PROBES, Conversation, first_calls
from mlxq.quality.probes.greedy import right_items
from mlxq.runtime import Progress

# The normal quantile for a 95% confidence interval.
_Z = 1.96


def paired_result(source: Sequence[bool], checkpoint: Sequence[bool]) -> dict[str, Any]:
    """Return both shares, and a confidence interval for the checkpoint's minus the source's.

    The interval is Agresti and Min's for matched pairs (Statistics in Medicine 24, 2005), which
    adds half an item to each of the four outcomes. Only items on which the two models differ affect
    it.
    """
    pairs = list(zip(source, checkpoint, strict=True))
    lost = pairs.count((True, False)) + 0.5
    gained = pairs.count((False, True)) + 0.5
    total = len(pairs) + 2
    difference = (gained - lost) / total
    margin = _Z * math.sqrt(lost + gained - total * difference**2) / total
    return {
        "count": len(pairs),
        "source": sum(source) / len(pairs),
        "checkpoint": sum(checkpoint) / len(pairs),
        "interval": [round(max(difference - margin, -1), 3), round(min(difference + margin, 1), 3)],
        "loss": difference + margin < 0,
    }


def _tokens(probes: Mapping[str, Sequence[Conversation]]) -> int:
    return sum(len(conversation.tokens) for conversation in chain(*probes.values()))


def _verdicts(
    model: LazyModel, probes: Mapping[str, Sequence[Conversation]], progress: Progress
) -> dict[str, list[bool]]:
    """Run all the probes together, so that each weight is read once for all of them."""
    verdicts = iter(right_items(model, list(chain(*probes.values())), progress))
    return {name: list(chain(*islice(verdicts, len(x)))) for name, x in probes.items()}


def not_applicable(reason: str) -> ProbeResults:
    return {name: {NOT_APPLICABLE: reason} for name in PROBES}


def compare_probes(
    tokenizer: Tokenizer,
    source: LazyModel,
    checkpoints: Sequence[LazyModel],
    length: int | None,
    progress: Progress,
) -> list[ProbeResults]:
    """Return each checkpoint's results. Probes that the source mostly fails are skipped.

    Args:
        length: The number of tokens in `retrieval`'s long prompt.
    """
    probes = {}
    reasons = {}
    for name, conversations in PROBES.items():
        try:
            probes[name] = conversations(tokenizer, length)
        except NoSuchForm as reason:
            reasons[name] = str(reason)

    progress.stage("Probing the source", _tokens(probes))
    expected = _verdicts(source, probes, progress)
    for name, right in expected.items():
        if 2 * sum(right) < len(right):
            reasons[name] = f"the source gets only {sum(right)} of {len(right)} items right"
            del probes[name]

    progress.stage("Probing", len(checkpoints) * _tokens(probes))
    results = []
    for checkpoint in checkpoints:
        actual = _verdicts(checkpoint, probes, progress)
        result = {name: paired_result(expected[name], right) for name, right in actual.items()}
        result |= {name: {NOT_APPLICABLE: reason} for name, reason in reasons.items()}
        results.append({name: result[name] for name in PROBES})
    return results


def check_tool_call(
    tokenizer: Tokenizer, source: LazyModel, result: LazyModel, progress: Progress
) -> Metrics:
    """Return whether a result gets one tool call right, if its template supports tools.

    The source only runs if the result fails, and not if that would download it again.
    """
    try:
        conversations = first_calls(tokenizer, 1)
    except NoSuchForm:
        return {}

    def calls_it(model: LazyModel) -> bool:
        progress.stage("Checking a tool call", len(conversations[0].tokens))
        [[is_right]] = right_items(model, conversations, progress)
        return is_right

    is_right = calls_it(result)
    if is_right or source.is_remote:
        return {CALLS_TOOL: is_right}
    return {CALLS_TOOL: False, SOURCE_CALLS_TOOL: calls_it(source)}
