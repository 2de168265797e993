"""The short comparison with the source that ends a conversion."""

from pathlib import Path
from typing import Any

from mlxq.formats.folder import Folder
from mlxq.pipeline.evaluation import compare
from mlxq.pipeline.opening import OpenModel
from mlxq.pipeline.texts import evaluation_text
from mlxq.quality.report import Report, figure
from mlxq.runtime.progress import Progress

_WINDOWS, _LENGTH = 4, 48
_DAMAGED_KL, _DAMAGED_COSINE = 1.0, 0.9


def quick_check(
    opened: OpenModel, staged: Path, report: Report, progress: Progress
) -> dict[str, Any] | None:
    """Reads the written files back, so that it judges what a user will load."""
    try:
        result = OpenModel(Folder(staged), Progress(), opened.trust_remote_code)
        length = min(_LENGTH, opened.architecture.context_length - 2)
        [scores] = compare(opened, [result], evaluation_text(), _WINDOWS, length, progress)
    except Exception as error:  # This runs the architecture's code, which may raise anything.
        progress.warn(f"The quality check could not run: {error}")
        return None
    if "kl" in scores:
        damaged, verdict = not scores["kl"] < _DAMAGED_KL, f"KL {scores['kl']:.2f} from"
    else:
        damaged, verdict = (
            not scores["cosine"] > _DAMAGED_COSINE,
            f"cosine {scores['cosine']:.2f} with",
        )
    if damaged:
        worst = ", ".join(layer.path for layer in report.worst_layers())
        progress.warn(
            f"THE MODEL IS BADLY DAMAGED: {verdict} its source. The worst layers are {worst}. "
            "Use more bits or a better --method, or protect them with --layer."
        )
    figures = {key: figure(scores[key]) for key in ("kl", "top1", "cosine") if key in scores}
    return figures | {"tokens": _WINDOWS * length, "damaged": damaged}
