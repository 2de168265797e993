"""The report of a conversion, as an object and as a file."""

import math
import platform
import shlex
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path
from statistics import fmean
from typing import Any

from mlxq.model.arch.ignored import IgnoredSetting
from mlxq.model.arch.opening import DRAFTING
from mlxq.model.memory.fit import Fit
from mlxq.model.memory.macs import macs_for, smallest_mac
from mlxq.plan.plan import Plan
from mlxq.quality.layers import LayerError
from mlxq.quality.metrics import HEAD_KL, has_loss
from mlxq.runtime import SourceError
from mlxq.storage.formats.source import REPORT
from mlxq.storage.formats.text import check_version, json_bytes, read_json_object
from mlxq.storage.hub.upload_plan import UploadPlan
from mlxq.tensor.dtypes import dtype_name

VERSION = 5
# The placeholder for the name of a user's file or folder in a checkpoint's files.
PLACEHOLDER = "<local>"
_ERRORS = ("mse", "rmse", "max_error", "sqnr_db")
# The fields that the saved file omits, and the properties that it adds.
_UNSAVED = (
    *("output", "url", "notes", "warnings", "upload", "costs", "was_finished"),
    *("command", "budget_command", "best_command"),
)
_TOTALS = (
    "bits_per_weight",
    "compression_ratio",
    "layers_quantized",
    "layers_kept",
    "mean_sqnr_db",
)


@dataclass(frozen=True)
class LayerReport:
    """The report for one layer. Its errors are None if it stayed float or was not measured.

    Attributes:
        scheme: Such as `4-bit/64`, `mxfp4` or, for a layer that stayed float, `bfloat16`.
        reason: Why its scheme differs from the default.
        sqnr_db: Also None if the layer is an exact copy.
        weighted_sqnr_db: The SQNR with each column weighted by the size of its input.
        rows_measured: The number of rows that were measured. This is a sample if the layer has
            more.
    """

    path: str
    shape: tuple[int, ...]
    scheme: str
    quantized: bool
    bytes: int
    reason: str = ""
    mse: float | None = None
    rmse: float | None = None
    max_error: float | None = None
    sqnr_db: float | None = None
    weighted_sqnr_db: float | None = None
    rows_measured: int | None = None


@dataclass(frozen=True)
class Costs:
    """Estimates for a conversion, in bytes. `scratch_bytes` is disk space besides the result's."""

    memory_bytes: int
    scratch_bytes: int
    download_bytes: int


def figure(value: Any, digits: int = 5) -> Any:
    """Round a number, or the numbers in a dict, for JSON. Non-finite numbers become None."""
    if isinstance(value, dict):
        return {key: figure(each, digits) for key, each in value.items()}
    if not isinstance(value, float):
        return value
    return float(f"{value:.{digits}g}") if math.isfinite(value) else None


