"""As much of Metal's way of computing as a CPU can show."""

import ctypes
import platform
import sys
from functools import cache

import mlx.core as mx
import pytest

from mlxq.runtime import streams

# The bits of x86's MXCSR that flush subnormal inputs and results to zero.
_FLUSH_TO_ZERO = 0x8040


@cache
def _flushing_stream():
    """A new stream's thread inherits the flags of the thread that starts it."""
    libm, state = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
    libm.fegetenv(state)
    flushing = type(state)(*state)
    flushing[7] |= _FLUSH_TO_ZERO
    libm.fesetenv(flushing)
    try:
        stream = mx.new_stream(mx.cpu)
        assert mx.divide(mx.array(2.0**-126), 2, stream=stream).item() == 0
    finally:
        libm.fesetenv(state)
    return stream


@pytest.fixture(params=["cpu", "gpu"], autouse=True)
def each_way_of_working(request, monkeypatch):
    """Runs a folder's tests twice. The GPU's way also flushes subnormal floats, as Metal does."""
    monkeypatch.setenv(streams.WAY, request.param)
    is_x86 = (sys.platform, platform.machine()) == ("linux", "x86_64")
    if request.param == "cpu" or streams.has_gpu() or not is_x86:
        yield
        return
    with mx.stream(_flushing_stream()):
        assert (mx.array(2.0**-126) / 2).item() == 0
        yield
