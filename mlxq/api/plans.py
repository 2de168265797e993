"""From the options, the source and the architecture to a plan."""

from contextlib import suppress
from dataclasses import replace

import mlx.core as mx

from mlxq.api.open_model import OpenModel
from mlxq.api.options import ConvertOptions
from mlxq.arch.advice import protected_layers
from mlxq.arch.architecture import mixed_schemes
from mlxq.formats.mlx_checkpoint import MLX
from mlxq.nn._modules import natural_key, weighted_layers
from mlxq.plan.plan import LayerPlan, Plan, TensorSpec
from mlxq.plan.planner import Advice, direct_read_advice, plan_layers
from mlxq.runtime.errors import OptionError, SourceError, blaming
from mlxq.tensor.dtypes import is_float
from mlxq.tensor.lazy import Encoding
from mlxq.tensor.scheme import BITS, GROUP_SIZES, Scheme


def refuse_early(opened: OpenModel, options: ConvertOptions) -> None:
    """All that the config alone rules out, so that no weights are downloaded in vain."""
    source_format = opened.source.format
    if source_format == MLX and not (options.requantize or options.dequantize):
        raise SourceError(
            f"{opened.folder} is already quantized, and quantizing it again adds to its loss; "
            "convert the float model, or pass --requantize or --dequantize"
        )
    if (
        source_format
        and not (options.requantize or options.dequantize)
        and (options.has_budget or options.adapter)
    ):
        flag = "--adapter" if options.adapter else "a size budget"
        raise OptionError(f"{flag} rounds a {source_format} source again; pass --requantize")
    if options.distill and not opened.architecture.writes_text:
        raise OptionError("--distill compares logits, and this model gives none")
    if source_format is None and options.dequantize and not opened.source.is_encoded:
        raise OptionError(f"{opened.folder} is not quantized, so there is nothing to --dequantize")
    if options.rules:
        # Whether there is a head of its own may depend on the tensors.
        paths = sorted({*weighted_layers(opened.architecture.build()), "lm_head"}, key=natural_key)
        for rule in options.rules:
            rule.matching(paths)


def keeps_own_widths(opened: OpenModel, options: ConvertOptions) -> bool:
    return opened.source.format not in (None, MLX) and not options.names_a_scheme


def free_layers(opened: OpenModel, options: ConvertOptions, plan: Plan) -> list[str]:
    """Those that neither a rule nor the architecture has settled, for a budget to decide."""
    ruled = {path for rule in options.rules for path in rule.matching(plan.layers)}
    settled = ruled | advice_for(opened).keys() | {*plan.copies.values()}
    if not (free := [path for path in plan.solved if path not in settled]):
        raise OptionError("--layer settles every layer, which leaves a size budget no choice")
    return free


def advice_for(opened: OpenModel) -> dict[str, Advice]:
    model = opened.model
    advice = protected_layers(model.module, model.layers)
    # A model that cannot run is reported where that matters, by the calibration.
    with suppress(SourceError), blaming(SourceError, "the model does not run"):
        advice |= direct_read_advice(model.schedule([mx.array([[0, 1]])]).read_directly)
    return advice


def _own_scheme(encoding: Encoding | None, options: ConvertOptions) -> Advice:
    """What a layer of a source in another integer format gets."""
    asked = options.names_a_scheme
    if encoding is None:
        return Advice(options.scheme, "") if asked else Advice(None, "float in the source")
    bits = next(bits for bits in BITS if bits >= min(encoding.bits, BITS[-1]))
    group = max((g for g in GROUP_SIZES if g <= encoding.group_size), default=GROUP_SIZES[0])
    own = encoding.scheme or Scheme.for_mlx(bits, group)
    if options.scheme.is_integer and not options.recipe:
        wanted = Scheme.for_mlx(options.bits or own.bits, options.group_size or own.group_size)
    else:
        wanted = options.scheme
    if wanted == encoding.scheme:
        return Advice(wanted, f"{encoding.name} codes, repacked unchanged")
    return Advice(wanted, f"{encoding.name}, dequantized and quantized again")


