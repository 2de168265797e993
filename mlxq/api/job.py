"""What every stage of one conversion is given. Calibration returns another, and none changes it."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.api.draft import Draft, draft_folder
from mlxq.api.open_model import OpenModel
from mlxq.api.options import ConvertOptions
from mlxq.formats.manifest import Manifest
from mlxq.methods.method import Method
from mlxq.methods.statistics import Statistics
from mlxq.output.notebook import Notebook
from mlxq.output.staging import Stage
from mlxq.plan.plan import Plan
from mlxq.plan.request import Inventory
from mlxq.quality.report import library_versions, with_placeholders
from mlxq.runtime import Progress, RankError
from mlxq.runtime.ranks import Ranks
from mlxq.tasks.task import Samples
from mlxq.tensor.dtypes import dtype_name


@dataclass(frozen=True)
class Job:
    opened: OpenModel
    options: ConvertOptions
    output: Path
    samples: Samples
    ranks: Ranks
    progress: Progress
    method: Method
    notebook: Notebook
    statistics: Statistics = field(default_factory=Statistics)
    draft: Draft | None = None

    @property
    def draft_folder(self) -> Path:
        return draft_folder(self.output)

    @property
    def dropped(self) -> list[str]:
        kept = self.draft.used if self.draft else ()
        return [name for name in self.opened.binding.dropped if name not in kept]

    @property
    def inventory(self) -> Inventory:
        """Under a budget, measurements take the place of costly advice."""
        own = self.opened.inventory
        return own.without_costly_advice() if self.options.has_budget else own

    @property
    def keeps_files(self) -> bool:
        """A rank that only helps needs the checkpoint just for distillation."""
        return self.ranks.leads or self.options.distill

    @property
    def manifest(self) -> Manifest:
        """That of the checkpoint, without its files."""
        return Manifest(self.opened.lineage.with_repos([self.options.base_model]))

    def settings(self, plan: Plan) -> dict[str, Any]:
        """Those that go into the report and the card, where no local file is named."""
        settings, adapter = self._named_settings(plan), self.opened.adapter
        if adapter and adapter.folder.repo_id:
            settings["adapter"] = adapter.folder.repo_id
        return with_placeholders(settings)

    def _named_settings(self, plan: Plan) -> dict[str, Any]:
        name = self.method.name if plan.solved else "repack"
        scheme = {"method": name, **plan.default.mlx_arguments()} if plan.default else {}
        draft = {"draft": "beside"} if plan.draft else {}
        return scheme | {"dtype": dtype_name(plan.dtype)} | self.options.recorded() | draft

    def identity(self, plan: Plan) -> dict[str, str]:
        """What must be the same for an interrupted run to be resumed."""
        is_shared = self.ranks.size > 1 and (self.method.sequential or self.options.distill)
        return ({"number of ranks": str(self.ranks.size)} if is_shared else {}) | {
            "source": _digest(self.opened.fingerprint()),
            "settings": _digest((self._named_settings(plan), plan, *filter(None, [plan.draft]))),
            "calibration text": _digest(self.samples.given),
            "library versions": _digest((library_versions(), mx.default_device())),
        }

    def check_ranks_agree(self, plan: Plan) -> None:
        if self.ranks.size == 1:
            return
        # A few values of a few tensors tell two sources of the same shape apart.
        tensors = [tensor for tensor in self.opened.model.tensors.values() if tensor.size]
        values = [t.open()(0, 1)[0, :16].tolist() for t in tensors[:: max(1, len(tensors) // 16)]]
        own = self.identity(plan)
        own |= {"source": _digest(values), "library versions": library_versions().get("mlxq", "")}
        for rank, other in enumerate(self.ranks.gather(own)):
            if odd := [key for key in own if own[key] != other[key]]:
                raise RankError(f"ranks {self.ranks.rank} and {rank} differ in their {odd[0]}")


@dataclass(frozen=True)
class Part:
    """One of a run's checkpoints. `beside` stages its draft head, or the removal of a stale one."""

    job: Job
    plan: Plan
    stage: Stage
    beside: Stage | None


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
