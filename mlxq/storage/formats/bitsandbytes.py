"""bitsandbytes' NF4 and FP4 (Dettmers et al., 2023, arXiv:2305.14314).

A weight is a flat array of 4-bit indices into a table of 16 values, with the first index in the
high half of each byte. Each block of indices has a scale. Nested scales are themselves stored as
8-bit indices in the same way.
"""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.runtime import SourceError, blaming
from mlxq.runtime.streams import evaluated
from mlxq.storage.formats.tensor_files import Entry
from mlxq.tensor.dtypes import FLOATS
from mlxq.tensor.lazy import Encoding, LazyTensor, RowReader
from mlxq.tensor.names import kind_of

BITSANDBYTES = "bitsandbytes"
# The JSON that describes a weight is named: the weight's name, this infix, and the weight's kind.
_STATE = ".quant_state.bitsandbytes__"


def _flat(tensor: LazyTensor) -> mx.array:
    return tensor.read().flatten()


def _block_scales(parts: Mapping[str, LazyTensor], state: dict[str, Any]) -> mx.array:
    stored = _flat(parts["absmax"])
    if "nested_absmax" not in parts:
        return stored.astype(mx.float32)
    outer = mx.repeat(_flat(parts["nested_absmax"]), state["nested_blocksize"])[: len(stored)]
    return _flat(parts["nested_quant_map"])[stored] * outer + state["nested_offset"]


def _weight(
    packed: Entry,
    parts: Mapping[str, LazyTensor],
    state: dict[str, Any],
    own_state: Callable[[], dict[str, Any]],
) -> LazyTensor:
    shape = tuple(state["shape"])
    size = math.prod(shape)
    block = state["blocksize"]
    fits = packed.nbytes == math.ceil(size / 2) and parts["absmax"].size == math.ceil(size / block)
    is_nested = parts["absmax"].dtype == mx.uint8
    if not fits or parts["quant_map"].size != 16 or is_nested != ("nested_absmax" in parts):
        raise ValueError("its tensors do not fit its quant_state")
    # The bytes may be stored under any type.
    read_bytes = replace(packed, dtype="U8", shape=(packed.nbytes, 1)).lazy().open()
    dtype = FLOATS[state["dtype"]]

    def open_() -> RowReader:
        table, scales = evaluated((_flat(parts["quant_map"]), _block_scales(parts, own_state())))

        def read(start: int, stop: int) -> mx.array:
            first = start * shape[-1]
            last = stop * shape[-1]
            pairs = read_bytes(first // 2, math.ceil(last / 2))
            codes = mx.concatenate([pairs >> 4, pairs & 15], 1).flatten()[first % 2 :]
            spread = mx.repeat(scales[first // block : math.ceil(last / block)], block)
            values = table[codes[: last - first]] * spread[first % block :][: last - first]
            return values.reshape(stop - start, -1).astype(dtype)

        return read

    kind = str(state["quant_type"]).upper()
    encoding = Encoding(kind, 4, block, obstacle=f"the 16 values of {kind} are not evenly spaced")
    return LazyTensor(shape, dtype, open_, encoding)


def _own_state(name: str, stored: LazyTensor, typical: dict[str, Any]) -> dict[str, Any]:
    with blaming(SourceError, f"{name} is not a valid {BITSANDBYTES} weight"):
        text = np.array(stored.read())
        # Before the download, every tensor reads as zeros.
        state = json.loads(text.tobytes()) if text.any() else typical
        if state | {"nested_offset": 0} != typical | {"nested_offset": 0}:
            raise ValueError("its quant_state differs from those of the weights like it")
        return state


def read_bitsandbytes(
    tensors: dict[str, LazyTensor], entries: Mapping[str, Entry], content: Callable[[str], bytes]
) -> dict[str, LazyTensor]:
    """Decode each weight that has a `quant_state`.

    Weights of one kind and size differ only in an offset. So planning reads one state for all of
    them, instead of making a request to the Hub for each.
    """
    result = dict(tensors)
    typical: dict[object, dict[str, Any]] = {}
    for state_name in [name for name in tensors if _STATE in name]:
        name = state_name.partition(_STATE)[0]
        stored = result.pop(state_name)
        keys = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
        parts = {key: result.pop(f"{name}.{key}") for key in keys if f"{name}.{key}" in result}
        try:
            kind = kind_of(state_name), entries[name].nbytes, *(x.size for x in parts.values())
            if kind not in typical:
                typical[kind] = json.loads(content(state_name))
            own_state = partial(_own_state, name, stored, typical[kind])
            result[name] = _weight(entries[name], parts, typical[kind], own_state)
        except (ValueError, LookupError, TypeError, ZeroDivisionError) as error:
            raise SourceError(f"{name} is not a valid {BITSANDBYTES} weight: {error!r}") from None
    return result
