"""Running the Python file that defines a repo's model.

The caller has checked that it is trusted.
"""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from mlxq.model.arch.library import mlx_lm
from mlxq.runtime import SourceError

CUSTOM_MODULE = "mlxq_custom_model"


def run_model_file(path: Path) -> ModuleType:
    mlx_lm()
    spec = importlib.util.spec_from_file_location(CUSTOM_MODULE, path)
    if spec is None or spec.loader is None:
        raise SourceError(f"the model_file {path.name!r} is not a Python file")
    module = sys.modules[CUSTOM_MODULE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def custom_class(path: Path, name: str) -> type:
    """Return a class from a model file, running the file first if necessary."""
    module = sys.modules.get(CUSTOM_MODULE)
    if module is None or module.__file__ != str(path):
        module = run_model_file(path)
    return getattr(module, name)
