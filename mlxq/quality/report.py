"""What a conversion did and what it cost, as an object and as the file that it leaves."""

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
# What stands in a checkpoint's files for the name of a file or folder of the user's.
PLACEHOLDER = "<local>"
_ERRORS = ("mse", "rmse", "max_error", "sqnr_db")
# Fields of a report that its file leaves out, and properties that the file adds.
_UNSAVED = ("output", "url", "notes", "warnings", "command", "upload", "budget_command")
_TOTALS = (
    "bits_per_weight",
    "compression_ratio",
    "layers_quantized",
    "layers_kept",
    "mean_sqnr_db",
)


@dataclass(frozen=True)
class LayerReport:
    """One layer. The errors are None where it stayed float or nothing was measured.

    Attributes:
        scheme: Such as `4-bit/64`, `mxfp4` or, for a layer that stayed float, `bfloat16`.
        reason: Why it differs from the default.
        sqnr_db: None also for an exact copy.
        weighted_sqnr_db: With each column counted by the size of its input.
        rows_measured: The rows that the errors come from. Fewer than the layer has is a sample.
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


def figure(value: Any, digits: int = 5) -> Any:
    """Round a number, or those in a dict, for JSON. One that is not finite becomes None."""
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
        settings: The options that it was made with.
        source_bytes, output_bytes: Of the weight files.
        layers: A `LayerReport` for each layer that could be quantized.
        notes: What the run chose or left out, which needs no action.
        warnings: What may make the result other than was meant. Each was an `MlxqWarning` too.
        errors_from: `sample` or `exact`: which rows the layers' errors were measured on.
        check: The end-to-end comparison with the source, if it ran.
        distillation: The fields of `Distillation`, after `--distill`.
        layers_by_rank: How many layers each rank solved, or solved rows of.
        dropped: Source tensors that the architecture does not use.
        library: The stock library that loads the checkpoint: `mlx-lm`, `mlx-vlm` or `mlx-audio`.
        verified: How many tensors of the `source` and of the `result` that library confirmed. The
            source's is None where it cannot read the source. Version 1 has neither field.
        output: Where the checkpoint is; None on a rank that only helped. Like `notes`,
            `warnings`, `url`, `upload`, `command` and `budget_command`, it is not saved.
        upload: What `upload_repo` did to its repo or, in a dry run, would do.
        command: The command of mlxq's that the checkpoint is best tried with.
        budget_command: A conversion of the same size that loses less, where the output head
            causes over a third of the check's loss.
        fit: The sum behind `--fit`. Like the next three, it is new in version 3.
        memory: The `bytes` that the model is predicted to take at each of a few `context`s.
        evaluation: The figures of `evaluate`, from an upload. Its `stock` has those of stock
            rounding to the same schemes, and `data` is there if the data was the user's own.
        sizes: For each size of one run: its `name`, `bytes`, `bpw`, `memory`, `check` and
            `evaluation`.
        opened: What the library's public `load` opened beside the model: the `tokenizer`, the
            `processor` and the `chat template`, which it rendered. New in version 4.
        arguments: Those of `mlxq convert` that repeat the conversion, with placeholders for
            local files. New in version 4.
        check_failed: The comparison with the source was due, and could not run. New in version 5.
        context_limit: A `setting` that the library ignores, and the context in `tokens` up to which
            the model is right all the same. New in version 5.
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
        """The entry of `memory` that a card and a summary lead with.

        It is that of `--fit`'s context. Failing that, it is the longest context that needs no
        larger Mac than the shortest does.
        """
        if not self.memory:
            return None
        by_context = {need["context"]: need for need in self.memory}
        if self.fit and self.fit.context in by_context:
            return by_context[self.fit.context]
        mac = smallest_mac(self.memory[0]["bytes"])
        return [need for need in self.memory if smallest_mac(need["bytes"]) == mac][-1]

    @property
    def macs_text(self) -> str:
        """The Macs that the model runs on."""
        if need := self.usual_memory:
            return f"{macs_for(need['bytes'])}, with a context of {need['context']:,} tokens"
        return macs_for(self.output_bytes)

    @property
    def is_damaged(self) -> bool:
        """Whether the smoke check says so, or an evaluation's chief figure is not finite."""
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
        """What `opened` lists, as words that follow "loads it"."""
        if not self.opened:
            return "without a tokenizer"
        if self.opened == [DRAFTING]:
            return "and drafts with it on synthetic inputs"
        *others, last = self.opened
        return f"with its {', '.join(others)} and {last}" if others else f"with its {last}"

    def worst_layers(self, count: int = 5) -> list[LayerReport]:
        """Return the `count` layers of the lowest SQNR, weighted by the inputs where known."""
        return worst_first(self.layers)[:count]

    def to_json(self) -> bytes:
        saved = {k: v for k, v in asdict(self).items() if k not in _UNSAVED}
        totals = {key: figure(getattr(self, key)) for key in _TOTALS}
        lists = {key: saved.pop(key) for key in ("dropped", "layers")}
        return json_bytes({"version": VERSION, **saved, **totals, **lists})

    @classmethod
    def load(cls, checkpoint: str | Path) -> "Report":
        """Read the report that a conversion left in a folder, of this version or an older one.

        Args:
            checkpoint: The folder.

        Raises:
            SourceError: It has no report, a damaged one, or one from a newer mlxq.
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
            raise SourceError(f"{path} is not a report of mlxq's: {error}") from None
