"""The results of a conversion's stages, from which the report is made."""

from dataclasses import dataclass, field

import mlx.core as mx

from mlxq.methods.distill.state import Distillation
from mlxq.plan.plan import Plan
from mlxq.quality.layers import LayerError
from mlxq.quality.metrics import Metrics
from mlxq.runtime import Progress


@dataclass(frozen=True)
class Tuned:
    """What distillation achieved, and the tensors that it changed."""

    outcome: Distillation
    tensors: dict[str, mx.array]


@dataclass(frozen=True)
class StockView:
    """What a stock library confirmed about a result.

    Attributes:
        tensors: The number of tensors whose values it compared.
        opened: What its public `load` opened in addition to the model.
    """

    tensors: int
    opened: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Result:
    """The result for one size of a run. Stages that did not run leave their fields empty.

    Attributes:
        plan: The final plan, with the float type chosen and any budget filled.
        log: The notes and warnings for this size.
        layers_by_rank: How many layers each rank solved.
        source_tensors: How many of the source's tensors the stock library confirmed.
        errors: Each quantized layer's error.
        stock: What the stock library confirmed of the result.
        check: The metrics of the smoke check.
        check_failed: The smoke check was requested, but could not run.
    """

    plan: Plan
    log: Progress
    layers_by_rank: list[int] = field(default_factory=list)
    source_tensors: int | None = None
    tuned: Tuned | None = None
    errors: dict[str, LayerError] = field(default_factory=dict)
    stock: StockView | None = None
    check: Metrics | None = None
    check_failed: bool = False
