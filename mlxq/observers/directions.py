"""The few directions in which a layer's inputs vary together, which mean squares cannot show."""

from collections.abc import Sequence

import mlx.core as mx

from mlxq.observers.moments import sample_weights

_COUNT, _ROUNDS, _MOST_SAMPLES = 4, 2, 512
# What they leave of the inputs' energy counts this many times, since another text has others.
_CAUTION, _LEAST_LEFT = 3.0, 0.05


def _orthonormal(rows: mx.array) -> mx.array:
    done = rows[:0]
    for row in rows:
        rest = row - (done @ row) @ done
        done = mx.concatenate([done, rest[None] * mx.rsqrt(rest @ rest + 1e-30)])
    return done


def leading_directions(inputs: Sequence[mx.array], importance: mx.array) -> mx.array:
    """The rows D by which errors e cost about |s|² + |D s|², where s = e * sqrt(importance)."""
    stride = -(-sum(map(len, inputs)) // _MOST_SAMPLES)
    x = mx.concatenate([each[::stride] for each in inputs])
    x = x * sample_weights(x) * mx.rsqrt(len(x) * importance)
    found = mx.random.normal((_COUNT, len(importance)), key=mx.random.key(0))
    for _ in range(_ROUNDS + 1):
        found = _orthonormal(found @ x.T) @ x
    left = mx.maximum(1 - mx.square(found).sum() / len(importance), _LEAST_LEFT)
    return found * mx.rsqrt(_CAUTION * left)
