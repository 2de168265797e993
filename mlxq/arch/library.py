"""Importing the libraries of architectures, which is slow and so waits until one is needed."""

import contextlib
import os
import resource
from functools import cache
from types import ModuleType
from unittest.mock import patch


@cache
def mlx_lm() -> ModuleType:
    set_limit = resource.setrlimit

    def set_limit_if_allowed(kind: int, limits: tuple[int, int]) -> None:
        with contextlib.suppress(ValueError, OSError):
            set_limit(kind, limits)

    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    # mlx-lm raises the limit on open files as it loads, which fails under `ulimit -n 1024`.
    with patch.object(resource, "setrlimit", set_limit_if_allowed):
        import mlx_lm.utils
    return mlx_lm
