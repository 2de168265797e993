"""The only module that uses `mx.linalg`, whose factorisations run only on the CPU.

Results are evaluated here, so that no GPU work waits on the CPU.
"""

import mlx.core as mx

from mlxq.runtime.streams import evaluated


def upper_cholesky(matrix: mx.array) -> mx.array:
    """Return the upper triangular R with R Rᵀ = matrix. If there is none, the result is garbage."""
    with mx.stream(mx.cpu):
        lower = mx.linalg.cholesky(matrix[..., ::-1, ::-1])
        return evaluated(mx.contiguous(lower[..., ::-1, ::-1]))


def upper_inverse(matrix: mx.array) -> mx.array:
    return evaluated(mx.linalg.tri_inv(matrix, upper=True, stream=mx.cpu))


def leading_column_basis(matrix: mx.array, count: int) -> mx.array:
    """Return an orthonormal basis for the first `count` columns of the matrix."""
    columns = evaluated(mx.contiguous(matrix[:, :count]))
    return evaluated(mx.linalg.qr(columns, stream=mx.cpu)[0][:, :count])


def leading_singular_basis(matrix: mx.array, count: int) -> mx.array:
    """Return orthonormal columns that span the first `count` left singular vectors."""
    tall = matrix.shape[0] > matrix.shape[1]
    gram = evaluated(matrix.T @ matrix if tall else matrix @ matrix.T)
    vectors = evaluated(mx.linalg.eigh(gram, stream=mx.cpu)[1])[:, -count:]
    return leading_column_basis(matrix @ vectors if tall else vectors, count)
