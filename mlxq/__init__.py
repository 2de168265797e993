"""Quantize models for MLX with far less quality loss, in the stock checkpoint format.

The exports load on first use, because the choice of BLAS has to come before MLX does.
"""

from importlib import import_module as _import_module
from typing import Any as _Any

__version__ = "0.1.0"

_HOMES = {
    "pipeline.conversion": ("convert_model",),
    "pipeline.options": ("ConvertOptions",),
    "pipeline.evaluation": ("Evaluation", "evaluate_models"),
    "pipeline.loading": ("load",),
    "pipeline.saving": ("save",),
    "passes.quantizing": ("quantize_model", "quantized_tensors"),
    "passes.qat": ("convert_qat", "prepare_qat"),
    "passes.distillation": ("Distillation", "distill"),
    "passes.pruning": ("prune", "prune_channels"),
    "passes.fusion": ("fuse_batch_norms", "fuse_lora"),
    "formats.saved_tensors": ("load_tensors", "save_tensors"),
    "plan.config": ("QuantizationConfig",),
    "solvers.ranged": ("quantize_tensor",),
    "observers.ranges": (
        "EntropyObserver",
        "MinMaxObserver",
        "MovingAverageObserver",
        "MSEObserver",
        "Observer",
        "PercentileObserver",
    ),
    "hub.uploading": ("upload_model",),
    "quality.report": ("LayerReport", "Report"),
    "tensor.metrics": ("ErrorMetrics", "error_metrics"),
    "tensor.quantized": ("QuantizedTensor",),
    "tensor.scheme": ("Scheme",),
    "runtime.progress": ("Progress",),
    "runtime.cpu": ("tune_cpu",),
    "runtime.errors": (
        "HubError",
        "MlxqError",
        "MlxqWarning",
        "OptionError",
        "OutputError",
        "QuantizationError",
        "RankError",
        "SourceError",
    ),
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}

__all__ = sorted([*_HOME_OF, "nn"])


def __getattr__(name: str) -> _Any:
    if name == "nn":
        return _import_module("mlxq.nn")
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_import_module(f"mlxq.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
