"""What a conversion says of its own result: a short comparison with the source, and warnings."""

import math
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.api.evaluate import compare, unreached_parts
from mlxq.api.open_model import OpenModel
from mlxq.api.verification import verify_reading
from mlxq.formats.folder import Folder
from mlxq.plan.plan import Plan
from mlxq.quality.layers import read_spans, sample_spans
from mlxq.quality.report import Report, figure
from mlxq.runtime.errors import SourceError, blaming
from mlxq.runtime.progress import Progress, Silence
from mlxq.runtime.wording import some_of
from mlxq.tasks.text.windows import evaluation_text
from mlxq.tensor.lazy import LazyTensor

_WINDOWS, _LENGTH = 4, 48
_DAMAGED_KL, _DAMAGED_COSINE = 1.0, 0.9
# Of the loss that guessing gives. Trained models stay under 0.5.
_NEAR_CHANCE = 0.75
_LEAST_SHARE_OF_ADAPTER = 0.8


def _source_works(opened: OpenModel, perplexity: float, progress: Progress) -> bool:
    model = opened.model
    vocabulary = max(model.weight(path).shape[-2] for path in model.embeddings or model.layers)
    if math.log(perplexity) < _NEAR_CHANCE * math.log(vocabulary):
        return True
    progress.warn(
        f"THE SOURCE, AS READ, DOES NOT WORK: its perplexity on ordinary text is {perplexity:.3g}, "
        f"where guessing gives {vocabulary}. It is untrained or damaged, or its config, weights "
        f"or tokenizer are not what {opened.architecture.library} expects. The result is no better."
    )
    return False


def quick_check(
    opened: OpenModel, staged: Path, report: Report, progress: Progress
) -> dict[str, Any] | None:
    """Reads the written files back, so that it judges what a user will load."""
    try:
        with blaming(SourceError, "the model does not run"):
            result = OpenModel(Folder(staged), Silence(), opened.trust_remote_code, as_stock=True)
            verify_reading(result)
            length = min(_LENGTH, opened.architecture.context_length - 2)
            [scores] = compare(
                opened, [result], evaluation_text(), _WINDOWS, length, progress, True
            )
            unmeasured = unreached_parts(result, length)
    except SourceError as error:
        progress.warn(f"The quality check could not run: {error}")
        return None
    check: dict[str, Any] = {
        key: figure(scores[key]) for key in ("kl", "top1", "cosine", "source_ppl") if key in scores
    }
    if "kl" in scores:
        check["source_works"] = _source_works(opened, scores["source_ppl"], progress)
        damaged, verdict = not scores["kl"] < _DAMAGED_KL, f"KL {scores['kl']:.2f} from"
    else:
        damaged = not scores["cosine"] > _DAMAGED_COSINE
        verdict = f"cosine {scores['cosine']:.2f} with"
    if damaged:
        worst = ", ".join(layer.path for layer in report.worst_layers())
        advice = " Use more bits or a better --method, or protect them with --layer."
        progress.warn(
            f"THE MODEL IS BADLY DAMAGED: {verdict} its source. The worst layers are {worst}."
            + advice * check.get("source_works", True)
        )
    if unmeasured:
        check["unmeasured"] = unmeasured
        progress.warn(
            f"The check runs text alone, which misses the quantized {some_of(unmeasured)}."
        )
    return check | {"tokens": _WINDOWS * length, "damaged": damaged}


def warn_of_wiped_layers(report: Report, plan: Plan, progress: Progress) -> None:
    """A sound layer keeps about 6 dB a bit, less 4. gptq gives up some for a better output."""
    slack = 16 if report.settings.get("method") == "gptq" else 10
    wiped = []
    for layer in report.worst_layers(len(report.layers)):
        kept = max(x for x in (layer.sqnr_db, layer.weighted_sqnr_db) if x is not None)
        if kept < max(1, min(6 * plan.quantized[layer.path].bits, 30) - slack):
            wiped.append(f"{layer.path} ({layer.scheme}, off by {10 ** (-kept / 20):.0%})")
    if wiped:
        progress.warn(
            f"These layers lose far more than their scheme should: {some_of(wiped)}. Their weights "
            "may be too small for its scales; give them another with --layer."
        )


def warn_of_lost_adapter(
    opened: OpenModel, stored: dict[str, LazyTensor], progress: Progress
) -> None:
    """An update smaller than a step is rounded away where the base lies on the grid already."""
    kept = total = 0.0
    for name, base in opened.base.model.tensors.items():
        if name in stored and base.shape == stored[name].shape and len(base.shape) > 1:
            sides = (base, opened.model.tensors[name], stored[name])
            spans = sample_spans(base)
            before, trained, written = (
                read_spans(t.open(), spans).astype(mx.float32) for t in sides
            )
            update = trained - before
            kept += (update * (written - before)).sum().item()
            total += (update * update).sum().item()
    if kept < _LEAST_SHARE_OF_ADAPTER * total:
        progress.warn(
            f"Rounding erases much of the adapter: {max(kept / total, 0):.0%} of its update is "
            "left. Use more --bits, or merge it into the float model."
        )
