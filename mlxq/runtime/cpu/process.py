"""Speeding up MLX's Linux build. This has to run before MLX loads, so it does not import MLX."""

import ctypes
import os
import sys
from contextlib import suppress
from pathlib import Path

_AVX_512 = {"avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl"}
_KERNELS = "OPENBLAS_CORETYPE"


def _open_blas() -> ctypes.CDLL:
    """Load OpenBLAS. If it does not recognise the CPU, it uses SSE3, which is five times slower."""
    flags: set[str] = set()
    with suppress(OSError):
        flags = set(Path("/proc/cpuinfo").read_text().split())
    chooses = flags >= _AVX_512 and _KERNELS not in os.environ
    if chooses:
        os.environ[_KERNELS] = "SkylakeX"
    try:
        return ctypes.CDLL("libopenblas.so.0", mode=ctypes.RTLD_GLOBAL)
    finally:
        if chooses:
            del os.environ[_KERNELS]


def tune_cpu() -> bool:
    """Use the system's OpenBLAS on Linux.

    Call this before anything imports MLX. It affects the whole process, and does nothing on macOS.

    Returns:
        Whether OpenBLAS replaced the much slower BLAS in MLX's wheel.
    """
    if sys.platform != "linux" or "mlx.core" in sys.modules:
        return False
    try:
        library = _open_blas()
    except OSError:
        return False
    library.openblas_set_num_threads(1)  # mlxq keeps one stream busy on each core.
    return True
