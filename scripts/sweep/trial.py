"""One architecture: built, converted at 8 bits, and judged by stock libraries alone."""

import shutil
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np

import mlxq
from scripts.sweep import stock
from scripts.sweep.layouts import LOGITS
from scripts.sweep.older import RELEASE, OlderRelease
from scripts.sweep.sources import sources
from scripts.sweep.stock import relative_error

_GPTQ_TOKENS = 256
# Rounding to 8 bits moves a weight by under 1%. The output moves by a few times more.
_WEIGHT_ERROR, _OUTPUT_ERROR = 0.02, 0.04
_MOST_OVER_ROUNDING = 1.5


@dataclass
class Outcome:
    """What became of one source.

    Attributes:
        verdict: right, refused, WRONG or unbuilt.
        judged_by: logits, or else weights.
        calibrated: False where mlxq refused to calibrate, and `rtn` was judged instead.
        generated: Whether it opened by the public `load` and answered a chat. That is asked of
            every result whose source does.
        older: In the older mlx-lm, the result is `right`, or `fails` as stock's conversion does, or
            `differs` because that release computes the source otherwise too. Empty where it lacks
            the architecture.
    """

    name: str
    verdict: str
    layout: str = ""
    judged_by: str = ""
    detail: str = ""
    calibrated: bool = True
    generated: bool = False
    older: str = ""
    older_detail: str = ""


class Wrong(Exception):
    """mlxq wrote a result that is not right."""


def _convert(given: Path, output: Path, method: str | None) -> mlxq.Report:
    with warnings.catch_warnings(action="ignore"):
        tokens = _GPTQ_TOKENS if method == "gptq" else None
        return mlxq.convert_model(given, output, 8, method=method, calibration_tokens=tokens)


def _judge_against_rounding(
    library: str, given: Path, expected: np.ndarray, after: nn.Module
) -> np.ndarray | None:
    """For gptq, which moves weights on purpose. Returns the result's output."""
    _convert(given, rounded := given.with_suffix(".rtn"), "rtn")
    baseline = relative_error(expected, stock.output(stock.load_model(library, rounded)), -1)
    found = stock.output(after)
    error = relative_error(expected, found, -1)
    if not error < max(_OUTPUT_ERROR, _MOST_OVER_ROUNDING * baseline):
        raise Wrong(f"the output is off by {error:.3g}, and rtn's by {baseline:.3g}")
    return found


def _judge_values(before: nn.Module, after: nn.Module, source: Path) -> np.ndarray | None:
    """Returns the result's output, if it has one."""
    expected, found = stock.output(before), stock.output(after)
    weights, results = stock.dense_weights(before), stock.dense_weights(after)
    errors = {name: relative_error(x, results.get(name)) for name, x in weights.items()}
    worst = max(errors, key=errors.__getitem__)
    if not errors[worst] < _WEIGHT_ERROR:
        raise Wrong(f"{worst} is off by {errors[worst]:.3g}")
    if expected is None:
        return None
    # Random routers turn the least rounding into other routes, so the float model with the
    # rounded weights counts too. So does transformers, where stock misreads a config.
    before.load_weights([(name, mx.array(results[name])) for name in weights])
    wanted = [expected, stock.output(before), *map(np.load, source.glob(LOGITS))]
    error = min(relative_error(x, found, -1) for x in wanted)
    if not error < _OUTPUT_ERROR:
        raise Wrong(f"the output is off by {error:.3g}")
    return found


def _stock_conversion(library: str, source: Path) -> Path | None:
    """None where the library cannot convert the source."""
    folder = source.with_suffix(".stock")
    if not folder.exists() and stock.failure_of(stock.convert, library, source, folder):
        shutil.rmtree(folder, ignore_errors=True)
        return None
    return folder


def _judge_generation(library: str, source: Path, result: Path, result_library: str) -> bool:
    """In its own dtype, a result must do what its source or stock's conversion does.

    Returns whether it generates.
    """
    for attempt in (stock.generate, stock.run_in_own_dtype):
        failure = stock.failure_of(attempt, result_library, result)
        if not failure:
            return attempt is stock.generate
        for control in filter(None, [source, _stock_conversion(library, source)]):
            if not stock.failure_of(attempt, library, control):
                raise Wrong(f"{control.name} runs in its own dtype, and it does not: {failure}")
    return False


