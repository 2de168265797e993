"""Quantize models for MLX with far less quality loss, in the stock checkpoint format.

The exports are loaded on first use, because the BLAS has to be chosen before MLX is imported.
Editors and type checkers get them from plain imports.
"""

import typing as _typing
from importlib import import_module as _import_module

__version__ = "0.1.0"

_HOMES = {
    "api.convert": ("convert_model",),
    "api.evaluate": ("Evaluation", "evaluate_models"),
    "api.load": ("load",),
    "api.quantize": ("quantize_model", "quantized_tensors"),
    "api.save": ("save",),
    "api.upload": ("upload_model",),
    "storage.formats.saved_tensors": ("load_tensors",),
    "tensor.observers.ranges": (
        *("EntropyObserver", "MinMaxObserver", "MovingAverageObserver", "MSEObserver"),
        *("Observer", "PercentileObserver"),
    ),
    "storage.output.saved_tensors": ("save_tensors",),
    "plan.config": ("QuantizationConfig",),
    "storage.hub.upload_plan": ("UploadPlan", "Visibility"),
    "quality.report": ("LayerReport", "Report"),
    "runtime.cpu.process": ("tune_cpu",),
    "runtime.errors": (
        *("HubError", "MlxqError", "MlxqWarning", "OptionError", "OutputError"),
        *("DeviceError", "QuantizationError", "RankError", "SourceError"),
    ),
    "runtime.progress": ("Progress",),
    "tensor.solvers.ranged": ("quantize_tensor",),
    "tensor.metrics": ("ErrorMetrics", "error_metrics"),
    "tensor.quantized": ("QuantizedTensor",),
    "tensor.scheme": ("Scheme",),
    "methods.distill.distillation": ("distill",),
    "methods.distill.state": ("Distillation",),
    "toolkit.qat": ("convert_qat", "prepare_qat"),
    "toolkit.fusion": ("fuse_batch_norms", "fuse_lora"),
    "toolkit.pruning": ("prune", "prune_channels"),
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}

if _typing.TYPE_CHECKING:
    from mlxq import nn as nn
    from mlxq.api.convert import convert_model as convert_model
    from mlxq.api.evaluate import Evaluation as Evaluation
    from mlxq.api.evaluate import evaluate_models as evaluate_models
    from mlxq.api.load import load as load
    from mlxq.api.quantize import quantize_model as quantize_model
    from mlxq.api.quantize import quantized_tensors as quantized_tensors
    from mlxq.api.save import save as save
    from mlxq.api.upload import upload_model as upload_model
    from mlxq.methods.distill.distillation import distill as distill
    from mlxq.methods.distill.state import Distillation as Distillation
    from mlxq.plan.config import QuantizationConfig as QuantizationConfig
    from mlxq.quality.report import LayerReport as LayerReport
    from mlxq.quality.report import Report as Report
    from mlxq.runtime.cpu.process import tune_cpu as tune_cpu
    from mlxq.runtime.errors import DeviceError as DeviceError
    from mlxq.runtime.errors import HubError as HubError
    from mlxq.runtime.errors import MlxqError as MlxqError
    from mlxq.runtime.errors import MlxqWarning as MlxqWarning
    from mlxq.runtime.errors import OptionError as OptionError
    from mlxq.runtime.errors import OutputError as OutputError
    from mlxq.runtime.errors import QuantizationError as QuantizationError
    from mlxq.runtime.errors import RankError as RankError
    from mlxq.runtime.errors import SourceError as SourceError
    from mlxq.runtime.progress import Progress as Progress
    from mlxq.storage.formats.saved_tensors import load_tensors as load_tensors
    from mlxq.storage.hub.upload_plan import UploadPlan as UploadPlan
    from mlxq.storage.hub.upload_plan import Visibility as Visibility
    from mlxq.storage.output.saved_tensors import save_tensors as save_tensors
    from mlxq.tensor.metrics import ErrorMetrics as ErrorMetrics
    from mlxq.tensor.metrics import error_metrics as error_metrics
    from mlxq.tensor.observers.ranges import EntropyObserver as EntropyObserver
    from mlxq.tensor.observers.ranges import MinMaxObserver as MinMaxObserver
    from mlxq.tensor.observers.ranges import MovingAverageObserver as MovingAverageObserver
    from mlxq.tensor.observers.ranges import MSEObserver as MSEObserver
    from mlxq.tensor.observers.ranges import Observer as Observer
    from mlxq.tensor.observers.ranges import PercentileObserver as PercentileObserver
    from mlxq.tensor.quantized import QuantizedTensor as QuantizedTensor
    from mlxq.tensor.scheme import Scheme as Scheme
    from mlxq.tensor.solvers.ranged import quantize_tensor as quantize_tensor
    from mlxq.toolkit.fusion import fuse_batch_norms as fuse_batch_norms
    from mlxq.toolkit.fusion import fuse_lora as fuse_lora
    from mlxq.toolkit.pruning import prune as prune
    from mlxq.toolkit.pruning import prune_channels as prune_channels
    from mlxq.toolkit.qat import convert_qat as convert_qat
    from mlxq.toolkit.qat import prepare_qat as prepare_qat
else:
    __all__ = sorted([*_HOME_OF, "nn"])

    def __getattr__(name: str) -> object:
        if name == "nn":
            return _import_module("mlxq.nn")
        if name not in _HOME_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_import_module(f"mlxq.{_HOME_OF[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
