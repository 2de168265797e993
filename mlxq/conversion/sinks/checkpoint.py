"""A conversion's sink: a staged checkpoint, with a journal from which a later run can resume."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from mlxq.conversion.identity import JobIdentity
from mlxq.conversion.report import model_files
from mlxq.conversion.result import StockView
from mlxq.conversion.sinks.shards import ShardSink, share_tensors
from mlxq.conversion.sizes import Size
from mlxq.methods.method import QuantizedRows
from mlxq.plan.plan import Plan
from mlxq.runtime import Progress
from mlxq.runtime.ranks import Ranks
from mlxq.runtime.streams import bulk_elements
from mlxq.source.binding import BoundModel
from mlxq.source.float16 import Float16Policy, verify_in_float16
from mlxq.source.stock_checks import verify_checkpoint, verify_layout, verify_opening
from mlxq.storage.output.files import write_files
from mlxq.storage.output.journal import journal
from mlxq.storage.output.shards import Layout
from mlxq.storage.output.staging import Stage
from mlxq.tensor.lazy import LazyTensor

# About what each tensor adds to the index, the config and the report.
_BYTES_FOR_A_TENSOR = 1000


class CheckpointSink(ShardSink):
    """Writes a whole checkpoint, except for its report and card.

    The other ranks take the same steps as the leader, so that they stay synchronised. They only
    store the tensors if they will distill.
    """

    def __init__(
        self,
        stage: Stage,
        opened: BoundModel,
        identity: JobIdentity,
        float16: Float16Policy,
        size: Size,
        ranks: Ranks,
    ) -> None:
        super().__init__(stage)
        method, distills = size.method, size.options.distill
        self._opened = opened
        self._identity = identity
        self._float16 = float16
        self._ranks = ranks
        self._keeps_tensors = ranks.leads or distills
        self._builds_on_finished_layers = method.sequential or distills
        self._verifies_early = ranks.leads and bool(method.needs)

    def bytes_on_disk(self, plan: Plan) -> int:
        """Estimate the folder's size. That is much faster than generating its other files."""
        if not self._keeps_tensors:
            return 0
        companions = sum(map(len, self._opened.task.origin.companions().values()))
        return Layout(plan.stored()).nbytes + companions + _BYTES_FOR_A_TENSOR * len(plan.tensors)

    def check_space(self, scratch_bytes: int) -> None:
        self.stage.check_space(self.bytes_on_disk(self._plan), scratch_bytes)

    @contextmanager
    def open(self, plan: Plan, progress: Progress) -> Iterator[set[str]]:
        shard_sizes = Layout(plan.stored()).sizes
        jobs = self._identity.of(plan), self._identity.as_released(plan)
        with (
            journal(self.stage, jobs, shard_sizes, progress) as self._journal,
            super().open(plan, progress),
        ):
            self.check_space(0)
            write_files(self.folder, model_files(self._opened, plan))
            if self._verifies_early:
                verify_layout(self._opened.task, self.folder, self._opened.model.tensors, progress)
            finished = self._ranks.from_leader(sorted(self._journal.done))
            if self._builds_on_finished_layers:
                stored = [part for name in finished for part in plan.stored_as(name)]
                share_tensors(self._ranks, self._writer, self.folder, stored)
            yield set(finished)

    def _finished(self, name: str) -> None:
        self._writer.after_writes(partial(self._journal.add, name))

    def flush(self) -> None:
        self._writer.wait()
        self._journal.wait()

    def copy(self, tensors: Mapping[str, LazyTensor]) -> Iterator[int]:
        if self._keeps_tensors:
            yield from super().copy(tensors)
            return
        for tensor in tensors.values():
            for start, stop in tensor.spans(bulk_elements()):
                yield (stop - start) * tensor.width

    def write(self, solved: QuantizedRows) -> None:
        if self._keeps_tensors:
            super().write(solved)

    def verify(self, expected: Mapping[str, LazyTensor], progress: Progress) -> StockView:
        """Have the stock library load the checkpoint, and confirm that it gets these tensors."""
        task = self._opened.task
        tensors = verify_checkpoint(task, self.folder, expected, progress)
        opened = verify_opening(task, self.folder, progress)
        if self._float16.applies_to(self._plan):
            verify_in_float16(task, replace(self._opened.model, tensors=dict(expected)), progress)
        return StockView(tensors, opened)
