"""The keyword arguments that several public functions share, typed for editor completion."""

from collections.abc import Sequence
from typing import TypedDict

import mlx.core as mx

from mlxq.conversion.options import Calibration, LayerRules
from mlxq.runtime.arguments import PathLike


class _Quantizing(TypedDict, total=False):
    mode: str | None
    method: str | None
    layers: LayerRules | None
    quant_predicate: str | None
    target_bpw: float | None
    fit: str | int | None
    context: int | None
    kv_bits: int | None
    prefill_step_size: int | None
    recipe: PathLike | None
    dtype: str | mx.Dtype | None
    requantize: bool
    calibration: Calibration | None
    calibration_tokens: int | None
    statistics: PathLike | None
    seed: int | None
    text_only: bool
    drop: str | Sequence[str] | None


class LoadKeywords(_Quantizing, total=False):
    """The options of `load` that choose schemes, a method and the calibration."""

    bits: int | None
    group_size: int | None


class ConvertKeywords(_Quantizing, total=False):
    """The options of `convert_model`. Each is the flag of that name."""

    max_size: str | int | float | None
    best: bool
    distill: bool
    distill_tokens: int | None
    adapter: PathLike | None
    dequantize: bool
    draft: bool | None
    stream: bool | None
    revision: str | None
    trust_remote_code: bool
    overwrite: bool
    dry_run: bool
    check: bool | None
    exact_errors: bool
    base_model: str | None
    upload_repo: str | None
    private: bool
    public: bool
    force: bool
    probes: bool | None
    create_pr: bool
    text: PathLike | None
    data: PathLike | None
    tasks: str | Sequence[str] | None
    task_limit: int | None
