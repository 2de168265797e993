"""Measuring a model's memory footprint: in this process if it can be traced, or else in a child.

MLX cannot trace a model that uses `mx.contiguous` or FP8, evaluates during its forward pass, or
calls a Metal kernel. Those need replacements in `mlx.core`, which we only install in our own child
process.
"""

import io
import pickle
import sys
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import mlx.core as mx

from mlxq.model.arch.architecture import Architecture
from mlxq.model.arch.custom_code import CUSTOM_MODULE, custom_class
from mlxq.model.memory.footprint import MemoryFootprint
from mlxq.model.memory.tracing import trace_footprint
from mlxq.runtime.children import ChildFailed, run_child
from mlxq.tensor.dtypes import dtype_name


class _ArchitecturePickler(pickle.Pickler):
    """A pickler that also handles library packages, and classes from a repo's trusted code."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            return import_module, (value.__name__,)
        if isinstance(value, type) and value.__module__ == CUSTOM_MODULE:
            return custom_class, (Path(sys.modules[CUSTOM_MODULE].__file__ or ""), value.__name__)
        return NotImplemented


@lru_cache(maxsize=8)
def _trace_in_child(request: bytes) -> MemoryFootprint | str:
    """Return the footprint, or the reason why there is none.

    Both are cached, as this takes seconds.
    """
    try:
        return pickle.loads(run_child("mlxq.model.memory.child", request))
    except ChildFailed as cause:
        return str(cause)


def measure_footprint(
    architecture: Architecture, dtype: mx.Dtype, kv_bits: int | None
) -> MemoryFootprint:
    """Return the footprint of a model with floats of this type, and a cache of these bits.

    Raises:
        ValueError: The model does not run on shapes alone.
    """
    with suppress(ValueError, RuntimeError):
        return trace_footprint(architecture, dtype, kv_bits)
    request = io.BytesIO()
    _ArchitecturePickler(request).dump((architecture, dtype_name(dtype), kv_bits))
    footprint = _trace_in_child(request.getvalue())
    if isinstance(footprint, str):
        raise ValueError(footprint)
    return footprint