def _judge_in_older(
    older: OlderRelease, library: str, source: Path, result: Path, logits: np.ndarray | None
) -> tuple[str, str]:
    """Returns `Outcome.older`, and its cause.

    Args:
        logits: The result's in the current library, which have been found right.
    """
    view = older.view(result)
    if not view.has_architecture:
        return "", ""
    if library != "mlx_lm" and not stock.failure_of(stock.load_model, "mlx_lm", result):
        # The two libraries have different defaults for what a tiny config leaves out.
        logits = stock.output(stock.load_model("mlx_lm", result))
    gap = relative_error(logits, view.logits, -1)
    if not view.failure and gap < _OUTPUT_ERROR:
        return "right", ""
    theirs = _stock_conversion(library, source)
    stock_view = older.view(theirs) if theirs else None
    if view.failure:
        if stock_view and not stock_view.failure:
            raise Wrong(f"mlx-lm {RELEASE} runs stock's conversion, and not this: {view.failure}")
        return "fails", view.failure
    expected = older.view(source, generates=False).logits
    error = relative_error(expected, view.logits, -1)
    baseline = relative_error(expected, stock_view.logits if stock_view else None, -1)
    if error < _OUTPUT_ERROR or error < _MOST_OVER_ROUNDING * baseline < np.inf:
        return "differs", f"it is {gap:.3g} from the current library's"
    raise Wrong(f"in mlx-lm {RELEASE} it is off by {error:.3g}, and stock's by {baseline:.3g}")


def _judge(
    outcome: Outcome, given: Path, source: Path, method: str | None, older: OlderRelease | None
) -> None:
    """`source` is the same model as `given`, in files that the stock library reads."""
    library, result = outcome.name.partition(":")[0], given.with_suffix(".8bit")
    try:
        report = _convert(given, result, method)
    except mlxq.SourceError as refusal:
        if "--method rtn" not in str(refusal):
            raise
        outcome.calibrated, outcome.detail, method = False, str(refusal), "rtn"
        report = _convert(given, result, method)
    outcome.detail += " ".join(w for w in report.warnings if "DOES NOT WORK" not in w)
    # The language model of a multimodal family may have been converted for mlx-lm alone.
    is_for_mlx_lm = report.library == "mlx-lm" and stock.failure_of(
        stock.load_model, library, result
    )
    result_library = "mlx_lm" if is_for_mlx_lm else library
    before, after = stock.load_model(library, source), stock.load_model(result_library, result)
    if method == "gptq" and (expected := stock.output(before)) is not None:
        logits = _judge_against_rounding(result_library, given, expected, after)
    else:
        logits = _judge_values(before, after, source)
    outcome.judged_by = "weights" if logits is None else "logits"
    outcome.generated = _judge_generation(library, source, result, result_library)
    if older:
        outcome.older, outcome.older_detail = _judge_in_older(
            older, library, source, result, logits
        )


def try_architecture(
    name: str, method: str | None = None, older: OlderRelease | None = None
) -> list[Outcome]:
    with tempfile.TemporaryDirectory() as work:
        try:
            built = list(sources(name, Path(work)))
        except (Exception, SystemExit) as error:
            return [Outcome(name, "unbuilt", detail=" ".join(str(error).split()))]
        outcomes = []
        for layout, given, source in built:
            outcomes.append(outcome := Outcome(name, "right", layout))
            try:
                _judge(outcome, given, source, method, older)
            except mlxq.MlxqError as refusal:
                outcome.verdict, outcome.detail = "refused", str(refusal)
            except Exception as error:  # Also a traceback from mlxq, or from stock on its result.
                outcome.verdict, outcome.detail = "WRONG", repr(error)[:300]
            outcome.detail = outcome.detail.replace(str(given), "SOURCE")
        return outcomes
