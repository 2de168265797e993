"""What `tune_cpu` does to a whole process: subprocesses."""

import ctypes.util
import sys
from pathlib import Path

import pytest

from tests.support.commands import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
needs_avx_512 = pytest.mark.skipif(
    sys.platform != "linux"
    or not ctypes.util.find_library("openblas")
    or "avx512bw" not in Path("/proc/cpuinfo").read_text(),
    reason="needs Linux, OpenBLAS and AVX-512",
)
KERNELS = """
import ctypes, os, mlxq
assert mlxq.tune_cpu()
name = ctypes.CDLL("libopenblas.so.0").openblas_get_corename
name.restype = ctypes.c_char_p
print(name().decode(), os.environ.get("OPENBLAS_CORETYPE"))
"""


@needs_avx_512
def test_avx_512_is_used_and_the_environment_left_as_it_was(monkeypatch):
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)
    assert python("-c", KERNELS).stdout.split() == ["SkylakeX", "None"]


@needs_avx_512
def test_the_users_choice_of_kernels_stands():
    done = python("-c", KERNELS, env={"OPENBLAS_CORETYPE": "Haswell"})
    assert done.stdout.split() == ["Haswell", "Haswell"]
