"""The table of quantized formats. Each format's reader turns stored tensors into decoded ones."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from mlxq.storage.formats.bitnet import BITNET, read_bitnet
from mlxq.storage.formats.bitsandbytes import BITSANDBYTES, read_bitsandbytes
from mlxq.storage.formats.fp4 import read_fp4
from mlxq.storage.formats.fp8 import read_fp8
from mlxq.storage.formats.gemma_qat import GEMMA_QAT, read_gemma_qat
from mlxq.storage.formats.mlx_checkpoint import MLX, read_mlx
from mlxq.storage.formats.packed import AUTOROUND, Tensors, read_packed
from mlxq.storage.formats.tensor_files import Entry


@dataclass(frozen=True)
class Stored:
    """A source's tensors as they are stored in its files.

    Attributes:
        format: A key of `READERS`.
        settings: The source's `quantization_config`.
        content: Returns the bytes of a tensor, even before the download.
        unpack_ternary: The architecture has no layer that takes BitNet's packed bytes.
    """

    format: str | None
    tensors: Tensors
    entries: Mapping[str, Entry]
    settings: dict[str, Any]
    content: Callable[[str], bytes]
    unpack_ternary: bool


def _floats(stored: Stored) -> Tensors:
    return read_fp8(stored.tensors, stored.entries, stored.settings, keep_codes=False)


def _by_layer(stored: Stored) -> Tensors:
    """Read a source whose layers may be integers, FP4 or FP8, depending on each layer's tensors."""
    tensors = read_fp4(stored.tensors, stored.entries)
    tensors = read_packed(stored.format or "", tensors, stored.settings)
    return read_fp8(tensors, stored.entries, stored.settings, keep_codes=True)


READERS: dict[str | None, Callable[[Stored], Tensors]] = {
    None: _floats,
    "AWQ": _by_layer,
    "GPTQ": _by_layer,
    AUTOROUND: _by_layer,
    "compressed-tensors": _by_layer,
    "MXFP4": _by_layer,
    "NVFP4": _by_layer,
    MLX: lambda x: read_mlx(x.tensors, x.settings),
    BITNET: lambda x: read_bitnet(x.tensors, x.settings, x.unpack_ternary),
    BITSANDBYTES: lambda x: read_bitsandbytes(x.tensors, x.entries, x.content),
    GEMMA_QAT: lambda x: read_gemma_qat(x.tensors, x.settings),
}
# The stock loaders fail on these formats, or mistake them for another.
MISREAD_BY_STOCK = ("GPTQ", AUTOROUND, BITNET, BITSANDBYTES, GEMMA_QAT)
