"""Quantizing a trained model in memory."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from mlxq.api.open_model import Provenance
from mlxq.api.options import ConvertOptions, PathLike
from mlxq.engine.model import Forward, LazyModel, call_model, evaluating, listed_batches
from mlxq.methods.driver import solve_plan
from mlxq.methods.grids import find_grids
from mlxq.methods.method import Method, Workplace
from mlxq.methods.modules import plan_module, resident_model, schemes_and_ranges
from mlxq.methods.statistics import gather_statistics
from mlxq.methods.table import PLAIN, USUAL, find_method
from mlxq.nn._maybe import bare, replace_in_place
from mlxq.nn._modules import clone, leaves
from mlxq.nn._quantize import naming
from mlxq.nn._quantizing import held_tensor, observed_tensors, record_of, with_tensors
from mlxq.observers.ranges import fresh_observer
from mlxq.plan.config import Precision, QuantizationConfig
from mlxq.plan.plan import Plan
from mlxq.runtime import OptionError, Progress, QuantizationError
from mlxq.runtime.long_work import long_work
from mlxq.runtime.ranks import ALONE
from mlxq.tasks.task import Samples
from mlxq.tensor.names import parameter_name
from mlxq.tensor.quantized import QuantizedTensor, join_rows
from mlxq.tensor.scheme import Scheme


def _rule_pairs(layers: Mapping[str, Precision] | Sequence[str]) -> Iterable[tuple[str, Precision]]:
    if isinstance(layers, Mapping):
        return layers.items()
    return [rule.rpartition("=")[::2] for rule in ([layers] if isinstance(layers, str) else layers)]


def _twin(model: LazyModel) -> LazyModel:
    """Another tree of modules over the same arrays."""

    def cloned(module: nn.Module) -> nn.Module:
        if not isinstance(module, nn.Module):
            return module
        children = {key: module[key] for key in module.children()}
        return clone(module, **tree_map(cloned, children, is_leaf=nn.Module.is_module))

    return LazyModel.of(cloned(model.module), model.forward)


def _solved(
    model: LazyModel, plan: Plan, method: Method, samples: Samples, keeps_grids: bool
) -> dict[str, QuantizedTensor]:
    for path, scheme in plan.quantized.items():
        if not scheme.is_stock:
            raise OptionError(f"{method.name} cannot solve {path} as {scheme}; use MLX's groups")
    needs = {*method.needs, *["importance"] * bool(method.needs and plan.copies)}
    progress, rows = Progress(), defaultdict(list)
    try:
        with evaluating(model.module):
            statistics = gather_statistics(model, samples.reaching(plan.solved), needs, progress)
            if keeps_grids:
                grids = find_grids({path: model.weight(path) for path in plan.solved})
                statistics = replace(statistics, grids=grids)
            for piece in solve_plan(model, plan, method, statistics, Workplace(progress)):
                rows[piece.path].append(piece.rows)
    except FloatingPointError as error:
        raise QuantizationError(f"cannot calibrate: {error}") from None
    joined = {path: join_rows(own, plan.layers[path].shape) for path, own in rows.items()}
    return {each: tensor for path, tensor in joined.items() for each in plan.sharing_codes(path)}


def _install(
    model: LazyModel,
    plan: Plan,
    config: QuantizationConfig,
    method: Method | None,
    data: Samples,
    keeps_grids: bool,
) -> None:
    """No layer changes before all have their new form. With no method, observers make the grids."""
    batches = data.few() if config.activations else []
    schemes, ranges = schemes_and_ranges(model, plan, batches, config)
    grids = {p: plan.layers[p] for p, s in schemes.items() if s.weight and not s.weight.is_cast}
    solved = (
        _solved(model, replace(plan, layers=grids), method, data, keeps_grids) if method else {}
    )
    forms = {}
    for path, own in schemes.items():
        with naming(path, layer := bare(model.layers[path]), "quantize"):
            rest = replace(own, weight=None) if path in solved else own
            tensors = observed_tensors(layer, rest, fresh_observer(config.observer))
            tensors |= {"weight": solved[path]} if path in solved else {}
            forms[path] = with_tensors(layer, tensors, own.inputs, ranges.get(path))
            mx.eval(forms[path].parameters())
    for path, form in forms.items():
        replace_in_place(model.layers[path], form)


@long_work()
def quantize_model(
    model: nn.Module,
    config: QuantizationConfig | None = None,
    *,
    calibration: Iterable[Any] | PathLike | None = None,
    method: str | None = None,
    bits: int | None = None,
    group_size: int | None = None,
    layers: Mapping[str, Precision] | Sequence[str] = (),
    forward: Forward = call_model,
    mode: str | None = None,
    calibration_tokens: int | None = None,
    seed: int | None = None,
) -> nn.Module:
    """Quantize any module in place, and return it. After a failure it is as it was.

    Args:
        config: For any scheme, and for biases and activations. Without it, the model gets MLX's
            own groups as the converter makes them, from `bits`, `group_size`, `mode` and `layers`.
        calibration: Batches, each an array, a tuple of arguments or a dict of them. A model from
            `mlxq.load` also takes the converter's file or, with a `method`, its built-in text.
            `calibration_tokens` and `seed` are then the converter's.
        method: One of the converter's. The default is the config's observer; without a config,
            the converter's default if there is calibration, and rounding to nearest if not.
        forward: Takes the model and a batch, where a plain call will not do.
    """
    if config and (bits or group_size or mode or layers):
        raise OptionError("with a config, set the type, the block and the layers there")
    scheme = config.scheme if config else Scheme.for_mlx(bits, group_size, mode or "affine")
    chosen = None if config else PLAIN
    if method or (calibration is not None and not config):
        chosen = find_method(method)
    config = config or QuantizationConfig(scheme.dtype, scheme.block, output_layer=True)
    lazy, static = resident_model(model, forward, chosen is None), config.activations == "static"
    is_file = isinstance(calibration, str | os.PathLike)
    provenance = vars(model).get(Provenance.KEY)
    task = provenance.task if provenance and (is_file or calibration is None) else None
    if calibration is None and (static or (chosen and chosen.needs and not task)):
        needs = "static activations need" if static else f"{method} needs"
        raise OptionError(f"{needs} calibration=")
    if not task and (is_file or calibration_tokens or seed):
        raise OptionError("only a model from mlxq.load is calibrated on text; give batches alone")
    batches = [] if task or calibration is None else listed_batches(calibration)
    samples = Samples(batches)
    if task:
        lazy = replace(lazy, forward=task.forward)
        text: Any = dict(calibration=calibration, calibration_tokens=calibration_tokens, seed=seed)
        asked = ConvertOptions(method=(chosen or USUAL).name, **text)
        samples = task.samples(asked._sampling(partial(_twin, lazy), Progress(), ALONE))
    plan = plan_module(lazy, config, config._rules(_rule_pairs(layers)), batches, task)
    _install(lazy, plan, config, chosen, samples, keeps_grids=method != PLAIN.name)
    return model


def quantized_tensors(model: nn.Module) -> dict[str, QuantizedTensor]:
    """Each quantized weight and bias by its parameter's path, such as `layers.0.weight`."""
    return {
        parameter_name(path, key): held_tensor(layer, key)
        for path, layer in leaves(model).items()
        for key in ("weight", "bias")
        if getattr(record_of(layer), key, None)
    }
