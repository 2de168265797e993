"""GPTQ on a wide matrix with few samples, without ever forming its whole Hessian.

For inputs X [samples, width], wanted output changes Y and a diagonal damping D, the loss of a
change Δ to the weight is |X Δᵀ - Y|² + tr(Δ D Δᵀ). Blocks of columns are rounded in turn. The later
columns L can still compensate for a block's error. That leaves the same kind of loss for the block,
with X and Y whitened by I + X_L D_L⁻¹ X_Lᵀ, a matrix that is only [samples, samples].
"""

import mlx.core as mx

from mlxq.methods.gptq.error_feedback import QUICK_EFFORT, error_feedback
from mlxq.methods.gptq.factoring import FactoredHessian, OrderedHessian
from mlxq.runtime.linalg import upper_cholesky, upper_inverse
from mlxq.runtime.streams import evaluated, product
from mlxq.tensor.quantized import QuantizedTensor, join_rows
from mlxq.tensor.scheme import Scheme

# A multiple of every group size.
_BLOCK_COLUMNS = 1024


def _solve_block(
    weight: mx.array, scheme: Scheme, x: mx.array, wanted: mx.array, damping: mx.array
) -> QuantizedTensor:
    hessian = product(x.T, x) + mx.diag(damping)
    ordered = OrderedHessian.of(hessian, None, product(x.T, wanted), scheme.group_size)
    factored = FactoredHessian.of(ordered)
    step = QUICK_EFFORT.most_rows(scheme) // 8
    runs = [
        error_feedback(weight[top : top + step], scheme, factored, top, QUICK_EFFORT)._evaluated()
        for top in range(0, len(weight), step)
    ]
    return join_rows(runs, weight.shape)


def solve_with_few_samples(
    weight: mx.array, scheme: Scheme, x: mx.array, wanted: mx.array, damping: mx.array
) -> QuantizedTensor:
    """Quantize a weight [rows, width] so that its outputs for `x` change by `wanted`.

    Args:
        x, wanted: [samples, width] and [samples, rows].
        damping: [width], the positive cost of changing each column.
    """
    width = weight.shape[1]
    blocks = [slice(x, x + _BLOCK_COLUMNS) for x in range(0, width, _BLOCK_COLUMNS)]

    def reach(block: slice) -> mx.array:
        """Return how cheaply these columns can change the samples' outputs."""
        return product(x[:, block] / damping[block], x[:, block].T)

    later = mx.eye(len(x))
    for block in blocks:
        later = evaluated(later + reach(block))
    parts = []
    for block in blocks:
        later = later - reach(block)
        whiten = upper_inverse(upper_cholesky(later))
        whitened = product(whiten, x[:, block]), product(whiten, wanted)
        parts.append(_solve_block(weight[:, block], scheme, *whitened, damping[block]))
        change = parts[-1].dequantize().astype(mx.float32) - weight[:, block].astype(mx.float32)
        wanted = evaluated(wanted - product(x[:, block], change.T))
    arrays = [part.to_mlx() for part in parts]
    joined = {name: mx.concatenate([part[name] for part in arrays], 1) for name in arrays[0]}
    return QuantizedTensor.from_mlx(scheme, **evaluated(joined))
