"""The staged folders of a run: reserving them, checking the disk, and publishing them."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from mlxq.calibration.sets import CalibrationSet
from mlxq.conversion.commands import wider_command
from mlxq.conversion.costs import scratch_bytes
from mlxq.conversion.draft import draft_bytes
from mlxq.conversion.draft_folder import check_draft_folder, stage_draft_folder, write_draft
from mlxq.conversion.identity import JobIdentity
from mlxq.conversion.planning import Planned
from mlxq.conversion.report import model_files
from mlxq.conversion.result import Result
from mlxq.conversion.sinks.checkpoint import CheckpointSink
from mlxq.conversion.sizes import Size, leading
from mlxq.conversion.stages.calibrate import float16_policy
from mlxq.conversion.stages.distill import check_can_distill, distillation_disk_bytes
from mlxq.conversion.stages.fine_tune import FineTuneLost
from mlxq.evaluation.baseline import WorseThanRounding
from mlxq.publishing.card.quality import PLOT, sizes_plot
from mlxq.quality.report import Report
from mlxq.runtime import QuantizationError
from mlxq.runtime.ranks import Ranks
from mlxq.source.binding import BoundModel
from mlxq.source.opening import OpenedSource
from mlxq.storage.output.files import write_files
from mlxq.storage.output.overwriting import check_edits_survive
from mlxq.storage.output.staging import Stage, publish, staging


@dataclass(frozen=True)
class Output:
    """Where one size is written.

    Attributes:
        draft_stage: The folder of its draft head, or the removal of a stale one.
    """

    planned: Planned
    sink: CheckpointSink
    draft_stage: Stage | None

    def report(self, result: Result) -> Report:
        """Write the size's draft head, if it has one, and return the size's report."""
        planned, reporter = self.planned, self.planned.reporter
        draft_errors = None
        if self.draft_stage and planned.draft and result.plan.draft:
            draft_errors = write_draft(
                reporter.opened,
                planned.draft,
                result.plan.draft,
                self.draft_stage,
                planned.size.method,
                planned.size.options.exact_errors,
                result.log,
            )
            self.draft_stage.seal(replace(reporter.manifest, is_draft_head=True))
        return reporter.report(result, draft_errors)

    def seal(self, result: Result, report: Report) -> None:
        """Add the report, the card and the manifest."""
        files = self.planned.reporter.files(result.plan, report)
        if plot := sizes_plot(report, public=False):
            files[PLOT] = plot
        write_files(self.sink.folder, files)
        self.sink.stage.seal(self.planned.reporter.manifest)


def _input_paths(opened: OpenedSource, sizes: Sequence[Size]) -> list[Path]:
    sources = [opened, opened.trained_on] if opened.trained_on else [opened]
    return [*(x.source.location for x in sources), *leading(sizes).input_paths]


def _check_replaceable(planned: Sequence[Planned]) -> None:
    for each in planned:
        size, opened = each.size, each.reporter.opened
        check_draft_folder(size.output, each.plan, size.options.overwrite)
        if size.output.exists():
            check_edits_survive(size.output, model_files(opened, each.plan), opened.public_name)


def reserve_folders(
    opened: OpenedSource, planned: Sequence[Planned], ranks: Ranks, stack: ExitStack
) -> list[Stage]:
    """Lock a staging folder for each size, and refuse an output that may not be replaced."""
    opened.lineage()  # Refuse an unreadable manifest now, instead of after the work.
    sizes = [x.size for x in planned]
    if not ranks.leads:  # The other ranks do not share the leader's disk.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        return [stack.enter_context(staging(folder / x.output.name, [], False)) for x in sizes]
    inputs = _input_paths(opened, sizes)
    stages = [stack.enter_context(staging(x.output, inputs, x.options.overwrite)) for x in sizes]
    _check_replaceable(planned)
    return stages


def _check_disk_space(
    bound: BoundModel, calibration: CalibrationSet, outputs: Sequence[Output], ranks: Ranks
) -> None:
    """Raise OutputError unless every size, its draft head and the temporary files all fit."""
    fullest = max(outputs, key=lambda output: len(output.planned.plan.solved))
    needed = 0
    for output in outputs:
        nbytes = output.sink.bytes_on_disk(output.planned.plan)
        # The stage that does the check subtracts its own finished work.
        needed += nbytes if output is fullest else output.sink.stage.missing(nbytes)
        needed += draft_bytes(output.planned.plan) if ranks.leads else 0

    stage = fullest.sink.stage
    # After earlier work there may be little left to solve. The method checks again when it knows.
    scratch = 0
    if not stage.earlier_work():
        scratch = scratch_bytes(bound.model, calibration, fullest.planned, ranks)
    distilled = [x.planned.plan for x in outputs if x.planned.size.options.distill]
    stage.check_space(needed, max(scratch, sum(map(distillation_disk_bytes, distilled))))


@contextmanager
def _handling_failures(opened: OpenedSource, size: Size, stages: Sequence[Stage]) -> Iterator[None]:
    """Discard staged work if resuming from it would only fail again."""
    try:
        yield
    except WorseThanRounding:
        raise
    except QuantizationError as error:
        for stage in stages:
            stage.discard()
        if isinstance(error, FineTuneLost) and error.bits:
            command = wider_command(opened, size, error.bits)
            raise FineTuneLost(f"{error}. This keeps it: `{command}`", error.bits) from None
        raise


@contextmanager
def writing(
    bound: BoundModel,
    calibration: CalibrationSet,
    planned: Sequence[Planned],
    stages: Sequence[Stage],
    ranks: Ranks,
) -> Iterator[list[Output]]:
    """Give each size's output, after the last checks that come before the long work."""
    sizes = [x.size for x in planned]
    policy = float16_policy(bound, sizes)
    with ExitStack() as stack:
        outputs = []
        for each, stage in zip(planned, stages, strict=True):
            size = each.size
            draft_stage = None
            if ranks.leads:
                inputs = _input_paths(bound, sizes)
                staged = stage_draft_folder(size.output, each.plan, inputs, size.options.overwrite)
                draft_stage = stack.enter_context(staged)
            sharing_ranks = ranks.size if size.method.sequential or size.options.distill else 1
            identity = JobIdentity(bound, each.reporter.settings, calibration.given, sharing_ranks)
            identity.check_ranks_agree(each.plan, ranks)
            sink = CheckpointSink(stage, bound, identity, policy, size, ranks)
            outputs.append(Output(each, sink, draft_stage))
        with _handling_failures(bound, sizes[0], stages):
            _check_disk_space(bound, calibration, outputs, ranks)
            for each in planned:
                if each.size.options.distill:
                    check_can_distill(bound, each.plan)
            yield outputs


def publish_folders(
    outputs: Sequence[Output], results: Sequence[Result], reports: Sequence[Report], ranks: Ranks
) -> None:
    """Move every staged folder into place, once all the ranks have succeeded."""
    if ranks.leads:
        for output, result, report in zip(outputs, results, reports, strict=True):
            output.seal(result, report)
    ranks.gather(None)
    if ranks.leads:
        drafts = [output.draft_stage for output in outputs if output.draft_stage]
        publish([*(output.sink.stage for output in outputs), *drafts])
