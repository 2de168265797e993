"""`mlx.nn`, with layers that may be quantized: `import mlxq.nn as nn`."""

import sys as _sys
import typing as _typing
from importlib import import_module as _import_module

import mlx.nn as _stock

if _typing.TYPE_CHECKING:  # Type checkers use the first definition of a name.
    from mlxq.nn.quantize_layers import quantize

from mlx.nn import *  # noqa: F403

from mlxq.nn.loading import load_weights
from mlxq.nn.maybe_quantized import MaybeQuantized
from mlxq.nn.module_tree import Quantizable, parameter_count
from mlxq.nn.quantize_layers import dequantize, quantize

if _typing.TYPE_CHECKING:
    from mlxq.nn.ggml import GGMLEmbedding as GGMLEmbedding

# Imported on first use, so that importing this module costs what importing mlx.nn costs.
_LAZY = {"GGMLEmbedding": "ggml"}

__all__ = sorted(
    {name for name in dir(_stock) if not name.startswith("_")}
    | {"MaybeQuantized", "Quantizable", "dequantize", "load_weights", "parameter_count", "quantize"}
    | _LAZY.keys()
)

# So that `from mlxq.nn.losses import cross_entropy` works too.
_sys.modules.update(
    (f"mlxq{name[3:]}", module)
    for name, module in list(_sys.modules.items())
    if name.startswith("mlx.nn.")
)


def __getattr__(name: str) -> _typing.Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_import_module(f"{__name__}.{_LAZY[name]}"), name)