def _from_other_format(opened: OpenModel, options: ConvertOptions) -> dict[str, LayerPlan]:
    model = opened.model
    encodings = {path: model.weight(path).encoding for path in model.layers}
    defaults = {path: _own_scheme(encoding, options) for path, encoding in encodings.items()}
    # Protection cannot win back what the source has lost already.
    advice = {p: a for p, a in advice_for(opened).items() if a.binding or not encodings[p]}
    advice = {p: a for p, a in advice.items() if defaults[p].scheme}
    layers = _planned(opened, options, defaults, advice)
    for path, layer in layers.items():
        if not (encoding := encodings[path]) or not layer.scheme:
            continue
        if encoding.obstacle and not options.requantize:
            raise OptionError(
                f"MLX cannot hold the codes of {path}, since {encoding.obstacle}; pass "
                "--requantize to round it a second time, best with more --bits"
            )
        own = _own_scheme(encoding, ConvertOptions()).scheme
        if layer.scheme != own and layer.shape[-1] % GROUP_SIZES[0] == 0 and not options.requantize:
            raise OptionError(
                f"{path} is {encoding.name} ({own}), and making it {layer.scheme} rounds it a "
                "second time; pass --requantize to accept that, or keep the source's own widths"
            )
        layers[path] = replace(layer, keeps_codes=layer.scheme == encoding.scheme)
    return layers


def _planned(
    opened: OpenModel,
    options: ConvertOptions,
    defaults: dict[str, Advice],
    advice: dict[str, Advice],
) -> dict[str, LayerPlan]:
    model = opened.model
    if recipe := options.quant_predicate:
        mixed = mixed_schemes(recipe, model.module, model.layers, options.scheme.group_size)
        defaults = {p: Advice(s, recipe * (s != options.scheme)) for p, s in mixed.items()}
    shapes = {path: model.weight(path).shape for path in sorted(model.layers, key=natural_key)}
    return plan_layers(shapes, defaults, options.rules, advice)


def _with_ties(plan: Plan, opened: OpenModel) -> Plan:
    """Where `sanitize` gives a head the embedding's weight, it may do so again on loading.

    The head would then have the embedding's codes with its own scales, unless they are the same.
    """
    layers, copies = dict(plan.layers), {}
    for head, table in opened.binding.ties.items():
        finer = max(layers[head], layers[table], key=lambda layer: layer.nbytes(mx.float16))
        for path, other in ((head, table), (table, head)):
            if layers[path].scheme != finer.scheme:
                layers[path] = replace(finer, reason=f"it is tied to {other}")
        if finer.scheme and not finer.keeps_codes:
            copies[table] = head
    return replace(plan, layers=layers, copies=copies)


def make_plan(opened: OpenModel, options: ConvertOptions, dtype: mx.Dtype) -> Plan:
    model = opened.model
    default: Scheme | None = options.scheme
    if options.dequantize:
        default = None
        layers = {path: LayerPlan(model.weight(path).shape, None) for path in model.layers}
    elif opened.source.format not in (None, MLX) and not options.has_budget:
        layers = _from_other_format(opened, options)
        default = Plan(default, layers).with_commonest_default().default
    else:
        defaults = dict.fromkeys(model.layers, Advice(default, ""))
        layers = _planned(opened, options, defaults, advice_for(opened))
    plan = _with_ties(Plan(default, layers), opened)
    if default and not plan.quantized:
        reasons = "; ".join(dict.fromkeys(reason for _, reason in plan.exceptions()))
        raise OptionError(f"no layer of {opened.folder} would be quantized: {reasons}")
    return with_dtype(plan, opened, dtype)


def with_dtype(plan: Plan, opened: OpenModel, dtype: mx.Dtype) -> Plan:
    model, tensors = opened.model, {}
    kept = opened.architecture.kept_in_own_type(model.module, model.tensors)
    for name, tensor in model.tensors.items():
        casts = is_float(tensor.dtype) and name not in kept
        tensors[name] = TensorSpec(tensor.shape, dtype if casts else tensor.dtype)
    return replace(plan, tensors=tensors)
