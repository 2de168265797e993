"""Preparing the weights that an adapter has changed, so that a conversion keeps a small update."""

from collections.abc import Iterable, Mapping
from enum import Enum, auto
from zlib import crc32

from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.solvers.stochastic import with_update_in_codes, with_update_in_floats


class UpdateRounding(Enum):
    """What the merged weights are rounded to, stochastically, before anything else rounds them."""

    # They stay exact, in float32.
    NONE = auto()
    # A float base's 16-bit type, which every method casts its input to.
    FLOATS = auto()
    # The same and, for a quantized base, its own grids.
    CODES = auto()


def rounded_updates(
    base: Mapping[str, LazyTensor],
    merged: Mapping[str, LazyTensor],
    changed: Iterable[str],
    rounding: UpdateRounding,
) -> dict[str, LazyTensor]:
    """Return those of the `changed` tensors that `rounding` applies to."""
    result = {}
    for name in changed:
        if name not in base or base[name].shape != merged[name].shape:
            continue
        encoding = base[name].encoding
        seed = crc32(name.encode())
        if not encoding and base[name].dtype.size == 2:
            result[name] = with_update_in_floats(base[name], merged[name], seed)
        is_affine = encoding and encoding.read and encoding.scheme and encoding.scheme.is_integer
        if is_affine and rounding == UpdateRounding.CODES:
            result[name] = with_update_in_codes(base[name], merged[name], seed)
    return result
