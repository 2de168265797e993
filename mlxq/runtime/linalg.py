"""The one place for `mx.linalg`, whose factorisations run on the CPU only.

Results are evaluated here, so that no GPU work waits on the CPU.
"""

import mlx.core as mx

from mlxq.runtime.streams import evaluated


def upper_cholesky(matrix: mx.array) -> mx.array:
    """The upper triangular R with R Rᵀ = matrix. Without one, the result is not to be trusted."""
    with mx.stream(mx.cpu):
        return evaluated(mx.contiguous(mx.linalg.cholesky(matrix[::-1, ::-1])[::-1, ::-1]))


def upper_inverse(matrix: mx.array) -> mx.array:
    return evaluated(mx.linalg.tri_inv(matrix, upper=True, stream=mx.cpu))
