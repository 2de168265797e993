"""Adding to a family: finding the sizes that are finished, and updating each size's table."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mlxq.conversion.commands import public_arguments
from mlxq.conversion.planning import Planned
from mlxq.model.arch.drafter import draft_folder
from mlxq.publishing.card.quality import PLOT, quality_section, sizes_plot
from mlxq.quality.report import Report, figure
from mlxq.runtime import OutputError, Progress, Silence, SourceError
from mlxq.source.binding import BoundModel, bind_model, download_and_bind
from mlxq.source.opening import open_model
from mlxq.source.same_source import difference_from_source
from mlxq.storage.formats.cards.body import Section
from mlxq.storage.formats.cards.card import CARD, Card
from mlxq.storage.formats.cards.merging import updated_section
from mlxq.storage.formats.families import family_members
from mlxq.storage.formats.folder import Folder
from mlxq.storage.formats.local_paths import without_local_paths
from mlxq.storage.formats.manifest import checksum, read_manifest
from mlxq.storage.formats.source import REPORT
from mlxq.storage.output.files import write_whole

_DEFAULT_WIDTH = " --bits 4"


def _other_source(bound: BoundModel, report: Report) -> str | None:
    """Return the evidence that a checkpoint was made from another model, if there is any."""
    assert report.output
    if (report.source, report.source_commit) != (bound.public_name, bound.folder.commit):
        return "it was made from another model or commit"
    if ("adapter" in report.settings) != bool(bound.adapter):
        return "it was made with another adapter"
    result = bind_model(
        open_model(report.output, Silence(), bound.trust_remote_code, as_stock=True), Silence()
    )
    # A commit identifies a model, but a local folder may have been trained further.
    if report.source_commit and not bound.adapter:
        return None
    source = bound if bound.source.is_downloaded else download_and_bind(bound, Silence())
    difference = difference_from_source(source, result, report, Silence())
    return difference and f"the source has changed since, as {difference}"


def _other_settings(planned: Planned, report: Report, calibration: str | None) -> str | None:
    """Return how a checkpoint differs from what the plan would give, apart from its source."""
    opened, size = planned.reporter.opened, planned.size
    wanted = replace(report, arguments=public_arguments(opened, size))
    if len({x.arguments_text.replace(_DEFAULT_WIDTH, "") for x in (report, wanted)}) > 1:
        return f"it was made with other settings ({report.arguments_text})"
    if size.options.calibration is not None and report.calibration_digest != calibration:
        return "it was made with other calibration data"
    manifest = read_manifest(Folder(size.output))
    written = manifest.settings if manifest else {}
    for name, content in without_local_paths(opened.task.origin.companions()).items():
        if written.get(name, checksum(content)) != checksum(content):
            return f"the source's {name} has changed since"
    if planned.draft and not draft_folder(size.output).exists():
        return "its draft head is gone"
    return None


def _finished(planned: Planned, calibration: str | None) -> Report:
    """Return the report of an existing output, or raise OutputError if it is something else."""
    output = planned.size.output
    try:
        report = Report.load(output)
        why = _other_settings(planned, report, calibration)
        why = why or _other_source(planned.reporter.opened, report)
    except SourceError as error:
        why = str(error)
    if why:
        raise OutputError(
            f"{output} already exists, and {why}; choose another output, or pass --overwrite"
        )
    return replace(report, was_finished=True, command=planned.reporter.opened.task.command)


def _row(report: Report) -> dict[str, Any]:
    assert report.output
    return {
        "name": report.output.name,
        "bytes": report.output_bytes,
        "bpw": figure(report.bits_per_weight),
        "memory": report.memory,
        "read_bytes": report.read_bytes,
        "check": report.check,
        "evaluation": report.evaluation,
    }


def _save_table(report: Report) -> None:
    """Rewrite an existing checkpoint's report, and the part of its card that has the table."""
    folder = report.output
    assert folder
    files = {REPORT: report.to_json()}
    if (folder / CARD).exists():
        card = Card.read(folder / CARD)
        new = Section.generated("quality", quality_section(report))
        old = card.sections.get(new.name)
        blocks = [updated_section(x, new, folder / CARD) if x is old else x for x in card.blocks]
        files[CARD] = replace(card, blocks=blocks).to_bytes()
    if plot := sizes_plot(report, public=False):
        files[PLOT] = plot
    for name, content in files.items():
        write_whole(folder / name, content)


@dataclass(frozen=True)
class Family:
    """The checkpoints of a model that a run finds in its folder, and leaves there.

    Attributes:
        finished: Those that the run was asked for, by their folders.
        others: The model's other sizes.
    """

    finished: dict[Path, Report] = field(default_factory=dict)
    others: list[Report] = field(default_factory=list)

    @classmethod
    def find(
        cls, planned: Sequence[Planned], calibration: str | None, progress: Progress
    ) -> "Family":
        """Look next to the outputs. `calibration` is the digest of the user's data, if any."""
        first = planned[0]
        finished = {}
        for each in planned:
            if each.size.output.exists() and not each.size.options.overwrite:
                finished[each.size.output] = _finished(each, calibration)
                progress.note(f"{each.size.output.name} is finished already, and is kept.")
        others = []
        for folder in family_members(first.size.output.parent):
            if all(folder != each.size.output for each in planned):
                with suppress(SourceError):
                    report = Report.load(folder)
                    if not _other_source(first.reporter.opened, report):
                        others.append(report)
        return cls(finished, others)

    def _table(self, made: Sequence[Report]) -> list[dict[str, Any]] | None:
        rows = [_row(report) for report in (*made, *self.finished.values(), *self.others)]
        return sorted(rows, key=lambda row: (row["bytes"], row["name"])) if len(rows) > 1 else None

    def with_table(self, made: Sequence[Report]) -> list[Report]:
        """Add the table of all the sizes to the reports of new checkpoints."""
        return [replace(report, sizes=self._table(made)) for report in made]

    def update(self, made: Sequence[Report], progress: Progress) -> list[Report]:
        """Give the earlier checkpoints that table too. Return the `finished` ones' reports."""
        sizes = self._table(made)
        for report in (*self.finished.values(), *self.others):
            if report.sizes != sizes:
                try:
                    _save_table(replace(report, sizes=sizes))
                except (OutputError, SourceError) as error:
                    progress.warn(f"The table of sizes is not updated, since {error}.")
        return [replace(report, sizes=sizes) for report in self.finished.values()]
