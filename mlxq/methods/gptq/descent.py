"""Coordinate descent after error feedback, alternating between the grids and the codes.

Weights and codes are [matrices, columns, rows], and scales and biases [matrices, groups, rows].
"""

from dataclasses import dataclass

import mlx.core as mx

from mlxq.methods.gptq.factoring import diagonal, diagonal_blocks
from mlxq.methods.gptq.scale_search import GridFit, Refit
from mlxq.methods.gptq.sweep import sweep
from mlxq.runtime.streams import launched, product
from mlxq.tensor.scheme import Scheme
from mlxq.tensor.solvers.search import half_step_codes, reciprocal

# Few codes change in a descent, so a few rounds settle a whole block of columns.
_BLOCK = 128
_ROUNDS = 5


def downhill(hessian: mx.array, errors: mx.array, pull: mx.array | None) -> mx.array:
    """Return minus half of the loss's gradient. `errors` are the weights minus their values."""
    gradient = product(hessian, errors)
    return gradient if pull is None else gradient + pull


@mx.compile
def _best_change(
    gradient: mx.array, slopes: mx.array, codes: mx.array, scales: mx.array, half_top: mx.array
) -> mx.array:
    """Return the change that moves each value to its best code, with all other values fixed."""
    return (half_step_codes(0.5 * codes + gradient * slopes, half_top) - codes) * scales


@dataclass
class Descent:
    """Rows in an affine scheme, whose scales and biases are stored as `dtype`."""

    weights: mx.array
    pull: mx.array | None
    hessian: mx.array
    scheme: Scheme
    dtype: mx.Dtype
    codes: mx.array
    scales: mx.array
    biases: mx.array

    def _grouped(self, x: mx.array) -> mx.array:
        return mx.unflatten(x, 1, (-1, self.scheme.group_size))

    def _gradient(self) -> mx.array:
        values = self._grouped(self.codes) * self.scales[:, :, None] + self.biases[:, :, None]
        return downhill(self.hessian, self.weights - values.flatten(1, 2), self.pull)

    def choose_codes(self) -> None:
        """Give each column in turn its best code, with all the others fixed."""
        top = 2**self.scheme.bits - 1
        half_top = mx.array(top / 2)
        scales, inverse_scales = (
            mx.repeat(x, self.scheme.group_size, 1) for x in (self.scales, reciprocal(self.scales))
        )
        slopes = 0.5 / diagonal(self.hessian)[..., None] * inverse_scales
        is_earlier = mx.tri(_BLOCK, _BLOCK, -1)

        def improve_block(columns: slice, gradient: mx.array) -> list[mx.array]:
            size = gradient.shape[1]
            block = self.hessian[:, columns, columns]
            grid = slopes[:, columns], self.codes[:, columns], scales[:, columns], half_top
            change = _best_change(gradient, *grid)
            earlier = block * is_earlier[:size, :size]
            for _ in range(_ROUNDS - 1):  # Each round makes at least one more column final.
                change = _best_change(mx.addmm(gradient, earlier, change, alpha=-1.0), *grid)
            gains = (change * mx.addmm(gradient, block, change, alpha=-0.5)).sum(1, keepdims=True)
            return [change * (gains > 0)]

        changes = sweep(self._gradient(), self.hessian, improve_block, _BLOCK)
        self.codes = launched(mx.clip(self.codes + (changes * inverse_scales).round(), 0, top))

    def refit_grids(self) -> None:
        """Give each group in turn its best scale and bias, with all the codes fixed."""
        size = self.scheme.group_size
        blocks = diagonal_blocks(self.hessian, size)
        weighted = blocks @ self._grouped(self.codes)
        products = (self._grouped(self.codes) * weighted).sum(2), weighted.sum(2)
        fixed = launched([*products, blocks.sum((2, 3))[..., None]])
        del blocks, weighted
        refits: list[Refit] = []

        def refit_group(columns: slice, gradient: mx.array) -> list[mx.array]:
            group = slice(columns.start // size, columns.stop // size)
            codes = self.codes[:, columns]
            moving = [terms.sum(1, keepdims=True) for terms in (codes * gradient, gradient)]
            fit = GridFit(*[sums[:, group] for sums in fixed], *moving)
            refits.append(fit.refitted(self.scales[:, group], self.biases[:, group], self.dtype))
            return [codes * refits[-1].scale + refits[-1].bias]

        sweep(self._gradient(), self.hessian, refit_group, size)
        self.scales = launched(self.scales + mx.concatenate([x.scale for x in refits], 1))
        self.biases = launched(self.biases + mx.concatenate([x.bias for x in refits], 1))
