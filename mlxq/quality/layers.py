"""How far each quantized layer is from its source."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from operator import call

import mlx.core as mx
import numpy as np

from mlxq.runtime import Progress
from mlxq.runtime.streams import evaluated, parallel_map
from mlxq.tensor.lazy import LazyTensor, RowReader, stored_codes
from mlxq.tensor.metrics import ErrorMetrics, error_metrics
from mlxq.tensor.quantized import join_rows

_SAMPLE_RUNS = 4
_SAMPLE_ELEMENTS = 1 << 15

Spans = list[tuple[int, int]]


@dataclass(frozen=True)
class LayerError:
    """A layer's error on some `rows`. `weighted` weights each column by the size of its input."""

    plain: ErrorMetrics
    weighted: ErrorMetrics | None
    rows: int


def sample_spans(weight: LazyTensor, elements: int = _SAMPLE_ELEMENTS) -> Spans:
    """Choose a few short runs of rows, spread evenly."""
    run = max(1, elements // _SAMPLE_RUNS // weight.width)
    if weight.rows <= run * _SAMPLE_RUNS:
        return [(0, weight.rows)]
    starts = np.linspace(0, weight.rows - run, _SAMPLE_RUNS).astype(int).tolist()
    return [(start, start + run) for start in starts]


def read_spans(read: RowReader, spans: Spans) -> mx.array:
    return mx.concatenate([read(*span) for span in spans])


def read_sample(weight: LazyTensor) -> mx.array:
    """Return the rows that a layer's error is measured on."""
    return evaluated(read_spans(weight.open(), sample_spans(weight)))


def importance_of_rows(importance: mx.array, weight: LazyTensor, spans: Spans) -> mx.array:
    rows = mx.concatenate([mx.arange(*span) for span in spans])
    return importance[rows // weight.shape[-2]]


def layer_errors(
    sources: Mapping[str, LazyTensor],
    results: Mapping[str, LazyTensor],
    importance: Mapping[str, mx.array],
    exact: bool,
    progress: Progress,
    samples: Mapping[str, mx.array] | None = None,
) -> dict[str, LayerError]:
    """Measure every layer of `results`: on all its rows if `exact`, or else on a sample.

    Args:
        samples: The results of `read_sample` for any sources that need not be read again.
    """
    saved = {} if exact else samples or {}

    def measure(path: str, read: RowReader | None, spans: Spans) -> tuple[str, LayerError]:
        source = read_spans(read, spans) if read else saved[path]
        codes = [stored_codes(results[path], *s) for s in spans]
        result = join_rows(codes, source.shape).dequantize()
        weighted = None
        if path in importance:
            size = mx.sqrt(importance_of_rows(importance[path], sources[path], spans))
            weighted = error_metrics(source * size, result * size)
        return path, LayerError(error_metrics(source, result), weighted, len(source))

    def jobs() -> Iterator[Callable[[], tuple[str, LayerError]]]:
        for path, result in results.items():
            read = None if path in saved else sources[path].open()
            if exact:
                for span in result.spans():
                    yield partial(measure, path, read, [span])
            else:
                yield partial(measure, path, read, sample_spans(result))
            progress.advance()

    progress.stage("Measuring errors", len(results))
    errors: dict[str, LayerError] = {}
    for path, part in parallel_map(call, jobs()):
        if earlier := errors.get(path):
            weighted = earlier.weighted and part.weighted and earlier.weighted + part.weighted
            part = LayerError(earlier.plain + part.plain, weighted, earlier.rows + part.rows)
        errors[path] = part
    return errors
