"""Quantizing a module in memory, in place: solving its weights, and then replacing its layers."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map

from mlxq.calibration.sets import CalibrationSet
from mlxq.conversion.options import ConvertOptions
from mlxq.conversion.sinks.memory import MemorySink
from mlxq.conversion.sizes import resolve
from mlxq.conversion.stages.calibrate import calibrate_module
from mlxq.conversion.stages.quantize import Target, quantize
from mlxq.conversion.stages.verify import measure_layers
from mlxq.methods.method import Method
from mlxq.methods.modules import plan_module, resident_model, schemes_and_ranges
from mlxq.methods.table import DEFAULT, RTN, find_method
from mlxq.model.engine.model import Forward, LazyModel, evaluating, listed_batches
from mlxq.nn.maybe_quantized import bare, replace_in_place
from mlxq.nn.module_tree import clone
from mlxq.nn.quantize_layers import naming
from mlxq.nn.quantized_forms import observed_tensors, with_tensors
from mlxq.plan.config import Precision, QuantizationConfig
from mlxq.plan.plan import Plan
from mlxq.runtime import OptionError, Progress, QuantizationError
from mlxq.source.opening import Provenance
from mlxq.tensor.observers.ranges import fresh_observer
from mlxq.tensor.quantized import QuantizedTensor, join_rows


def choose_method(name: str | None, has_config: bool, has_calibration: bool) -> Method | None:
    """Return the method for solving the weights, or None to use the config's observer."""
    if name:
        return find_method(name)
    if has_config:
        return None
    # The user did not ask for stock rounding explicitly, so weights on a grid keep it.
    return DEFAULT if has_calibration else replace(RTN, keeps_grids=True)


def _rule_pairs(layers: Mapping[str, Precision] | Sequence[str]) -> Iterable[tuple[str, Precision]]:
    if isinstance(layers, Mapping):
        return layers.items()
    rules = [layers] if isinstance(layers, str) else layers
    return [(pattern, scheme) for pattern, _, scheme in (rule.rpartition("=") for rule in rules)]


def _is_text(calibration: object) -> bool:
    """Return whether the data is a path or a list of strings or chats, as opposed to batches."""
    if isinstance(calibration, str | os.PathLike):
        return True
    if not isinstance(calibration, list | tuple):
        return False
    leaves = [leaf for _, leaf in tree_flatten(list(calibration))]
    has_arrays = any(hasattr(leaf, "shape") for leaf in leaves)
    return not has_arrays and any(isinstance(leaf, str) for leaf in leaves)


def _twin(model: LazyModel) -> LazyModel:
    """Return a copy of the module tree that shares the same arrays."""

    def cloned(module: nn.Module) -> nn.Module:
        if not isinstance(module, nn.Module):
            return module
        children = {key: module[key] for key in module.children()}
        return clone(module, **tree_map(cloned, children, is_leaf=nn.Module.is_module))

    return LazyModel.of(cloned(model.module), model.forward)


def _solve(
    model: LazyModel, calibration: CalibrationSet, plan: Plan, method: Method, progress: Progress
) -> dict[str, QuantizedTensor]:
    for path, scheme in plan.quantized.items():
        if not scheme.is_stock:
            raise OptionError(f"{method.name} cannot solve {path} as {scheme}; use MLX's groups")
    sink = MemorySink()
    try:
        with evaluating(model.module):
            feed = calibrate_module(model, calibration, plan, method, progress)
            target = Target(plan, sink, progress)
            quantize(model, [target], method, feed)
            measure_layers(model, target, method, feed)
    except FloatingPointError as error:
        raise QuantizationError(f"cannot calibrate: {error}") from None
    return {path: join_rows([x], plan.layers[path].shape) for path, x in sink.solved.items()}


def _install(
    model: LazyModel,
    calibration: CalibrationSet,
    plan: Plan,
    config: QuantizationConfig,
    method: Method | None,
    progress: Progress,
) -> None:
    """Replace every layer with its quantized form.

    No layer changes until all the forms are built.
    """
    batches = calibration.short() if config.activations else []
    schemes, ranges = schemes_and_ranges(model, plan, batches, config, progress)
    solved = {}
    if method:
        coded = [path for path, x in schemes.items() if x.weight and not x.weight.is_cast]
        layers = {path: plan.layers[path] for path in coded}
        solved = _solve(model, calibration, replace(plan, layers=layers), method, progress)

    forms = {}
    for path, layer_schemes in schemes.items():
        layer = bare(model.layers[path])
        with naming(path, layer, "quantize"):
            unsolved = replace(layer_schemes, weight=None) if path in solved else layer_schemes
            tensors = observed_tensors(layer, unsolved, fresh_observer(config.observer))
            if path in solved:
                tensors["weight"] = solved[path]
            forms[path] = with_tensors(layer, tensors, layer_schemes.inputs, ranges.get(path))
            mx.eval(forms[path].parameters())
    for path, form in forms.items():
        replace_in_place(model.layers[path], form)


def quantize_module(
    module: nn.Module,
    config: QuantizationConfig,
    method: Method | None,
    *,
    layers: Mapping[str, Precision] | Sequence[str],
    calibration: Any,
    calibration_tokens: int | None,
    seed: int | None,
    forward: Forward,
    progress: Progress,
) -> None:
    """Quantize a module in place. `mlxq.quantize_model` documents the arguments."""
    model = resident_model(module, forward, method is None, progress)
    is_text = _is_text(calibration)
    provenance = vars(module).get(Provenance.KEY)
    task = provenance.task if provenance and (is_text or calibration is None) else None
    if calibration is None and config.activations == "static":
        raise OptionError("static activations need calibration=")
    if calibration is None and method and method.needs and not task:
        raise OptionError(f"{method.name} needs calibration=")
    if not task and (is_text or calibration_tokens or seed):
        raise OptionError("only a model from mlxq.load is calibrated on text; give only batches")

    batches = [] if task or calibration is None else listed_batches(calibration)
    calibration_set = CalibrationSet(batches)
    if task:
        model = replace(model, forward=task.forward)
        name = (method or DEFAULT).name
        options = ConvertOptions(
            method=name, calibration=calibration, calibration_tokens=calibration_tokens, seed=seed
        )
        request = resolve(options).calibration_request(partial(_twin, model), progress)
        calibration_set = task.calibration_set(request)
    rules = config._rules(_rule_pairs(layers))
    plan = plan_module(model, config, rules, batches, progress, task)
    _install(model, calibration_set, plan, config, method, progress)
