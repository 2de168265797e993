"""A conversion: source, plan, calibrate, solve, write, report, upload."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.formats.journal import journal
from mlxq.formats.staging import Stage, check_output, staging
from mlxq.formats.writer import Layout, open_shards, write_files
from mlxq.hub.uploading import check_access, upload_model
from mlxq.passes.probe import Probe
from mlxq.passes.rounding import Piece, round_layers
from mlxq.pipeline import planning, precision, writing
from mlxq.pipeline.calibrating import Calibration
from mlxq.pipeline.checking import quick_check
from mlxq.pipeline.describing import Description
from mlxq.pipeline.opening import OpenModel
from mlxq.pipeline.options import ConvertOptions, PathLike
from mlxq.quality.layers import layer_errors
from mlxq.quality.report import Report, library_versions
from mlxq.runtime.progress import Progress
from mlxq.runtime.wording import some_of
from mlxq.tensor.dtypes import FLOATS, dtype_name
from mlxq.tensor.lazy import LazyTensor


class _Conversion:
    """The stages, and what they hand to each other."""

    def __init__(self, opened: OpenModel, calibration: Calibration, about: Description) -> None:
        self.opened, self.calibration, self.about = opened, calibration, about
        self.options, self.progress = about.options, about.progress
        self.probe: Probe | None = None
        tensors = opened.model.tensors.values()
        asked = self.options.dtype
        about.dtype = FLOATS[dtype_name(asked)] if asked else precision.stored_dtype(tensors)
        self.narrows = about.dtype == mx.float32 and not asked and not self.options.dequantize
        if self.narrows:
            about.dtype = mx.float16
        self.plan = planning.make_plan(opened, self.options, about.dtype)
        if dropped := opened.binding.dropped:
            self.progress.note(f"Dropping tensors that the model does not use: {some_of(dropped)}.")
        if not self.options.scheme.is_integer and self.options.method is None:
            self.progress.note(
                f"{self.options.mode} is rounded to nearest: it has no grid to search."
            )

    def dry_run(self) -> Report:
        if self.narrows:
            self.progress.note("The source is float32: it becomes float16, or bfloat16 if it must.")
        return self.about.report(self.plan, {})

    def calibrate(self) -> None:
        needed = self.options.calibrates and bool(self.plan.solved)
        if needed or self.narrows:
            self.probe = self.calibration.probe(find_peak=self.narrows)
        if self.probe is None:
            self.about.method = "rtn"
        if self.narrows:
            weights = precision.largest_weight(self.opened.model.tensors.values())
            peak = max(weights, self.probe.peak if self.probe else 0)
            why = ""
            if peak > precision.NEAR_OVERFLOW:
                self.about.dtype, why = mx.bfloat16, f", as values of {peak:.3g} endanger float16"
                self.plan = planning.with_dtype(self.plan, self.opened, mx.bfloat16)
            self.progress.note(
                f"Casting the float32 source to {dtype_name(self.about.dtype)}{why}."
            )

    def _identity(self) -> dict[str, str]:
        """What must be the same for an interrupted run to be resumed."""
        parts = {
            "source": self.opened.source.fingerprint(),
            "settings": (self.about.settings(self.plan), self.plan),
            "calibration text": self.calibration.documents,
            "library versions": (library_versions(), mx.default_device()),
        }
        return {key: hashlib.sha256(repr(v).encode()).hexdigest() for key, v in parts.items()}

    def _solve(self, tensors: dict[str, LazyTensor], done: set[str]) -> Iterator[Piece]:
        schemes = {p: s for p, s in self.plan.solved.items() if f"{p}.weight" not in done}
        importance = self.probe.importance if self.probe and self.about.method != "rtn" else None
        return round_layers(writing.by_layer(tensors, self.plan), schemes, importance)

    def write(self, stage: Stage) -> None:
        layout = Layout(self.plan.stored())
        tensors = writing.planned_tensors(self.opened.model, self.plan)
        with (
            journal(stage, self._identity(), layout.sizes, self.progress) as record,
            open_shards(stage.checkpoint, layout) as writer,
        ):
            left = {name: tensor for name, tensor in tensors.items() if name not in record.done}
            solved = self._solve(tensors, record.done)
            writing.write_tensors(writer, self.plan, left, solved, record.add, self.progress)
        write_files(stage.checkpoint, self.about.model_files(self.plan))

    def measure(self, stage: Stage) -> Report:
        errors = layer_errors(
            writing.by_layer(self.opened.model.tensors, self.plan),
            writing.written_layers(stage.checkpoint, self.plan),
            self.probe.importance if self.probe else {},
            self.options.exact_errors,
            self.progress,
        )
        report = self.about.report(self.plan, errors)
        if self.options.check or (self.options.check is None and self.about.method != "rtn"):
            report.check = quick_check(self.opened, stage.checkpoint, report, self.progress)
        return report

    def run(self, stage: Stage) -> Report:
        other_files = sum(map(len, self.about.model_files(self.plan).values()))
        stage.check_space(Layout(self.plan.stored()).nbytes + other_files)
        self.calibrate()
        self.write(stage)
        report = self.measure(stage)
        write_files(stage.checkpoint, self.about.report_files(report))
        stage.publish()
        return report


def _default_output(opened: OpenModel, options: ConvertOptions) -> str:
    scheme = options.scheme
    suffix = f"{scheme.bits}bit" if scheme.is_integer else scheme.dtype
    return f"{opened.source.name}-{'float' if options.dequantize else suffix}"


def convert_model(
    source: PathLike,
    output: PathLike | None = None,
    bits: int | None = None,
    group_size: int | None = None,
    *,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Write a quantized MLX checkpoint of a Hub model or a folder, and return the report.

    Args:
        output: The folder to create. By default `./NAME-4bit`.
        bits, group_size: 4 and 64 by default.
        options: Any other field of `ConvertOptions`.

    Example:
        >>> report = convert_model("HuggingFaceTB/SmolLM2-135M-Instruct")  # doctest: +SKIP
        >>> report.bits_per_weight, report.check["kl"]  # doctest: +SKIP
    """
    asked, progress = (
        ConvertOptions(bits=bits, group_size=group_size, **options),
        progress or Progress(),
    )
    opened = OpenModel(source, progress, asked.trust_remote_code, asked.revision)
    planning.refuse_early(opened, asked)
    calibration = Calibration(opened, asked, progress)
    target = Path(output or _default_output(opened, asked)).expanduser().absolute()
    inputs = [opened.folder.root, *([Path(asked.calibration)] if asked.calibration else [])]
    about = Description(opened, asked, target, asked.solver, mx.float32, progress)
    if asked.dry_run:
        return _Conversion(opened, calibration, about).dry_run()
    check_output(target, inputs, asked.overwrite)
    if asked.upload_repo:
        check_access(asked.upload_repo, asked.private)
    with staging(target, inputs, asked.overwrite) as stage:
        report = _Conversion(opened.download(), calibration, about).run(stage)
    if asked.upload_repo:
        report.url = upload_model(target, asked.upload_repo, asked.private)
    return report
