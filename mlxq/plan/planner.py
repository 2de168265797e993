"""From a default scheme, rules and the architecture's advice to a scheme for each layer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from mlxq.plan.plan import LayerPlan
from mlxq.plan.rules import Rule
from mlxq.tensor.scheme import Scheme, largest_group


@dataclass(frozen=True)
class Advice:
    """What the architecture wants for a layer. No rule overrides advice that is `binding`."""

    scheme: Scheme | None
    reason: str
    binding: bool = False


def direct_read_advice(paths: Iterable[str]) -> dict[str, Advice]:
    """Code that multiplies by `layer.weight` itself would get packed integers instead."""
    return dict.fromkeys(paths, Advice(None, "the model reads its weight directly", binding=True))


def fitted(shape: tuple[int, ...], scheme: Scheme | None, reason: str) -> LayerPlan:
    """The scheme, or the nearest thing to it that the layer's width allows."""
    if scheme is None or not scheme.is_stock or shape[-1] % scheme.group_size == 0:
        return LayerPlan(shape, scheme, reason)
    group = largest_group(shape[-1], scheme.group_size) if scheme.is_integer else None
    reason = f"width {shape[-1]} is not a multiple of {scheme.group_size}"
    return LayerPlan(shape, Scheme.for_mlx(scheme.bits, group) if group else None, reason)


def _is_safer(scheme: Scheme | None, advised: Scheme | None) -> bool:
    def precision(each: Scheme) -> int:
        return 6 if each.dtype == "mxfp8" else each.bits  # The rest of its bits are an exponent.

    return scheme is None or (advised is not None and precision(scheme) >= precision(advised))


def plan_layers(
    shapes: dict[str, tuple[int, ...]],
    defaults: dict[str, Advice],
    rules: Sequence[Rule],
    advice: dict[str, Advice],
) -> dict[str, LayerPlan]:
    """Later rules win. A protected layer gives up precision only to a rule that names it."""
    # Some architectures name a scheme for their experts that is coarser than the one asked for.
    advice = {p: a for p, a in advice.items() if _is_safer(a.scheme, defaults[p].scheme)}
    chosen = defaults | advice
    for rule in rules:
        matched = rule.matching(shapes)
        only_protected = all(path in advice for path in matched)
        for path in matched:
            given = advice.get(path)
            if given is None or (
                not given.binding
                and (only_protected or rule.names(path) or _is_safer(rule.scheme, given.scheme))
            ):
                chosen[path] = Advice(rule.scheme, rule.reason)
    return {
        path: fitted(shape, chosen[path].scheme, chosen[path].reason)
        for path, shape in shapes.items()
    }
