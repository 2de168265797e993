"""Adjusting a row's grids so that its errors cancel along its inputs' principal directions.

The range search treats each column separately, as if the inputs were uncorrelated. Here the Hessian
is approximated by that diagonal plus k principal directions D (observers/directions.py). With the
codes fixed, each group's grid may be shifted, and stretched about its middle. For one row with
errors e, we minimise

    the weighted size of those moves  +  |D (e + moves)|²,

By the Woodbury identity, this is one k x k linear system per row. It is not from a paper.
"""

import mlx.core as mx

from mlxq.tensor.dtypes import rounded_to
from mlxq.tensor.transposing import swapped_runs


def _solve_each_row(matrices: mx.array, targets: mx.array) -> mx.array:
    """Solve positive definite systems, [k, k, rows] and [k, rows], by Gauss-Jordan elimination."""
    system = mx.concatenate([matrices, targets[:, None]], 1)
    for number, unit in enumerate(mx.eye(len(system))[..., None]):
        pivot = system[number] / system[number, number]
        system = system - (system[:, number] - unit)[:, None] * pivot
    return system[:, -1]


def balanced(
    weight: mx.array,
    codes: mx.array,
    scales: mx.array,
    biases: mx.array,
    importance: mx.array,
    directions: mx.array,
    top: int,
) -> tuple[mx.array, mx.array]:
    """Return new scales and biases, each [rows, groups]. A row that would not improve is unchanged.

    Args:
        weight: [rows, width].
        codes: [rows, groups, group size], from 0 to `top`.
        scales, biases: [rows, groups].
        importance: [width], the diagonal of the Hessian.
        directions: [k, width].
    """
    _, groups, size = codes.shape
    scales = mx.contiguous(scales.T)  # [groups, rows]
    biases = mx.contiguous(biases.T)
    importance = importance / importance.mean()
    directions = directions * mx.sqrt(importance)
    group_importance = importance.reshape(groups, 1, size)
    group_directions = directions.reshape(-1, groups, size).swapaxes(0, 1)  # [groups, k, size]

    # One product gives both the codes' projection on each direction and their weighted sum.
    group_codes = swapped_runs(codes).astype(mx.float32)
    sums = mx.concatenate([group_directions, group_importance], 1) @ group_codes.swapaxes(1, 2)
    mass = group_importance.sum(-1)  # [groups, 1]
    middle = sums[:, -1] / mass  # [groups, rows], the mean code

    # The effect along each direction of shifting a grid, and of stretching it about its middle.
    shift_effect = group_directions.sum(-1)  # [groups, k]
    stretch_effect = sums[:, :-1] - shift_effect[..., None] * middle[:, None]  # [groups, k, rows]
    errors = (stretch_effect * scales[:, None]).sum(0) + shift_effect.T @ (biases + scales * middle)
    errors = errors - directions @ weight.astype(mx.float32).T  # [k, rows]

    # Divide each effect by its cost. The codes' standard deviation is about a quarter of their
    # range.
    stretches = stretch_effect / (mass[..., None] * (top / 4) ** 2)
    shifts = shift_effect / mass
    matrices = (stretches[:, :, None] * stretch_effect[:, None]).sum(0)
    matrices = matrices + (mx.eye(len(directions)) + shifts.T @ shift_effect)[..., None]
    multipliers = _solve_each_row(matrices, errors)
    new_scales = rounded_to(scales - (stretches * multipliers).sum(1), weight.dtype)
    new_biases = biases - shifts @ multipliers - (new_scales - scales) * middle
    new_biases = rounded_to(new_biases, weight.dtype)

    # Rounding the new scales and biases can add more error than the adjustment removes.
    stretch = new_scales - scales
    shift = new_biases - biases + stretch * middle
    new_errors = errors + (stretch_effect * stretch[:, None]).sum(0) + shift_effect.T @ shift
    cost = mass.T @ (mx.square(stretch * (top / 4)) + mx.square(shift))
    gains = cost + mx.square(new_errors).sum(0) < mx.square(errors).sum(0)
    scales = mx.where(gains, new_scales, scales)
    biases = mx.where(gains, new_biases, biases)
    return mx.contiguous(scales.T), mx.contiguous(biases.T)
