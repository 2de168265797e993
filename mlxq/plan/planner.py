"""The one planner: from a request and a model's inventory to what happens to every tensor."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import mlx.core as mx

from mlxq.plan.plan import LayerPlan, Plan, TensorSpec
from mlxq.plan.request import Advice, Inventory, Repacking, Request
from mlxq.plan.rules import Rule
from mlxq.runtime import OptionError
from mlxq.tensor.dtypes import is_float
from mlxq.tensor.lazy import Encoding
from mlxq.tensor.scheme import BITS, GROUP_SIZES, Scheme, largest_group


def _fitted(shape: tuple[int, ...], scheme: Scheme | None, reason: str) -> LayerPlan:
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


def _chosen(
    defaults: dict[str, Advice], advice: Mapping[str, Advice], rules: Sequence[Rule]
) -> dict[str, Advice]:
    """Later rules win. A protected layer gives up precision only to a rule that names it."""
    # Some architectures name a scheme for their experts that is coarser than the one asked for.
    advice = {p: a for p, a in advice.items() if _is_safer(a.scheme, defaults[p].scheme)}
    chosen = defaults | advice
    for rule in rules:
        matched = rule.matching(defaults)
        only_protected = all(path in advice for path in matched)
        for path in matched:
            given = advice.get(path)
            if given is None or (
                not given.binding
                and (only_protected or rule.names(path) or _is_safer(rule.scheme, given.scheme))
            ):
                chosen[path] = Advice(rule.scheme, rule.reason)
    return chosen


def own_scheme(encoding: Encoding) -> Scheme:
    """The source's own or, where MLX lacks that, the nearest that is no coarser."""
    bits = next(bits for bits in BITS if bits >= min(encoding.bits, BITS[-1]))
    group = max((g for g in GROUP_SIZES if g <= encoding.group_size), default=GROUP_SIZES[0])
    return encoding.scheme or Scheme.for_mlx(bits, group)


def _counted(encoding: Encoding | None, asked: Repacking) -> Encoding | None:
    """Codes that count as floats are kept only where no scheme was asked for."""
    if encoding and encoding.is_float and (asked.names_a_scheme or not encoding.scheme):
        return None
    return encoding


def _default_for(encoding: Encoding | None, scheme: Scheme, asked: Repacking) -> Advice:
    if encoding is None:
        return Advice(scheme, "") if asked.names_a_scheme else Advice(None, "float in the source")
    if scheme.is_integer:
        own = own_scheme(encoding)
        sizes = asked.bits or own.bits, asked.group_size or own.group_size
        if sizes == (own.bits, own.group_size) and not asked.names_a_mode:
            scheme = own
        else:
            scheme = Scheme.for_mlx(sizes[0], max(sizes[1], GROUP_SIZES[0]))
    if scheme == encoding.scheme:
        return Advice(scheme, f"{encoding.name} codes, repacked unchanged")
    return Advice(scheme, f"{encoding.name}, dequantized and quantized again")


def _with_codes(
    path: str, layer: LayerPlan, encoding: Encoding | None, asked: Repacking
) -> LayerPlan:
    """Refuses a second rounding that was not asked for."""
    if not (encoding and layer.scheme):
        return layer
    may_round = asked.requantize or encoding.is_float
    if encoding.obstacle and not may_round:
        raise OptionError(
            f"MLX cannot hold the codes of {path}, since {encoding.obstacle}; pass --requantize to "
            "round it a second time, best with more --bits"
        )
    own = own_scheme(encoding)
    if layer.scheme != own and layer.shape[-1] % GROUP_SIZES[0] == 0 and not may_round:
        raise OptionError(
            f"{path} is {encoding.name} ({own}), and making it {layer.scheme} rounds it a second "
            "time; pass --requantize to accept that, or keep the source's own widths"
        )
    return replace(layer, keeps_codes=layer.scheme == encoding.scheme)


def _layers(model: Inventory, request: Request) -> dict[str, LayerPlan]:
    weights, advice = model.layers, model.advice if request.scheme else {}
    defaults = dict.fromkeys(weights, Advice(request.scheme, ""))
    if asked := request.repacking:
        encodings = {path: _counted(weight.encoding, asked) for path, weight in weights.items()}
    if asked and request.scheme:
        defaults = {p: _default_for(own, request.scheme, asked) for p, own in encodings.items()}
        # Protection cannot win back what the source has lost already.
        advice = {p: a for p, a in advice.items() if a.binding or not encodings[p]}
        advice = {p: a for p, a in advice.items() if defaults[p].scheme}
    chosen = _chosen({**defaults, **request.presets}, advice, request.rules)
    layers = {p: _fitted(w.shape, chosen[p].scheme, chosen[p].reason) for p, w in weights.items()}
    if asked:
        return {p: _with_codes(p, x, weights[p].encoding, asked) for p, x in layers.items()}
    return layers


def _with_ties(plan: Plan, ties: Mapping[str, str]) -> Plan:
    """Where `sanitize` gives a head the embedding's weight, it may do so again on loading.

    The head would then have the embedding's codes with its own scales, unless they are the same.
    """
    layers, copies = dict(plan.layers), {}
    for head, table in ties.items():
        finer = max(layers[head], layers[table], key=lambda layer: layer.nbytes(mx.float16))
        for path, other in ((head, table), (table, head)):
            if layers[path].scheme != finer.scheme:
                layers[path] = replace(finer, reason=f"it is tied to {other}")
        if finer.scheme and not finer.keeps_codes:
            copies[table] = head
    return replace(plan, layers=layers, copies=copies)


def with_dtype(plan: Plan, model: Inventory, dtype: mx.Dtype | None) -> Plan:
    tensors = {}
    for name, tensor in model.tensors.items():
        casts = dtype and is_float(tensor.dtype) and name not in model.uncast
        tensors[name] = TensorSpec(tensor.shape, dtype if casts else tensor.dtype)
    return replace(plan, tensors=tensors, dtype=dtype)


def make_plan(model: Inventory, request: Request) -> Plan:
    plan = Plan(request.scheme, _layers(model, request))
    plan = _with_ties(plan.with_commonest_default() if request.repacking else plan, model.ties)
    if request.scheme and plan.layers and not (plan.quantized or request.may_be_float):
        reasons = "; ".join(dict.fromkeys(reason for _, reason in plan.exceptions()))
        raise OptionError(f"no layer of this model would be quantized: {reasons}")
    return with_dtype(plan, model, request.dtype)
