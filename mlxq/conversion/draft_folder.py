"""A draft head's own folder: staging it, writing it, and removing one that is stale."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from mlxq.calibration.feed import LayerFeed
from mlxq.calibration.statistics import Statistics
from mlxq.conversion.draft import Draft, as_stored
from mlxq.conversion.sinks.shards import ShardSink
from mlxq.conversion.stages.quantize import Target, quantize
from mlxq.conversion.stages.verify import expected_tensors, measure_layers
from mlxq.methods.method import Method
from mlxq.methods.table import DEFAULT, RTN
from mlxq.model.arch.drafter import DraftArchitecture, draft_folder, load_stock_drafter
from mlxq.model.arch.result_config import result_config
from mlxq.plan.plan import Plan
from mlxq.publishing.card.model_card import draft_card
from mlxq.quality.layers import LayerError
from mlxq.quality.report import Report
from mlxq.runtime import Progress, SourceError
from mlxq.source.binding import BoundModel
from mlxq.source.stock_checks import verify_tensors
from mlxq.storage.formats.cards.card import CARD
from mlxq.storage.formats.companions import licence_files
from mlxq.storage.formats.folder import Folder
from mlxq.storage.formats.local_paths import without_local_paths
from mlxq.storage.formats.manifest import read_manifest
from mlxq.storage.formats.source import CONFIG
from mlxq.storage.formats.text import json_bytes
from mlxq.storage.output.files import write_files
from mlxq.storage.output.overwriting import check_output
from mlxq.storage.output.staging import Stage, staging
from mlxq.storage.output.swapping import root_for
from mlxq.tensor.lazy import LazyTensor


class DraftSink(ShardSink):
    """`files` has everything except the shards. A head is small, so it is never resumed."""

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

    def verify(self, expected: Mapping[str, LazyTensor], progress: Progress) -> None:
        """Have mlx-vlm load the head, and confirm that it gets these tensors."""
        verify_tensors(
            lambda folder, _: load_stock_drafter(folder),
            self._architecture,
            self.folder,
            expected,
            progress,
        )


def _has_head(checkpoint: Path) -> bool:
    """Return whether a checkpoint has an mlxq draft head next to it."""
    folder = draft_folder(checkpoint)
    if not folder.is_dir():
        return root_for(folder).exists()  # Its removal was interrupted.
    with suppress(SourceError):
        if manifest := read_manifest(Folder(folder)):
            return manifest.is_draft_head
        return Report.load(checkpoint).settings.get("draft") == "beside"
    return False


def _concerns_head(output: Path, plan: Plan, overwrite: bool) -> bool:
    return plan.draft is not None or (overwrite and _has_head(output))


def check_draft_folder(output: Path, plan: Plan, overwrite: bool) -> None:
    """Raise any error that `stage_draft_folder` would raise, without staging."""
    if _concerns_head(output, plan, overwrite):
        check_output(draft_folder(output), [], overwrite, keeps_card=plan.draft is not None)


@contextmanager
def stage_draft_folder(
    output: Path, plan: Plan, inputs: list[Path], overwrite: bool
) -> Iterator[Stage | None]:
    """Stage the head's folder, or the removal of a stale one. Give None if there is neither."""
    if not _concerns_head(output, plan, overwrite):
        yield None
        return
    with staging(draft_folder(output), inputs, overwrite, removes=plan.draft is None) as stage:
        if plan.draft:
            stage.begin()
        yield stage


def draft_files(opened: BoundModel, draft: Draft, plan: Plan) -> dict[str, bytes]:
    """Return the head's files other than shards.

    It is published separately, so it needs the licence.
    """
    config = result_config(draft.architecture.config, draft.model.layers, as_stored(plan))
    card = draft_card(opened.public_name, opened.inherited)
    licences = licence_files(opened.folder)
    files = {name: x for name, x in opened.source.companions().items() if name in licences}
    return without_local_paths(files | {CARD: card.to_bytes(), CONFIG: json_bytes(config)})


def write_draft(
    opened: BoundModel,
    draft: Draft,
    plan: Plan,
    stage: Stage,
    method: Method,
    exact_errors: bool,
    progress: Progress,
) -> Mapping[str, LayerError]:
    """Quantize the head by its `plan`, and return its layers' errors.

    A head only proposes tokens, so it is quantized without calibration, whatever the `method`.
    """
    sink = DraftSink(stage, draft.architecture, draft_files(opened, draft, plan))
    target = Target(as_stored(plan), sink, progress)
    method = DEFAULT if method.needs else RTN
    feed = LayerFeed(Statistics())
    quantize(draft.model, [target], method, feed)
    sink.verify(expected_tensors(draft.model, target), progress)
    return measure_layers(draft.model, target, method, feed, exact_errors)
