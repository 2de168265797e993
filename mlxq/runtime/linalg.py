"""The one place for `mx.linalg`, whose factorisations run on the CPU only."""

import mlx.core as mx


def inverse_cholesky(matrix: mx.array) -> mx.array:
    """The upper triangular U with UᵀU = matrix⁻¹, without ever forming the inverse."""
    lower = mx.linalg.cholesky(matrix[::-1, ::-1], stream=mx.cpu)
    upper = mx.linalg.tri_inv(lower, stream=mx.cpu)[::-1, ::-1]
    # Evaluated here so that no GPU work waits on the CPU.
    upper = mx.contiguous(upper, stream=mx.cpu)
    mx.eval(upper)
    return upper
