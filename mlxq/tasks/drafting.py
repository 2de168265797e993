"""Drafters for speculative decoding that are published as models of their own."""

from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn

from mlxq.calibration.sets import CalibrationRequest, CalibrationSet
from mlxq.model.arch.advice import READ_DIRECTLY
from mlxq.model.arch.drafting import StandaloneDrafter, draft_round, may_be_drafter
from mlxq.model.arch.library import INSTALL_VLM, mlx_vlm
from mlxq.model.arch.origin import Origin
from mlxq.model.engine.model import LazyModel
from mlxq.plan.request import Inventory
from mlxq.runtime import OptionError, SourceError
from mlxq.tasks.task import Task

_USAGE = """\
from mlx_vlm.speculative.drafters import load_drafter

MODEL = ""
drafter, kind = load_drafter(MODEL)  # Or give it to mlx_vlm.generate as --draft-model."""


class Drafting(Task):
    """A drafter. It has no real inputs without its target, so it is not calibrated or scored."""

    precedence = 5
    usage = _USAGE
    command = "inspect"
    runs_alone = False
    architecture: StandaloneDrafter

    @classmethod
    def claim(cls, origin: Origin) -> Task | None:
        config = origin.source.config
        if "dflash_config" in config and not mlx_vlm():
            raise SourceError(f"{origin.source.folder} is a drafter for mlx-vlm; run {INSTALL_VLM}")
        if origin.has_custom_code or not may_be_drafter(config):
            return None
        architecture = StandaloneDrafter.of(config, origin.repair)
        return cls(origin, architecture) if architecture else None

    @property
    def can_be_opened(self) -> bool:
        return True

    def forward(self, module: nn.Module, batch: mx.array) -> mx.array:
        """Draft on synthetic states, of the float type of `batch`."""
        return draft_round(module, batch.dtype)

    def example(self, length: int = 2) -> mx.array:
        return mx.zeros((1, length))

    def trial_batches(self) -> list[mx.array]:
        raise SourceError("a drafter has no real inputs without its target")

    def inventory(self, model: LazyModel) -> Inventory:
        inventory = super().inventory(model)
        direct = {path for path, advice in inventory.advice.items() if advice == READ_DIRECTLY}
        optional = direct - self.architecture.needing_floats(direct)
        return replace(
            inventory, advice={p: x for p, x in inventory.advice.items() if p not in optional}
        )

    def calibration_set(self, request: CalibrationRequest) -> CalibrationSet:
        if request.data is not None or request.needs_full:
            raise OptionError(
                "a drafter has no real inputs without its target, so it cannot be calibrated; use "
                "the default method or rtn, without --calibration"
            )
        return CalibrationSet([])


TASK = Drafting
