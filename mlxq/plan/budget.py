"""A plan that fills a size: `--target-bpw` and `--max-size`."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mlxq.plan.plan import LayerPlan, Plan
from mlxq.runtime import OptionError
from mlxq.tensor.scheme import BITS, GROUP_SIZES, Scheme

_SHORTFALL, _STATES = 0.01, 4096
_REASON = "the size budget"
_SIZE = re.compile(r"(\d{1,15}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?b?")
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_size(size: str | int) -> int:
    """Bytes from `5GB` (powers of 1000), `4.5 GiB` (powers of 1024) or a bare count."""
    match = _SIZE.fullmatch(str(size).strip().lower())
    if not match or not float(match[1]):
        raise OptionError(f"--max-size {size!r} is not a size such as 5GB, 700MB or 4.5GiB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2] or ""])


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


def _candidate_schemes(width: int, group_size: int | None) -> list[Scheme]:
    """All that fit the width. A `group_size` that the user gave is kept."""
    groups = [group_size] if group_size else [g for g in GROUP_SIZES if width % g == 0]
    return [Scheme.for_mlx(bits, group) for bits in BITS for group in groups]


@dataclass
class Budget:
    """`plan` has the fixed layers, and `size` gives the bytes that count for a plan.

    A budget that `may_fall_short` takes the best plan that fits, where none fills it.
    """

    plan: Plan
    free: list[str]
    size: Callable[[Plan], int]
    max_size: str | int | None
    target_bpw: float | None
    group_size: int | None
    may_fall_short: bool = False

    def __post_init__(self) -> None:
        layers, schemes = self.plan.layers, self.plan.quantized
        groups = {path: self.group_size and schemes[path].group_size for path in self.free}
        self.candidates = {p: _candidate_schemes(layers[p].shape[-1], g) for p, g in groups.items()}
        by_weight = math.floor((self.target_bpw or 0) * self.plan.parameters / 8)
        self.limit = parse_size(self.max_size) if self.max_size else by_weight

    def _nbytes(self, path: str, scheme: Scheme) -> int:
        return replace(self.plan.layers[path], scheme=scheme).nbytes(self.plan.dtype_of(path))

    def with_schemes(self, schemes: Mapping[str, Scheme | None]) -> Plan:
        layers = self.plan.layers
        chosen = {p: LayerPlan(layers[p].shape, scheme, _REASON) for p, scheme in schemes.items()}
        return replace(self.plan, layers=layers | chosen).with_commonest_default()

    def _extreme(self, pick: Callable[..., Scheme]) -> Plan:
        picks = {p: pick(own, key=partial(self._nbytes, p)) for p, own in self.candidates.items()}
        return self.with_schemes(picks)

    def _refusal(self, why: str) -> OptionError:
        least, most = self.least, self.most
        if self.max_size:
            asked = f"--max-size {self.max_size}"
            span = f"{math.ceil(least / 1e3) / 1e3}MB to {math.ceil(most / 1e3) / 1e3}MB"
        else:
            asked = f"--target-bpw {self.target_bpw}"
            ends = (math.ceil(8e3 * size / self.plan.parameters) / 1e3 for size in (least, most))
            span = " to ".join(map(str, ends))
        return OptionError(f"{asked} cannot be met{why}: this model can take from {span}")

    @property
    def least(self) -> int:
        return self.size(self._extreme(min))

    @property
    def most(self) -> int:
        return self.size(self._extreme(max))

    def check(self) -> None:
        least, most = self.least, self.most
        if self.limit < least or (not self.max_size and self.limit > most / (1 - _SHORTFALL)):
            raise self._refusal("")

    def best_if_it_fits(self) -> Plan | None:
        best = self._extreme(max)
        return best if self.size(best) <= self.limit else None

    def choices(
        self, losses_of: Callable[[str, list[Scheme]], list[float]]
    ) -> dict[str, list[Choice]]:
        return {
            path: [
                Choice(scheme, self._nbytes(path, scheme), loss)
                for scheme, loss in zip(schemes, losses_of(path, schemes), strict=True)
            ]
            for path, schemes in self.candidates.items()
        }

    def guessed_choices(self) -> dict[str, list[Choice]]:
        """Where nothing is measured, every weight counts alike."""
        return {
            path: [Choice(s, n := self._nbytes(path, s), n / s.bits / 4**s.bits) for s in schemes]
            for path, schemes in self.candidates.items()
        }

    def fill(self, choices: Mapping[str, list[Choice]]) -> dict[str, Scheme]:
        def overhead(schemes: Mapping[str, Scheme]) -> int:
            layers = sum(self._nbytes(path, schemes[path]) for path in choices)
            return self.size(self.with_schemes(schemes)) - layers

        # Headers and config depend a little on the plan, so its size is known only afterwards.
        fixed = overhead(self._extreme(min).quantized)
        for shortfall in (*[_SHORTFALL / 2] * 3, *[_SHORTFALL] * 5, *[1] * 3 * self.may_fall_short):
            least = math.ceil(self.limit * (1 - shortfall))
            if chosen := allocate(choices, least - fixed, self.limit - fixed):
                schemes = {path: choice.scheme for path, choice in chosen.items()}
                if least <= self.size(self.with_schemes(schemes)) <= self.limit:
                    return schemes
                fixed = overhead(schemes)
        if self.may_fall_short:
            return {path: self._extreme(min).quantized[path] for path in choices}
        raise self._refusal(" within 1%, as the layers are too few; try a size nearby")
