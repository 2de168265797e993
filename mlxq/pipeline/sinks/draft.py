"""The sink of a draft head, which has a folder of its own beside its model's."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from mlxq.arch.drafter import DraftArchitecture, load_stock_drafter
from mlxq.output.files import write_files
from mlxq.output.staging import Stage
from mlxq.pipeline.result import StockView
from mlxq.pipeline.sinks.shards import ShardSink
from mlxq.pipeline.stock_checks import verify_tensors
from mlxq.plan.plan import Plan
from mlxq.runtime import Progress
from mlxq.tensor.lazy import LazyTensor


class DraftSink(ShardSink):
    """`files` are all but the shards. A head is small, so an interrupted one is written anew."""

    def __init__(
        self, stage: Stage, architecture: DraftArchitecture, files: dict[str, bytes]
    ) -> None:
        super().__init__(stage)
        self._architecture = architecture
        self._files = files

    @contextmanager
    def open(self, plan: Plan, progress: Progress) -> Iterator[set[str]]:
        write_files(self.folder, self._files)
        with super().open(plan, progress) as finished:
            yield finished

    def verify(self, expected: Mapping[str, LazyTensor], progress: Progress) -> StockView:
        tensors = verify_tensors(
            lambda folder, _: load_stock_drafter(folder),
            self._architecture,
            self.folder,
            expected,
            progress,
        )
        return StockView(tensors)
