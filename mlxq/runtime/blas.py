"""The choice of BLAS on Linux. It must be made before MLX loads, so nothing here imports MLX."""

import ctypes
import sys


def use_fast_blas() -> bool:
    """Put the system's OpenBLAS in place of the far slower BLAS in MLX's Linux wheel.

    Call this before anything imports MLX. Returns whether OpenBLAS was loaded in time; on macOS
    there is nothing to replace. mlxq keeps one stream busy per core, so OpenBLAS gets one thread.
    """
    if sys.platform != "linux" or "mlx.core" in sys.modules:
        return False
    try:
        library = ctypes.CDLL("libopenblas.so.0", mode=ctypes.RTLD_GLOBAL)
    except OSError:
        return False
    library.openblas_set_num_threads(1)
    return True
