"""A plan that fills a size: `--target-bpw` and `--max-size`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import mlx.core as mx

from mlxq.api.options import ConvertOptions
from mlxq.methods.sensitivity import rounding_errors
from mlxq.output.shards import Layout
from mlxq.plan.budget import Choice, allocate, candidate_schemes, parse_size
from mlxq.plan.plan import LayerPlan, Plan
from mlxq.runtime.errors import OptionError
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.scheme import Scheme

_SHORTFALL = 0.01
_REASON = "the size budget"


@dataclass
class Budget:
    """`plan` has the fixed layers. `other_files` is the most that all but the shards can take."""

    plan: Plan
    options: ConvertOptions
    free: list[str]
    other_files: Callable[[Plan], int]

    def __post_init__(self) -> None:
        asked, given = self.options.max_size, self.options.group_size
        self.candidates = {
            path: candidate_schemes(self.plan.layers[path].shape[-1], given and s.group_size)
            for path, s in self.plan.quantized.items()
            if path in self.free
        }
        bpw = self.options.target_bpw or 0.0
        self.limit = parse_size(asked) if asked else math.floor(bpw * self.plan.parameters / 8)

    def _nbytes(self, path: str, scheme: Scheme) -> int:
        return replace(self.plan.layers[path], scheme=scheme).nbytes(self.plan.dtype_of(path))

    def with_schemes(self, schemes: Mapping[str, Scheme | None]) -> Plan:
        layers = self.plan.layers | {
            path: LayerPlan(self.plan.layers[path].shape, scheme, _REASON)
            for path, scheme in schemes.items()
        }
        return replace(self.plan, layers=layers).with_commonest_default()

    def size(self, plan: Plan) -> int:
        return Layout(plan.stored()).nbytes + (
            self.other_files(plan) if self.options.max_size else 0
        )

    def _extreme(self, pick: Callable[..., Scheme]) -> Plan:
        return self.with_schemes(
            {
                path: pick(own, key=lambda scheme, path=path: self._nbytes(path, scheme))
                for path, own in self.candidates.items()
            }
        )

    def _refusal(self, why: str) -> OptionError:
        least, most = (self.size(self._extreme(pick)) for pick in (min, max))
        if self.options.max_size:
            asked = f"--max-size {self.options.max_size}"
            span = f"{math.ceil(least / 1e3) / 1e3}MB to {math.ceil(most / 1e3) / 1e3}MB"
        else:
            asked = f"--target-bpw {self.options.target_bpw}"
            ends = (math.ceil(8e3 * size / self.plan.parameters) / 1e3 for size in (least, most))
            span = " to ".join(map(str, ends))
        return OptionError(f"{asked} cannot be met{why}: this model can take from {span}")

    def check(self) -> Plan | None:
        """Refuses a budget that cannot be met. Returns the best plan if that fits `max_size`."""
        least, most = (self.size(self._extreme(pick)) for pick in (min, max))
        if self.options.max_size and most <= self.limit:
            return self._extreme(max)
        if not least <= self.limit <= most / (1 - _SHORTFALL):
            raise self._refusal("")
        return None

    def trial_plan(self) -> Plan:
        """The width whose errors are most like those that the result will have."""
        bits = min(6, max(3, round(8 * self.limit / self.plan.parameters - 0.6)))
        schemes = self.plan.quantized
        return self.with_schemes(
            {p: Scheme.for_mlx(bits, schemes[p].group_size) for p in self.free}
        )

    def choices(
        self,
        losses: Mapping[str, float],
        weights: Mapping[str, LazyTensor],
        importance: Mapping[str, mx.array],
    ) -> dict[str, list[Choice]]:
        """A layer's loss in the trial, scaled by how each scheme's rounding error compares."""
        tried, choices = self.trial_plan().quantized, {}
        # A layer that the text left untouched, such as an idle expert, is not free to ruin.
        floor = 0.1 * sorted(losses[p] / weights[p].size for p in self.free)[len(self.free) // 2]
        for path, schemes in self.candidates.items():
            errors = rounding_errors(weights[path], schemes, importance.get(path))
            loss = max(losses[path], floor * weights[path].size, 1e-12)
            unit = loss / max(errors[schemes.index(tried[path])], 1e-30)
            choices[path] = [
                Choice(scheme, self._nbytes(path, scheme), unit * error)
                for scheme, error in zip(schemes, errors, strict=True)
            ]
        return choices

    def guessed_choices(self) -> dict[str, list[Choice]]:
        """For a dry run, which has no weights to measure."""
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
        for shortfall in (*[_SHORTFALL / 2] * 3, *[_SHORTFALL] * 5):
            least = math.ceil(self.limit * (1 - shortfall))
            if chosen := allocate(choices, least - fixed, self.limit - fixed):
                schemes = {path: choice.scheme for path, choice in chosen.items()}
                if least <= self.size(self.with_schemes(schemes)) <= self.limit:
                    return schemes
                fixed = overhead(schemes)
        raise self._refusal(" within 1%, as the layers are too few; try a size nearby")
