"""A conversion whose sink is the model's own module."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.api.budget import fill_budget
from mlxq.api.checks import warn_of_wiped_layers
from mlxq.api.float16 import cast_model, insist_on_float16, measure_headroom
from mlxq.api.open_model import OpenModel
from mlxq.api.options import ConvertOptions
from mlxq.api.start import download, first_plan, make_jobs
from mlxq.api.study import study
from mlxq.api.verification import verify_source
from mlxq.engine.materialize import materialize
from mlxq.methods.driver import by_layer, planned_tensors, solve_plan
from mlxq.methods.method import Workplace
from mlxq.plan.precision import stored_dtype
from mlxq.quality.layers import layer_errors
from mlxq.quality.report import layer_reports
from mlxq.runtime import OptionError, Progress, choices
from mlxq.runtime.ranks import ALONE
from mlxq.tensor.dtypes import FLOATS, dtype_name
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.quantized import QuantizedTensor, join_rows

_WITHOUT_A_SIZE = ("dtype", "text_only", "drop")
_TAKEN = (
    *("bits", "group_size", "mode", "method", "layers", "quant_predicate", "requantize"),
    *("target_bpw", "fit", "context", "recipe"),
    *("calibration", "calibration_tokens", "seed", "statistics", *_WITHOUT_A_SIZE),
)


def loading_options(options: dict[str, Any]) -> ConvertOptions:
    given = {name: value for name, value in options.items() if value is not None}
    if others := [name for name in given if name not in _TAKEN]:
        raise OptionError(f"mlxq.load takes {choices(_TAKEN)}; {others[0]} needs convert_model")
    asked = ConvertOptions(**given, draft=False)
    if not asked.names_a_size:
        for name in given:
            if name not in _WITHOUT_A_SIZE and asked._given(name):
                raise OptionError(f"{name} is for quantizing, which needs a size such as bits=4")
    return asked


def load_cast(opened: OpenModel, options: ConvertOptions, progress: Progress) -> nn.Module:
    """The model with its floats in another type. Layers that have codes keep them."""
    dtype = FLOATS[dtype_name(options.dtype)]
    opened.download()
    if dtype == mx.float16 and stored_dtype(opened.model.tensors.values()) != dtype:
        headroom = measure_headroom(opened, progress, reads_weights=False)
        insist_on_float16(opened.task, headroom, progress)
    return materialize(cast_model(opened, dtype))


def load_quantized(opened: OpenModel, options: ConvertOptions, progress: Progress) -> nn.Module:
    """Only codes stay in memory. The source's floats pass through it, a run of rows at a time."""
    jobs = make_jobs(opened, [(options, Path(os.devnull))], ALONE, progress, streams=True)
    download(jobs)
    planned = first_plan(jobs[0])
    verify_source(opened, progress)
    [(job, plan)] = study([planned])
    plan, model = fill_budget(job, plan), opened.model
    tensors, rows = planned_tensors(model, plan), list[QuantizedTensor]()
    for piece in solve_plan(model, plan, job.method, job.statistics, Workplace(progress)):
        rows.append(piece.rows)
        progress.advance(math.prod(piece.rows.shape))
        weight = model.weight(piece.path)
        if piece.start + piece.rows.shape[0] == weight.rows:
            codes, rows = join_rows(rows, (weight.rows, weight.width)), []
            layer = LazyTensor.of_rows(codes, weight.shape, plan.dtype_of(piece.path))
            tensors |= {f"{path}.weight": layer for path in plan.sharing_codes(piece.path)}
    sources, results = by_layer(model.tensors, plan), by_layer(tensors, plan)
    errors = layer_errors(sources, results, job.statistics.importance, False, progress)
    warn_of_wiped_layers(job, plan, layer_reports(plan, errors))
    return materialize(replace(model, tensors=tensors), packed=plan.quantized)
