"""A conversion: source, plan, calibrate, solve, write, report, upload."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.api import plans as planning
from mlxq.api.job import Job
from mlxq.api.open_model import OpenModel
from mlxq.api.options import ConvertOptions, PathLike
from mlxq.api.reports import Description
from mlxq.api.samples import Calibration
from mlxq.hub.upload import check_access, upload_model
from mlxq.output.staging import Stage, check_output, staging
from mlxq.quality.report import Report
from mlxq.runtime.memory import bounded_cache
from mlxq.runtime.progress import Progress
from mlxq.runtime.ranks import Ranks


def _default_output(opened: OpenModel, options: ConvertOptions) -> str:
    scheme = options.scheme
    suffix = f"{scheme.bits}bit" if scheme.is_integer else scheme.dtype
    if options.has_budget:
        suffix = str(options.max_size or f"{options.target_bpw:g}bpw").replace(" ", "")
    elif options.dequantize:
        suffix = "float"
    elif planning.keeps_own_widths(opened, options):
        suffix = "mlx"
    return f"{opened.source.name}-{suffix}"


@contextmanager
def _private_stage() -> Iterator[Stage]:
    """For a rank that only helps. It shares no disk with the leader."""
    with tempfile.TemporaryDirectory() as name, staging(Path(name, "out"), [], False) as stage:
        yield stage


@bounded_cache()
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
    asked = ConvertOptions(bits=bits, group_size=group_size, **options)
    progress, ranks = progress or Progress(), Ranks.launched()
    opened = OpenModel(source, progress, asked.trust_remote_code, asked.revision, asked.adapter)
    planning.refuse_early(opened, asked)
    calibration = Calibration(opened, asked, ranks, progress)
    target = Path(output or _default_output(opened, asked)).expanduser().absolute()
    about = Description(opened, asked, target, asked.solver, mx.float32, progress)
    if asked.dry_run:
        return Job(about, calibration, ranks).dry_run()
    if not ranks.leads:
        with _private_stage() as stage:
            opened.download()
            return Job(about, calibration, ranks).run(stage)
    inputs = [opened.source.location, *asked.input_paths]
    check_output(target, inputs, asked.overwrite)
    if asked.upload_repo:
        check_access(asked.upload_repo, asked.private)
    with staging(target, inputs, asked.overwrite) as stage:
        opened.download()
        report = Job(about, calibration, ranks).run(stage)
    if asked.upload_repo:
        report.url = upload_model(target, asked.upload_repo, asked.private)
    return report
