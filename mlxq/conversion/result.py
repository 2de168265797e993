"""What the stages of the pipeline return. A report is made of these."""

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
    """What a stock library confirmed of a result.

    Attributes:
        tensors: How many it compared by value.
        opened: What its public `load` opened beside the model.
    """

    tensors: int
    opened: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Result:
    """One size of a run. A stage that did not run leaves None.

    Attributes:
        plan: As it was carried out, with the float type settled and any budget filled.
        log: It has the notes and warnings that concern this size.
        layers_by_rank: How many layers each rank solved.
        source_tensors: How many of the source's tensors the stock library confirmed.
        errors: Each quantized layer's error.
        stock: What the stock library confirmed of the result.
        check: The metrics of the smoke check.
        check_failed: The smoke check was due, and could not run.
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
