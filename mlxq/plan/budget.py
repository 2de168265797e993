"""A plan that fills a size: `--target-bpw` and `--max-size`."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from mlxq.plan.plan import LayerPlan, Plan
from mlxq.plan.planner import scheme_of_source
from mlxq.runtime import OptionError
from mlxq.tensor.lazy import Encoding
from mlxq.tensor.scheme import BITS, GROUP_SIZES, Scheme

_SHORTFALL = 0.01
_STATES = 4096
_REASON = "the size budget"
# With this few free layers, the gaps between possible sizes may exceed the allowed shortfall.
_FEW_LAYERS = 32
# The report and the card quote the requested size, so a longer number takes more space.
_BYTES_OF_THE_FLAG = 50
_SIZE = re.compile(r"(\d{1,15}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?b?")
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_size(size: str | float) -> int:
    """Read `5GB` (powers of 1000), `4.5 GiB` (powers of 1024) or a bare count of bytes."""
    match = _SIZE.fullmatch(str(size).strip().lower())
    if not match or not float(match[1]):
        raise OptionError(f"--max-size {size!r} is not a size such as 5GB, 700MB or 4.5GiB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2] or ""])


@dataclass(frozen=True)
class Choice:
    """A scheme that a layer could get, with its size and its predicted loss."""

    scheme: Scheme
    nbytes: int
    loss: float


def allocate(
    choices: Mapping[str, list[Choice]], least: int, most: int
) -> dict[str, Choice] | None:
    """Choose a scheme per layer to minimise the loss, with total bytes from `least` to `most`.

    This is a multiple-choice knapsack problem, solved by dynamic programming over the layers. Byte
    totals are exact. Among states with similar totals, only the best is kept.

    Returns:
        The choice for each layer, or None if no combination has a size in the range.
    """
    floor = sum(min(choice.nbytes for choice in options) for options in choices.values())
    if floor > most:
        return None
    unit = max(1, min((most - floor) // _STATES, (most - least) // 8))
    sizes = np.zeros(1, np.int64)
    losses = np.zeros(1)
    steps = []
    for options in choices.values():
        extra = np.array([choice.nbytes for choice in options])
        sizes = np.add.outer(sizes, extra - extra.min()).ravel()
        losses = np.add.outer(losses, [choice.loss for choice in options]).ravel()
        fitting = np.flatnonzero(sizes <= most - floor)
        ranked = fitting[np.argsort(losses[fitting], kind="stable")]
        kept = ranked[np.unique(sizes[ranked] // unit, return_index=True)[1]]
        sizes = sizes[kept]
        losses = losses[kept]
        steps.append(kept)
    large_enough = np.flatnonzero(sizes >= least - floor)
    if not len(large_enough):
        return None
    state = large_enough[losses[large_enough].argmin()]
    chosen = {}
    for (path, options), kept in zip(reversed(list(choices.items())), reversed(steps), strict=True):
        state, number = divmod(kept[state], len(options))
        chosen[path] = options[number]
    return chosen


@dataclass
class Budget:
    """A size budget. `plan` has the fixed layers, and `size` gives the bytes that a plan counts.

    With `may_fall_short`, the best plan that fits is accepted even if none fills the budget.
    `encodings` has the layers that are already quantized in the source. They never get more bits,
    because that would recover nothing. If the schemes are `settled`, nothing has to be measured.
    """

    plan: Plan
    free: list[str]
    size: Callable[[Plan], int]
    max_size: str | float | None
    target_bpw: float | None
    group_size: int | None
    encodings: Mapping[str, Encoding] = field(default_factory=dict)
    may_fall_short: bool = False
    settled: Mapping[str, Scheme] | None = None

    def __post_init__(self) -> None:
        schemes = self.plan.quantized
        self.candidates = {path: self._candidates(path, schemes[path]) for path in self.free}
        by_weight = math.floor((self.target_bpw or 0) * self.plan.parameters / 8)
        self.limit = parse_size(self.max_size) if self.max_size else by_weight

    def _nbytes(self, path: str, scheme: Scheme) -> int:
        return replace(self.plan.layers[path], scheme=scheme).nbytes(self.plan.dtype_of(path))

    def _candidates(self, path: str, planned: Scheme) -> list[Scheme]:
        """List the schemes that fit a layer's width. A group size that the user gave is kept."""
        fitting = [group for group in GROUP_SIZES if self.plan.layers[path].shape[-1] % group == 0]
        groups = [planned.group_size] if self.group_size else fitting
        schemes = [Scheme.for_mlx(bits, group) for bits in BITS for group in groups]
        if path not in self.encodings:
            return schemes
        source_scheme = scheme_of_source(self.encodings[path])
        nbytes = partial(self._nbytes, path)
        if source_scheme.group_size in groups:
            return [
                *(scheme for scheme in schemes if nbytes(scheme) < nbytes(source_scheme)),
                source_scheme,
            ]
        no_larger = [scheme for scheme in schemes if nbytes(scheme) <= nbytes(source_scheme)]
        return no_larger or [min(schemes, key=nbytes)]

    def _keeps_codes(self, path: str, scheme: Scheme | None) -> bool:
        encoding = self.encodings.get(path)
        return bool(scheme and encoding and encoding.scheme == scheme)

    def with_schemes(self, schemes: Mapping[str, Scheme | None]) -> Plan:
        layers = dict(self.plan.layers)
        for path, scheme in schemes.items():
            keeps_codes = self._keeps_codes(path, scheme)
            layers[path] = LayerPlan(layers[path].shape, scheme, _REASON, keeps_codes)
        return replace(self.plan, layers=layers).with_commonest_default()

    def _extreme(self, pick: Callable[..., Scheme]) -> Plan:
        picks = {
            p: pick(schemes, key=partial(self._nbytes, p)) for p, schemes in self.candidates.items()
        }
        return self.with_schemes(picks)

    def _refusal(self, why: str) -> OptionError:
        least = self.least
        most = self.most
        if self.max_size:
            asked = f"--max-size {self.max_size}"
            least += _BYTES_OF_THE_FLAG
            span = f"{math.ceil(least / 1e3) / 1e3}MB to {math.ceil(most / 1e3) / 1e3}MB"
        else:
            asked = f"--target-bpw {self.target_bpw}"
            ends = (math.ceil(8e3 * size / self.plan.parameters) / 1e3 for size in (least, most))
            span = " to ".join(map(str, ends))
        if self.encodings:
            span += ", because more bits than the source has would recover nothing"
        return OptionError(f"{asked} cannot be met{why}: this model can take from {span}")

    @property
    def least(self) -> int:
        return self.size(self._extreme(min))

    @property
    def most(self) -> int:
        return self.size(self._extreme(max))

    def closest_to(self, scheme: Scheme) -> dict[str, Scheme]:
        """Return each free layer's choice that is closest to this scheme."""

        def distance(other: Scheme) -> tuple[int, int]:
            return abs(other.bits - scheme.bits), abs(other.group_size - scheme.group_size)

        return {path: min(schemes, key=distance) for path, schemes in self.candidates.items()}

    def check(self) -> None:
        """Refuse a size that no plan can meet, before anything is measured."""
        least = self.least
        most = self.most
        if self.limit < least or (not self.max_size and self.limit > most / (1 - _SHORTFALL)):
            raise self._refusal("")
        if len(self.free) <= _FEW_LAYERS and self.limit < most and not self.settled:
            self.fill(self.guessed_choices())

    def best_if_it_fits(self) -> Plan | None:
        best = self._extreme(max)
        return best if self.size(best) <= self.limit else None

    def choices(
        self, losses_of: Callable[[str, list[Scheme]], list[float]]
    ) -> dict[str, list[Choice]]:
        """List each layer's choices.

        `losses_of` returns the loss of rounding a layer to each scheme.
        """
        choices = {}
        for path, schemes in self.candidates.items():
            rounded = [scheme for scheme in schemes if not self._keeps_codes(path, scheme)]
            losses = dict(zip(rounded, losses_of(path, rounded), strict=True))
            choices[path] = [Choice(s, self._nbytes(path, s), losses.get(s, 0)) for s in schemes]
        return choices

    def guessed_choices(self) -> dict[str, list[Choice]]:
        """List each layer's choices without measuring, treating all weights as equal."""
        return self.choices(
            lambda path, schemes: [self._nbytes(path, s) / s.bits / 4**s.bits for s in schemes]
        )

    def fill(self, choices: Mapping[str, list[Choice]]) -> dict[str, Scheme]:
        """Choose the schemes with the lowest loss that fill the budget to within 1%."""

        def overhead(schemes: Mapping[str, Scheme]) -> int:
            layers = sum(self._nbytes(path, schemes[path]) for path in choices)
            return self.size(self.with_schemes(schemes)) - layers

        # The headers and config depend slightly on the plan, so the exact size is known only
        # afterwards.
        fixed = overhead(self._extreme(min).quantized)
        # Each attempt corrects that estimate, and later attempts accept a larger shortfall.
        shortfalls = [_SHORTFALL / 2] * 3 + [_SHORTFALL] * 5
        if self.may_fall_short:
            shortfalls += [1] * 3
        for shortfall in shortfalls:
            least = math.ceil(self.limit * (1 - shortfall))
            if chosen := allocate(choices, least - fixed, self.limit - fixed):
                schemes = {path: choice.scheme for path, choice in chosen.items()}
                if least <= self.size(self.with_schemes(schemes)) <= self.limit:
                    return schemes
                fixed = overhead(schemes)
        if self.may_fall_short:
            return {path: self._extreme(min).quantized[path] for path in choices}
        raise self._refusal(" within 1%, as the layers are too few; try a size nearby")
