"""The principal directions of a layer's inputs, which per-column mean squares cannot capture.

They are found by randomized subspace iteration (Halko et al., 2009, arXiv:0909.4061) on inputs
whose columns are scaled to unit energy.
"""

import math
from collections.abc import Sequence

import mlx.core as mx

from mlxq.tensor.observers.moments import sample_weights

_COUNT = 4
_ROUNDS = 2
_MOST_SAMPLES = 512
# The energy outside these directions is weighted this much more, because other texts have other
# directions.
_CAUTION = 3.0
_LEAST_LEFT = 0.05


def _orthonormal(rows: mx.array) -> mx.array:
    done = rows[:0]
    for row in rows:
        rest = row - (done @ row) @ done
        done = mx.concatenate([done, rest[None] * mx.rsqrt(rest @ rest + 1e-30)])
    return done


def leading_directions(inputs: Sequence[mx.array], importance: mx.array) -> mx.array:
    """Return the directions D [k, width], such that an error e costs about |s|² + |D s|².

    Here s = e * sqrt(importance), and each of `inputs` is [samples, width].
    """
    stride = math.ceil(sum(map(len, inputs)) / _MOST_SAMPLES)
    x = mx.concatenate([each[::stride] for each in inputs])
    x = x * sample_weights(x) * mx.rsqrt(len(x) * importance)
    directions = mx.random.normal((_COUNT, len(importance)), key=mx.random.key(0))
    for _ in range(_ROUNDS + 1):
        directions = _orthonormal(directions @ x.T) @ x
    energy_left = mx.maximum(1 - mx.square(directions).sum() / len(importance), _LEAST_LEFT)
    return directions * mx.rsqrt(_CAUTION * energy_left)
