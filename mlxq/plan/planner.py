"""The planner, which turns a request and a model's inventory into a plan for every tensor."""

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
    """Plan a layer with this scheme, or with the closest scheme that its width allows."""
    if scheme is None or not scheme.is_stock or shape[-1] % scheme.group_size == 0:
        return LayerPlan(shape, scheme, reason)
    group = largest_group(shape[-1], scheme.group_size) if scheme.is_integer else None
    reason = f"width {shape[-1]} is not a multiple of {scheme.group_size}"
    return LayerPlan(shape, Scheme.for_mlx(scheme.bits, group) if group else None, reason)


def _is_safer(scheme: Scheme | None, advised: Scheme | None) -> bool:
    def precision(each: Scheme) -> int:
        return 6 if each.dtype == "mxfp8" else each.bits  # The remaining bits are an exponent.

    return scheme is None or (advised is not None and precision(scheme) >= precision(advised))


def _chosen(
    defaults: dict[str, Advice], advice: Mapping[str, Advice], rules: Sequence[Rule]
) -> dict[str, Advice]:
    """Apply the rules in order.

    Only a rule that names a protected layer can lower its precision.
    """
    # Some architectures advise a scheme for their experts that is coarser than the requested one.
    advice = {p: a for p, a in advice.items() if _is_safer(a.scheme, defaults[p].scheme)}
    chosen = defaults | advice
    for rule in rules:
        matched = rule.matching(defaults)
        only_protected = all(path in advice for path in matched)
        for path in matched:
            if path in advice:
                is_meant = only_protected or rule.names(path)
                may_override = is_meant or _is_safer(rule.scheme, advice[path].scheme)
                if advice[path].binding or not may_override:
                    continue
            chosen[path] = Advice(rule.scheme, rule.reason)
    return chosen


def scheme_of_source(encoding: Encoding) -> Scheme:
    """Return the source's own scheme, or the closest scheme in MLX that is at least as precise."""
    bits = next(bits for bits in BITS if bits >= min(encoding.bits, BITS[-1]))
    group = max((g for g in GROUP_SIZES if g <= encoding.group_size), default=GROUP_SIZES[0])
    return encoding.scheme or Scheme.for_mlx(bits, group)


def _counted(encoding: Encoding | None, asked: Repacking) -> Encoding | None:
    """Ignore an encoding that is treated as float, unless no scheme was requested."""
    if encoding and encoding.is_float and (asked.names_a_scheme or not encoding.scheme):
        return None
    return encoding


def _default_for(encoding: Encoding | None, scheme: Scheme, asked: Repacking) -> Advice:
    if encoding is None:
        return Advice(scheme, "") if asked.names_a_scheme else Advice(None, "float in the source")
    if scheme.is_integer:
        source_scheme = scheme_of_source(encoding)
        sizes = asked.bits or source_scheme.bits, asked.group_size or source_scheme.group_size
        if sizes == (source_scheme.bits, source_scheme.group_size) and not asked.names_a_mode:
            scheme = source_scheme
        else:
            scheme = Scheme.for_mlx(sizes[0], max(sizes[1], GROUP_SIZES[0]))
    if scheme == encoding.scheme:
        return Advice(scheme, f"{encoding.name} codes, repacked unchanged")
    return Advice(scheme, f"{encoding.name}, dequantized and quantized again")


def _with_codes(
    path: str, layer: LayerPlan, encoding: Encoding | None, asked: Repacking
) -> LayerPlan:
    """Mark a layer that keeps its codes. Refuse to requantize it unless that was requested."""
    if not (encoding and layer.scheme):
        return layer
    may_round = asked.requantize or encoding.is_float
    if encoding.obstacle and not may_round:
        raise OptionError(
            f"MLX cannot hold the codes of {path}, since {encoding.obstacle}; pass --requantize to "
            "round it a second time, best with more --bits"
        )
    source_scheme = scheme_of_source(encoding)
    if layer.scheme != source_scheme and layer.shape[-1] % GROUP_SIZES[0] == 0 and not may_round:
        raise OptionError(
            f"{path} is {encoding.name} ({source_scheme}), and making it {layer.scheme} rounds it "
            "a second time; pass --requantize to accept that, or keep the source's own widths"
        )
    if layer.scheme != encoding.scheme:
        return layer
    return replace(layer, keeps_codes=True, scale_name=encoding.scale_name)


def _few_without_a_place(model: Inventory) -> list[str]:
    """List the NVFP4 layers that cannot keep their codes, if they are a minority of the weights."""
    scaled = {p: x for p, x in model.layers.items() if x.encoding and x.encoding.scaled_rows}
    without = [path for path, x in scaled.items() if x.encoding and x.encoding.obstacle]
    is_few = 2 * sum(scaled[path].size for path in without) < sum(x.size for x in scaled.values())
    return without if is_few else []


def _planned_layers(
    model: Inventory, defaults: dict[str, Advice], advice: Mapping[str, Advice], request: Request
) -> dict[str, LayerPlan]:
    chosen = _chosen({**defaults, **request.presets}, advice, request.rules)
    return {
        path: _fitted(weight.shape, chosen[path].scheme, chosen[path].reason)
        for path, weight in model.layers.items()
    }


def _layers(model: Inventory, request: Request) -> dict[str, LayerPlan]:
    defaults = dict.fromkeys(model.layers, Advice(request.scheme, ""))
    advice = model.advice if request.scheme else {}
    asked = request.repacking
    if not asked:
        return _planned_layers(model, defaults, advice, request)

    if request.scheme:
        encodings = {path: _counted(x.encoding, asked) for path, x in model.layers.items()}
        defaults = {path: _default_for(x, request.scheme, asked) for path, x in encodings.items()}
        if not asked.requantize:
            decoded = Advice(
                None, ("NVFP4 with an unsupported per-matrix scale; --requantize rounds it again")
            )
            defaults |= dict.fromkeys(_few_without_a_place(model), decoded)
        # A higher precision cannot recover what the source has already lost.
        advice = {
            path: given
            for path, given in advice.items()
            if defaults[path].scheme and (given.binding or not encodings[path])
        }
    layers = _planned_layers(model, defaults, advice, request)
    return {
        path: _with_codes(path, layer, model.layers[path].encoding, asked)
        for path, layer in layers.items()
    }


def _with_ties(plan: Plan, ties: Mapping[str, str]) -> Plan:
    """Give a tied head and its embedding the more precise of their two schemes.

    If `sanitize` copies the embedding's weight into the head, it may do so again when the result is
    loaded. The head would then combine the embedding's codes with its own scales, so the two must
    match.
    """
    layers = dict(plan.layers)
    copies = {}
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
    """Decide each layer's scheme and each tensor's type, from shapes alone."""
    plan = Plan(request.scheme, _layers(model, request))
    plan = _with_ties(plan.with_commonest_default() if request.repacking else plan, model.ties)
    if request.scheme and plan.layers and not (plan.quantized or request.may_be_float):
        reasons = "; ".join(dict.fromkeys(reason for _, reason in plan.exceptions()))
        raise OptionError(f"no layer of this model would be quantized: {reasons}")
    return with_dtype(plan, model, request.dtype)
