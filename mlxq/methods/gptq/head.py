"""GPTQ on the output head only, which is cheap enough for the default method.

In a small model the head is a tenth of the weights or more, and rounding it may cause half of the
loss. It is one matrix with one Hessian, and no later layer depends on it. Its rows are solved in
runs as they are read, so memory does not grow with the vocabulary.
"""

from collections.abc import Iterator
from dataclasses import replace

import mlx.core as mx

from mlxq.methods.gptq.error_feedback import QUICK_EFFORT, error_feedback
from mlxq.methods.gptq.factoring import FactoredHessian, OrderedHessian
from mlxq.methods.method import Problem, QuantizedRows, by_rows
from mlxq.runtime.streams import chunk_elements, paced
from mlxq.tensor.observers.hessian import LOOKUP_DAMPING, Hessian
from mlxq.tensor.quantized import QuantizedTensor

# Each column costs a few operations however many rows there are, so use longer runs than a search
# does.
_CHUNKS_IN_A_RUN = 4


def factored(hessian: Hessian, group_size: int) -> FactoredHessian:
    """Damp and factor a head's Hessian, which may have fewer samples than columns.

    Other texts have hidden states in directions that the samples missed. So the fewer samples there
    are, the more weight an error gets in every direction.
    """
    columns_per_sample = hessian.width / max(hessian.count, 1)
    damped = paced(hessian.damped(evenly=max(LOOKUP_DAMPING, min(columns_per_sample, 4))))
    return FactoredHessian.of(OrderedHessian.of(*damped, group_size))


def solve_head(problem: Problem, path: str) -> Iterator[QuantizedRows]:
    """Yield the rows of the head at `path`, whose Hessian is among the problem's statistics."""
    scheme = problem.schemes[path]
    hessian = factored(problem.statistics.hessians[path], scheme.group_size)

    def solve(path: str, start: int, rows: mx.array) -> QuantizedTensor:
        return error_feedback(rows, scheme, hessian, start, QUICK_EFFORT)

    head_alone = replace(problem, schemes={path: scheme})
    most_weights = QUICK_EFFORT.most_rows(scheme) * problem.weights[path].width
    return by_rows(head_alone, solve, min(_CHUNKS_IN_A_RUN * chunk_elements(), most_weights))
