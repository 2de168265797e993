"""The child process of `measuring`. It is given an architecture, and returns a footprint."""

import pickle

import mlx.core as mx

from mlxq.runtime.children import serve_parent

# Replacements for operations that cannot be traced. Each has the original's output shape and type.
_STAND_INS = {
    "contiguous": lambda x, *_, **__: mx.negative(x),
    "to_fp8": lambda x, **_: x.astype(mx.uint8),
    "from_fp8": lambda x, dtype=mx.bfloat16, **_: x.astype(dtype),
    "eval": lambda *_: None,
    "async_eval": lambda *_: None,
}


def _measure(request: bytes) -> bytes:
    for name, stand_in in _STAND_INS.items():
        setattr(mx, name, stand_in)
    # The libraries choose their kernels as they are imported, so this comes first.
    mx.metal.is_available = lambda: False
    mx.disable_compile()

    from mlxq.model.arch.library import mlx_lm
    from mlxq.model.memory.tracing import trace_footprint
    from mlxq.tensor.dtypes import FLOATS

    mlx_lm()
    architecture, dtype, kv_bits = pickle.loads(request)
    return pickle.dumps(trace_footprint(architecture, FLOATS[dtype], kv_bits))


if __name__ == "__main__":
    serve_parent(_measure)
