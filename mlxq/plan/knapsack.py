"""The scheme for each layer that loses least within a size."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mlxq.tensor.scheme import Scheme

_STATES = 4096


@dataclass(frozen=True)
class Choice:
    scheme: Scheme
    nbytes: int
    loss: float


def allocate(
    choices: Mapping[str, list[Choice]], least: int, most: int
) -> dict[str, Choice] | None:
    """The choices of least total loss whose bytes sum to between `least` and `most`, if any do.

    A knapsack by dynamic programming. Sums stay exact; of those close together, the best goes on.
    """
    floor = sum(min(choice.nbytes for choice in own) for own in choices.values())
    if floor > most:
        return None
    unit = max(1, min((most - floor) // _STATES, (most - least) // 8))
    sizes, losses, steps = np.zeros(1, np.int64), np.zeros(1), []
    for own in choices.values():
        extra = np.array([choice.nbytes for choice in own])
        sizes = np.add.outer(sizes, extra - extra.min()).ravel()
        losses = np.add.outer(losses, [choice.loss for choice in own]).ravel()
        fitting = np.flatnonzero(sizes <= most - floor)
        ranked = fitting[np.argsort(losses[fitting], kind="stable")]
        kept = ranked[np.unique(sizes[ranked] // unit, return_index=True)[1]]
        sizes, losses = sizes[kept], losses[kept]
        steps.append(kept)
    large_enough = np.flatnonzero(sizes >= least - floor)
    if not len(large_enough):
        return None
    state, chosen = large_enough[losses[large_enough].argmin()], {}
    for (path, own), kept in zip(reversed(list(choices.items())), reversed(steps), strict=True):
        state, number = divmod(kept[state], len(own))
        chosen[path] = own[number]
    return chosen