def with_placeholders(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings without the names of local files. An adapter's Hub id stays."""
    names = {
        key: str(settings[key]) for key in ("recipe", "calibration", "adapter") if key in settings
    }
    return settings | {key: PLACEHOLDER for key, name in names.items() if "/" not in name}


def layer_reports(plan: Plan, errors: dict[str, LayerError]) -> list[LayerReport]:
    reports = []
    for path, layer in plan.layers.items():
        dtype = plan.dtype_of(path)
        measured = {}
        if error := errors.get(path):
            measured = {k: figure(getattr(error.plain, k)) for k in _ERRORS}
            measured["weighted_sqnr_db"] = error.weighted and figure(error.weighted.sqnr_db)
            measured["rows_measured"] = error.rows
        scheme = str(layer.scheme or dtype_name(dtype))
        facts = (path, layer.shape, scheme, layer.scheme is not None, layer.nbytes(dtype))
        reports.append(LayerReport(*facts, layer.reason, **measured))
    return reports


def worst_first(layers: list[LayerReport]) -> list[LayerReport]:
    measured = [layer for layer in layers if layer.sqnr_db is not None]
    return sorted(measured, key=lambda layer: layer.weighted_sqnr_db or layer.sqnr_db or 0)


@cache
def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("mlxq", "mlx", "mlx-lm", "mlx-vlm", "mlx-audio", "transformers", "numpy"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


@dataclass
class Report:
    """What `convert_model` returns.

    Attributes:
        source: The Hub id, or the bare name of a local source.
        task: The Hub's pipeline tag for the model, or `other`.
        settings: The options that the checkpoint was made with.
        source_bytes, output_bytes: The sizes of the weight files.
        layers: A `LayerReport` for each layer that could be quantized.
        notes: Choices that the run made, and things that it left out. They need no action.
        warnings: Ways in which the result may differ from what was intended. Each was also issued
            as an `MlxqWarning`.
        errors_from: `sample` or `exact`: which rows the layers' errors were measured on.
        check: The end-to-end comparison with the source, if it ran.
        distillation: The fields of `Distillation`, after `--distill`.
        layers_by_rank: How many layers each rank solved, wholly or in part.
        dropped: Source tensors that the architecture does not use.
        library: The stock library that loads the checkpoint: `mlx-lm`, `mlx-vlm` or `mlx-audio`.
        verified: How many tensors of the `source` and of the `result` that library confirmed. The
            source's count is None if the library cannot read the source.
        output: The checkpoint's folder. It is None on ranks other than the leader. Like `notes`,
            `warnings`, `url`, `upload` and the three commands, it is not saved.
        upload: What `upload_repo` did to its repo or, in a dry run, would do.
        command: The mlxq command to try the checkpoint with.
        budget_command: A conversion of the same size that loses less. It is set if the output head
            causes over a third of the check's loss.
        best_command: The same conversion with `--best`. It is set after the default method.
        fit: The memory calculation of `--fit`.
        memory: The predicted `bytes` at each of a few `context` lengths.
        evaluation: The results of `evaluate`, from an upload. Its `stock` has the results of stock
            rounding to the same schemes, and `data` is present if the user supplied the data.
        sizes: For each size of its family: its `name`, `bytes`, `bpw`, `memory`, `read_bytes`,
            `check` and `evaluation`.
        opened: What the library's public `load` opened in addition to the model: the `tokenizer`,
            the `processor`, and the `chat template`, which it also rendered.
        arguments: Those of `mlxq convert` that repeat the conversion, with placeholders for local
            files.
        check_failed: The comparison with the source was requested, but could not run.
        context_limit: A `setting` that the library ignores, and the context in `tokens` up to which
            the output is still correct.
        read_bytes: The weights that are read for each generated token. That leaves out towers, the
            experts that are not chosen, and all but one row of an embedding.
        calibration_digest: Identifies the user's calibration data, if there was any.
        costs: In a dry run, what the conversion would take. It is not saved.
        was_finished: The run kept this size of a family as it found it. It is not saved.
    """

    source: str
    source_commit: str | None
    task: str
    settings: dict[str, Any]
    parameters: int
    source_bytes: int
    output_bytes: int
    layers: list[LayerReport]
    dropped: list[str]
    errors_from: str | None = None
    check: dict[str, Any] | None = None
    distillation: dict[str, Any] | None = None
    layers_by_rank: list[int] | None = None
    versions: dict[str, str] = field(default_factory=lambda: dict(library_versions()))
    output: Path | None = None
    url: str | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    library: str | None = None
    verified: dict[str, int | None] | None = None
    command: str = "inspect"
    fit: Fit | None = None
    memory: list[dict[str, int]] | None = None
    evaluation: dict[str, Any] | None = None
    sizes: list[dict[str, Any]] | None = None
    opened: list[str] | None = None
    arguments: list[str] | None = None
    upload: UploadPlan | None = None
    budget_command: str | None = None
    check_failed: bool = False
    context_limit: IgnoredSetting | None = None
    best_command: str | None = None
    read_bytes: int | None = None
    calibration_digest: str | None = None
    costs: Costs | None = None
    was_finished: bool = False

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.output_bytes / self.parameters

    @property
    def compression_ratio(self) -> float:
        return self.source_bytes / self.output_bytes

    @property
    def layers_quantized(self) -> int:
        return sum(layer.quantized for layer in self.layers)

    @property
    def layers_kept(self) -> int:
        return len(self.layers) - self.layers_quantized

    @property
    def mean_sqnr_db(self) -> float | None:
        metrics = [layer.sqnr_db for layer in self.layers if layer.sqnr_db is not None]
        return fmean(metrics) if metrics else None

    @property
    def usual_memory(self) -> dict[str, int] | None:
        """The entry of `memory` that the card and the summary show first.

        That is the entry for `--context` or `--fit`, if there is one. Otherwise it is the longest
        context that runs on the same Mac as the shortest.
        """
        if not self.memory:
            return None
        by_context = {need["context"]: need for need in self.memory}
        asked = self.fit.context if self.fit else self.settings.get("context")
        if asked in by_context:
            return by_context[asked]
        mac = smallest_mac(self.memory[0]["bytes"])
        return [need for need in self.memory if smallest_mac(need["bytes"]) == mac][-1]

    @property
    def macs_text(self) -> str:
        """The Macs that the model runs on."""
        if need := self.usual_memory:
            return f"{macs_for(need['bytes'])}, with a context of {need['context']:,} tokens"
        return macs_for(self.output_bytes)

    @property
    def generation_settings(self) -> dict[str, int]:
        """The arguments of `generate` that the memory was planned for."""
        settings: dict[str, int] = {}
        if kv_bits := self.settings.get("kv_bits"):
            settings |= {"kv_bits": kv_bits, "quantized_kv_start": 0}
        if step := self.settings.get("prefill_step_size"):
            settings["prefill_step_size"] = step
        return settings

    @property
    def is_damaged(self) -> bool:
        """Whether the smoke check found damage, or an evaluation's main metric is not finite."""
        is_infinite = bool(self.evaluation) and not has_loss(self.evaluation)
        return is_infinite or bool(self.check and self.check["damaged"])

    @property
    def needs_force(self) -> bool:
        """Whether an upload is refused without `force`."""
        return self.is_damaged or (self.check_failed and not self.evaluation)

    @property
    def depends_only_on_weights(self) -> bool:
        """Whether no matrix product went into the tensors, as in calibration or a merge."""
        is_rounded = self.settings.get("method", "rtn") in ("rtn", "repack")
        computed = ("adapter", "distill", "target_bpw", "max_size", "fit")
        return is_rounded and self.settings.keys().isdisjoint(computed)

    @property
    def head_share(self) -> float | None:
        """The share of the check's KL on text that the output head alone causes, if it is known."""
        check = self.check or {}
        whole = check.get("text_kl", check.get("kl"))
        head = check.get(HEAD_KL)
        return min(head / whole, 1) if whole and head is not None else None

    @property
    def versions_text(self) -> str:
        return ", ".join(f"{name} {version}" for name, version in self.versions.items())

    @property
    def arguments_text(self) -> str:
        """The command that repeats the conversion, as it is typed."""
        return shlex.join(["mlxq", "convert", *(self.arguments or ())])

    @property
    def opened_text(self) -> str:
        """The contents of `opened`, as a phrase that follows "loads it"."""
        if not self.opened:
            return "without a tokenizer"
        if self.opened == [DRAFTING]:
            return "and drafts with it on synthetic inputs"
        *others, last = self.opened
        return f"with its {', '.join(others)} and {last}" if others else f"with its {last}"

    def worst_layers(self, count: int = 5) -> list[LayerReport]:
        """Return the `count` layers with the lowest SQNR, weighted by their inputs if known."""
        return worst_first(self.layers)[:count]

    def to_json(self) -> bytes:
        saved = {k: v for k, v in asdict(self).items() if k not in _UNSAVED}
        totals = {key: figure(getattr(self, key)) for key in _TOTALS}
        lists = {key: saved.pop(key) for key in ("dropped", "layers")}
        return json_bytes({"version": VERSION, **saved, **totals, **lists})

    @classmethod
    def load(cls, checkpoint: str | Path) -> "Report":
        """Read the report in a checkpoint's folder. Reports of earlier versions are supported.

        Args:
            checkpoint: The checkpoint's folder.

        Raises:
            SourceError: The report is missing, damaged, or from a newer mlxq.
        """
        path = Path(checkpoint).expanduser() / REPORT
        saved = read_json_object(path)
        check_version(saved, VERSION, path)
        try:
            layers = [LayerReport(**x | {"shape": tuple(x["shape"])}) for x in saved.pop("layers")]
            facts = {k: v for k, v in saved.items() if k not in ("version", *_TOTALS)}
            facts["fit"] = facts.get("fit") and Fit(**facts["fit"])
            if limit := facts.get("context_limit"):
                facts["context_limit"] = IgnoredSetting(**limit)
            return cls(**facts, layers=layers, output=path.parent)
        except (KeyError, TypeError) as error:
            raise SourceError(f"{path} is not an mlxq report: {error}") from None
