"""Checking that a model is really a checkpoint's source, and not just one of the same shape."""

import math
import re
from collections.abc import Iterator

import mlx.core as mx

from mlxq.model.arch.config import sections
from mlxq.quality.layers import layer_errors, read_spans, sample_spans
from mlxq.quality.report import Report
from mlxq.runtime import Progress
from mlxq.source.binding import BoundModel

# The report stores five digits, and another device may sum in a different order.
_TOLERANCE = 1e-3
# Settings that change what the same weights compute.
_ARITHMETIC = re.compile("theta|eps|scalar|multiplier|softcap")


def _other_settings(source: BoundModel, result: BoundModel) -> Iterator[str]:
    pairs = zip(sections(source.float_config), sections(result.float_config), strict=False)
    for theirs, ours in pairs:
        for key in filter(_ARITHMETIC.search, theirs.keys() & ours.keys()):
            if theirs[key] != ours[key]:
                yield f"its {key} is another"


def _other_floats(source: BoundModel, result: BoundModel) -> Iterator[str]:
    """Find the floats that differ from the source's by more than a cast."""
    for name, ours in result.model.tensors.items():
        if ours.encoding or not ours.size:
            continue
        spans = sample_spans(ours)
        theirs = read_spans(source.model.tensors[name].open(), spans).astype(ours.dtype)
        if not mx.array_equal(theirs, read_spans(ours.open(), spans), equal_nan=True):
            yield f"its {name} has other values"


def _other_errors(
    source: BoundModel, result: BoundModel, report: Report, progress: Progress
) -> Iterator[str]:
    """Compare each layer's error with the report's. They match only for the true source."""
    recorded = {x.path: x.mse for x in report.layers if x.mse is not None}
    paths = [path for path in recorded if path in result.model.layers]
    sources, results = ({path: x.model.weight(path) for path in paths} for x in (source, result))
    errors = layer_errors(sources, results, {}, report.errors_from == "exact", progress)
    for path, error in errors.items():
        if not math.isclose(error.plain.mse, recorded[path], rel_tol=_TOLERANCE, abs_tol=1e-20):
            yield f"its {path} has other values"


def _differences(
    source: BoundModel, result: BoundModel, report: Report, progress: Progress
) -> Iterator[str]:
    """Yield the ways in which the checkpoint differs.

    Each step assumes that earlier ones passed.
    """
    shapes = {name: tensor.shape for name, tensor in source.model.tensors.items()}
    if shapes != {name: tensor.shape for name, tensor in result.model.tensors.items()}:
        yield "its tensors have other names or shapes"
    yield from _other_settings(source, result)
    if report.distillation is None:
        yield from _other_floats(source, result)
    yield from _other_errors(source, result, report, progress)


def difference_from_source(
    source: BoundModel, result: BoundModel, report: Report, progress: Progress
) -> str | None:
    """Return the evidence that `result` was not converted from `source`, if there is any."""
    return next(_differences(source, result, report, progress), None)
