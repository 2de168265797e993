"""The teacher and the student for distilling a checkpoint's scales, biases and norms."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from mlxq.methods.distill.distillation import BATCHES_A_STEP, Teacher
from mlxq.methods.distill.on_device import DeviceModel, DeviceNetwork, memory_on_device
from mlxq.methods.distill.parameters import Grid, TrainableParams, tunable_floats
from mlxq.methods.distill.streamed import StreamedNetwork
from mlxq.methods.distill.student import Network, Student
from mlxq.model.engine.backward import Backward
from mlxq.model.engine.lockstep import run_streamed
from mlxq.model.engine.model import LazyModel
from mlxq.model.engine.passes import token_count
from mlxq.nn.module_tree import leaves
from mlxq.runtime.streams import evaluated, on_cpu
from mlxq.tensor.lazy import stored_codes

# Adam's noise is a random walk, so above this many steps the rate falls with the square root of
# their number.
_STEPS_AT_THE_FULL_RATE = 64
# (rate, momentum). If the layers already compensate for each other's errors, little can be gained
# in any one direction, and momentum overshoots. Otherwise momentum helps.
_AFTER_ROUNDING = (7.5e-4, 0.9)
_AFTER_COMPENSATION = (6e-4, 0.0)


def _trainable_params(model: LazyModel, paths: Sequence[str]) -> TrainableParams:
    names = tunable_floats(leaves(model.module), biases=False).keys() & model.tensors.keys()
    original = {name: evaluated(model.tensors[name].read()) for name in sorted(names)}
    grids = {}
    for path in paths:
        weight = model.weight(path)
        scheme = weight.encoding.scheme if weight.encoding else None
        if scheme and scheme.is_integer:
            grid = grids[path] = Grid(f"{path}.scales", f"{path}.biases", scheme)
            codes = stored_codes(weight, 0, weight.rows)
            original |= evaluated({grid.scales: codes.scales, grid.biases: codes.biases})
    return TrainableParams(original, grids)


def teacher_and_student(
    source: LazyModel, quantized: LazyModel, batches: Sequence[Any], compensated: bool, room: int
) -> tuple[Teacher, Student]:
    """Keep both models on the GPU if they fit in `room` bytes, and otherwise read their files.

    Args:
        compensated: Each layer was fitted to the errors of the earlier layers, as in GPTQ.
    """
    example = batches[0]
    schedule = source.schedule([example])
    params = _trainable_params(quantized, schedule.order)
    largest_step = [max(batches, key=token_count)] * BATCHES_A_STEP
    teacher: Teacher
    network: Network
    if not on_cpu() and memory_on_device(source, quantized, largest_step) <= room:
        teacher = DeviceModel.of(source, schedule)
        network = DeviceNetwork(DeviceModel.of(quantized, schedule), params)
    else:
        teacher = partial(run_streamed, source, schedule=schedule)
        network = StreamedNetwork(quantized, Backward(quantized, example), schedule, params)
    rate, momentum = _AFTER_COMPENSATION if compensated else _AFTER_ROUNDING

    def learning_rate(steps: int) -> float:
        return rate / math.sqrt(max(1, steps / _STEPS_AT_THE_FULL_RATE))

    return teacher, Student(params, network, learning_rate, momentum)
