"""The start of the pipeline: a float model, and what it can be calibrated on."""

from dataclasses import dataclass

from mlxq.calibration.cache import NO_CACHE, StatisticsCache
from mlxq.calibration.sets import CalibrationSet
from mlxq.model.engine.model import LazyModel
from mlxq.source.float16 import Float16Policy
from mlxq.source.open_model import OpenModel


@dataclass(frozen=True)
class ModelSource:
    """A model to quantize.

    Attributes:
        calibration: None for a model that is solved without a look at it, as a draft head is.
        opened: The files that the model is read from. What needs a config or a stock loader is
            left out without them, as for a module in memory.
        float16: How its float type is settled, if a run may change that.
    """

    model: LazyModel
    calibration: CalibrationSet | None = None
    opened: OpenModel | None = None
    cache: StatisticsCache = NO_CACHE
    float16: Float16Policy | None = None
