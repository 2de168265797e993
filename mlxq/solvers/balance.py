"""Moving a row's grids so that its errors cancel along the leading directions of its inputs.

A search that weighs each column alone leaves that to chance. Arrays are [..., groups, rows].
"""

import mlx.core as mx

from mlxq.tensor.dtypes import rounded_to
from mlxq.tensor.transposing import swapped_runs


def _solved(matrices: mx.array, targets: mx.array) -> mx.array:
    """For each row, a tiny positive definite system: [k, k, rows] and [k, rows]."""
    system = mx.concatenate([matrices, targets[:, None]], 1)
    for number, own in enumerate(mx.eye(len(system))[..., None]):
        pivot = system[number] / system[number, number]
        system = system - (system[:, number] - own)[:, None] * pivot
    return system[:, -1]


def balanced(
    weight: mx.array,
    codes: mx.array,
    scales: mx.array,
    biases: mx.array,
    importance: mx.array,
    directions: mx.array,
    top: int,
) -> tuple[mx.array, ...]:
    """New scales and biases for `codes` [rows, groups, size], which go up to `top`."""
    _, groups, size = codes.shape
    scales, biases = mx.contiguous(scales.T), mx.contiguous(biases.T)
    importance = importance / importance.mean()
    along, shares = directions * mx.sqrt(importance), importance.reshape(groups, 1, size)
    own = along.reshape(-1, groups, size).swapaxes(0, 1)
    by_group = swapped_runs(codes).astype(mx.float32)
    sums = mx.concatenate([own, shares], 1) @ by_group.swapaxes(1, 2)
    mass, of_bias = shares.sum(-1), own.sum(-1)
    middle = sums[:, -1] / mass
    # What stretching a grid about its middle does along each direction: [groups, k, rows].
    of_scale = sums[:, :-1] - of_bias[..., None] * middle[:, None]
    errors = (of_scale * scales[:, None]).sum(0) + of_bias.T @ (biases + scales * middle)
    errors = errors - along @ weight.astype(mx.float32).T
    # Codes spread over about a quarter of their range.
    stretches, shifts = of_scale / (mass[..., None] * (top / 4) ** 2), of_bias / mass
    matrices = (stretches[:, :, None] * of_scale[:, None]).sum(0)
    pulls = _solved(matrices + (mx.eye(len(along)) + shifts.T @ of_bias)[..., None], errors)
    new_scales = rounded_to(scales - (stretches * pulls).sum(1), weight.dtype)
    new_biases = rounded_to(biases - shifts @ pulls - (new_scales - scales) * middle, weight.dtype)
    # Rounding them can cost more than they gain.
    stretch = new_scales - scales
    shift = new_biases - biases + stretch * middle
    left = errors + (of_scale * stretch[:, None]).sum(0) + of_bias.T @ shift
    cost = mass.T @ (mx.square(stretch * (top / 4)) + mx.square(shift))
    gains = cost + mx.square(left).sum(0) < mx.square(errors).sum(0)
    pairs = (new_scales, scales), (new_biases, biases)
    return tuple(mx.contiguous(mx.where(gains, *pair).T) for pair in pairs)
