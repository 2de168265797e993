"""A draft head's own folder: staging it, writing it, and removing one that is stale."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from mlxq.arch.result_config import result_config
from mlxq.formats.cards.card import CARD
from mlxq.formats.companions import licence_files
from mlxq.formats.folder import Folder
from mlxq.formats.local_paths import without_local_paths
from mlxq.formats.manifest import read_manifest
from mlxq.formats.source import CONFIG
from mlxq.formats.text import json_bytes
from mlxq.hub.card import draft_card
from mlxq.methods.method import Method
from mlxq.methods.table import DEFAULT, RTN
from mlxq.output.overwriting import check_output
from mlxq.output.staging import Stage, staging
from mlxq.output.swapping import root_for
from mlxq.pipeline.draft import Draft, as_stored, draft_folder
from mlxq.pipeline.open_model import OpenModel
from mlxq.pipeline.run import run
from mlxq.pipeline.sinks.draft import DraftSink
from mlxq.pipeline.source import ModelSource
from mlxq.plan.plan import Plan
from mlxq.quality.layers import LayerError
from mlxq.quality.report import Report
from mlxq.runtime import Progress, SourceError


def _has_head(checkpoint: Path) -> bool:
    """Tell whether a draft head of mlxq's lies beside a checkpoint."""
    folder = draft_folder(checkpoint)
    if not folder.is_dir():
        return root_for(folder).exists()  # Its removal was cut off.
    with suppress(SourceError):
        if manifest := read_manifest(Folder(folder)):
            return manifest.is_draft_head
        return Report.load(checkpoint).settings.get("draft") == "beside"
    return False


def _concerns_head(output: Path, plan: Plan, overwrite: bool) -> bool:
    return plan.draft is not None or (overwrite and _has_head(output))


def check_draft_folder(output: Path, plan: Plan, overwrite: bool) -> None:
    """Refuse what `stage_draft_folder` would."""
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


def draft_files(opened: OpenModel, draft: Draft, plan: Plan) -> dict[str, bytes]:
    """Return all but the head's shards. It is published apart from its model, on the same terms."""
    config = result_config(draft.architecture.config, draft.model.layers, as_stored(plan))
    card = draft_card(opened.public_name, opened.inherited)
    licences = licence_files(opened.folder)
    files = {name: x for name, x in opened.source.companions().items() if name in licences}
    return without_local_paths(files | {CARD: card.to_bytes(), CONFIG: json_bytes(config)})


def write_draft(
    opened: OpenModel,
    draft: Draft,
    plan: Plan,
    stage: Stage,
    method: Method,
    exact_errors: bool,
    progress: Progress,
) -> Mapping[str, LayerError]:
    """Quantize the head by its `plan`, and return its layers' errors.

    It only proposes tokens, so whatever the model's `method`, it is searched without calibration.
    """
    sink = DraftSink(stage, draft.architecture, draft_files(opened, draft, plan))
    [result] = run(
        ModelSource(draft.model),
        [as_stored(plan)],
        [sink],
        method=DEFAULT if method.needs else RTN,
        progress=progress,
        exact_errors=exact_errors,
    )
    assert result.verified
    return result.verified.errors
