"""Refusing a result that has lost its adapter's fine-tune, and finding a width that keeps it."""

from collections.abc import Mapping

from mlxq.methods.method import Method
from mlxq.plan.plan import Plan
from mlxq.quality.update import Versions, share_left
from mlxq.runtime import QuantizationError
from mlxq.source.binding import BoundModel
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.names import parameter_name
from mlxq.tensor.scheme import DEFAULT_GROUP_SIZE, Scheme, largest_group
from mlxq.tensor.solvers.ranged import round_to_nearest
from mlxq.tensor.solvers.search import weighted_search

_LEAST_SHARE = 0.8
# A width is suggested only with a margin, since it is tried without calibration.
_SUGGESTED_SHARE = 0.9
_WIDER_BITS = (6, 8)


class FineTuneLost(QuantizationError):
    """`bits` is a width that would keep the fine-tune, if any would."""

    def __init__(self, message: str, bits: int | None = None) -> None:
        super().__init__(message)
        self.bits = bits


def _changed_weights(opened: BoundModel, result: Mapping[str, LazyTensor]) -> dict[str, Versions]:
    base = opened.base.model.tensors
    merged = opened.model.tensors
    return {
        name: Versions(base[name], merged[name], result[name])
        for name in sorted(opened.binding.trained & base.keys())
        if merged[name].shape == base[name].shape and len(base[name].shape) > 1
    }


def _at_width(
    weights: Mapping[str, Versions], plan: Plan, bits: int, method: Method
) -> list[Versions]:
    """Round the merged weights again, roughly as the method would at another width."""
    solve = weighted_search if method.needs else round_to_nearest

    def rounded(weight: LazyTensor) -> LazyTensor:
        wider = Scheme.for_mlx(bits, largest_group(weight.width, DEFAULT_GROUP_SIZE))
        return weight.map(lambda rows, _: solve(rows.astype(plan.dtype), wider).dequantize())

    quantized = set(map(parameter_name, plan.quantized))
    return [
        x._replace(rounded=rounded(x.merged)) if name in quantized else x
        for name, x in weights.items()
    ]


def _sufficient_bits(weights: Mapping[str, Versions], plan: Plan, method: Method) -> int | None:
    if plan.default is None:
        return None
    for bits in (bits for bits in _WIDER_BITS if bits > plan.default.bits):
        rounded = _at_width(weights, plan, bits, method)
        if share_left(rounded, _SUGGESTED_SHARE) >= _SUGGESTED_SHARE:
            return bits
    return 16


def check_fine_tune_is_kept(
    opened: BoundModel, result: Mapping[str, LazyTensor], plan: Plan, method: Method
) -> None:
    """Raise FineTuneLost if rounding has erased too much of the adapter's update."""
    if not opened.adapter:
        return
    weights = _changed_weights(opened, result)
    share = share_left(list(weights.values()), _LEAST_SHARE)
    if share >= _LEAST_SHARE:
        return
    advice = ". The float model is a better source for it" if opened.source.format else ""
    raise FineTuneLost(
        f"rounding erases the adapter: {max(share, 0):.0%} of its update would be left, so nothing "
        f"is written{advice}",
        _sufficient_bits(weights, plan, method),
    )
