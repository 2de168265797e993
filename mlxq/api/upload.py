"""Publishing checkpoints, with figures from a proper evaluation."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mlxq.api.baseline import stock_rounding
from mlxq.api.draft import draft_folder
from mlxq.api.evaluate import open_checkpoints
from mlxq.api.open_model import OpenModel
from mlxq.api.options import PathLike
from mlxq.formats.source import REPORT
from mlxq.hub.upload import check_access, check_folder, repo_name, retry_command, upload_folder
from mlxq.methods.table import METHODS, PLAIN
from mlxq.quality.measures import Figures, chief_figures
from mlxq.quality.report import Report, figure
from mlxq.runtime import HubError, OptionError, Progress, SourceError, blaming
from mlxq.runtime.long_work import long_work
from mlxq.tasks.task import Scoring


def _differs_from_stock(report: Report) -> bool:
    method = METHODS.get(report.settings.get("method", ""), PLAIN)
    return method is not PLAIN or report.distillation is not None


def _evaluations(source: OpenModel, reports: Sequence[Report], progress: Progress) -> list[Figures]:
    folders = [report.output for report in reports if report.output]
    models = [each.model for each in open_checkpoints(source, folders, progress)]
    compared = [n for n, report in enumerate(reports) if _differs_from_stock(report)]
    models += [stock_rounding(source.model, models[n]) for n in compared]
    with blaming(SourceError, "cannot run the models"):
        scores = source.task.evaluate(source.model, models, Scoring(progress))
    for number, stock in zip(compared, scores[len(reports) :], strict=True):
        scores[number]["stock"] = chief_figures(stock)
    return [figure(figures) for figures in scores[: len(reports)]]


def with_evaluations(
    source: OpenModel, reports: Sequence[Report], progress: Progress
) -> list[Report]:
    """For the sizes of one run. Their folders' reports are changed too."""
    evaluations, results = _evaluations(source, reports, progress), []
    named = {x.output.name: own for x, own in zip(reports, evaluations, strict=True) if x.output}
    for report, own in zip(reports, evaluations, strict=True):
        assert report.output
        sizes = [
            x | {"evaluation": named.get(x["name"], x["evaluation"])} for x in report.sizes or ()
        ]
        results.append(replace(report, evaluation=own, sizes=sizes or None))
        (staged := report.output / f".{REPORT}").write_bytes(results[-1].to_json())
        staged.replace(report.output / REPORT)
    return results


def _draft_of(report: Report | None, progress: Progress) -> Path | None:
    """The folder of the checkpoint's draft head, if it has one."""
    if not (report and report.output and report.settings.get("draft") == "beside"):
        return None
    folder = draft_folder(report.output)
    if not folder.exists():
        progress.warn(f"The draft head is not uploaded, since {folder} is gone.")
        return None
    check_folder(folder)
    return folder


def upload_reported(
    reports: Sequence[Report], repos: Sequence[str], private: bool, progress: Progress
) -> list[Report]:
    """After a failure, the error has the commands for those that were not reached too."""
    folders, uploaded = [report.output or Path() for report in reports], list[Report]()
    try:
        for report, folder, repo in zip(reports, folders, repos, strict=True):
            url = upload_folder(folder, repo, private, _draft_of(report, progress))
            uploaded.append(replace(report, url=url))
    except HubError as error:
        rest = list(zip(folders, repos, strict=True))[len(uploaded) + 1 :]
        commands = "".join(f" && {retry_command(*each, private)}" for each in rest)
        raise HubError(f"{error}{commands}") from error
    return uploaded


def _with_siblings(report: Report, root: Path) -> list[Report]:
    """The other sizes of its run that still lie beside it."""
    others = [root.with_name(Path(size["name"]).name) for size in report.sizes or ()]
    reports = [Report.load(x) for x in others if x != root and (x / REPORT).exists()]
    return [report, *(other for other in reports if other.sizes == report.sizes)]


@long_work()
def upload_model(
    folder: PathLike,
    repo_id: str,
    private: bool = False,
    *,
    source: PathLike | None = None,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
) -> str:
    """Upload a checkpoint folder in one commit, and return the repo's URL.

    The shards of the checkpoint that it replaces are removed, and no other weights. A card that
    mlxq wrote is pointed at the repo, and loses the rough figures of its smoke check. A draft
    head beside the folder goes to a repo with `-mtp` after this one's name.

    Args:
        source: The model that it was converted from. The card then gets a proper evaluation.
    """
    repo_id, root = repo_name(repo_id), Path(folder).expanduser().absolute()
    progress = progress or Progress()
    check_folder(root)
    report = Report.load(root) if source is not None or (root / REPORT).exists() else None
    if report and source is not None:
        if "adapter" in report.settings:
            raise OptionError(f"{root} holds an adapter, so no --source is what it was made from")
        check_access(repo_id, private)
        revision = None if Path(source).expanduser().exists() else report.source_commit
        opened = OpenModel(source, progress, trust_remote_code, revision)
        with_evaluations(opened.download(), _with_siblings(report, root), progress)
    elif report and not report.evaluation:
        progress.note("The card has no measured figures; --source SOURCE would add them.")
    return upload_folder(root, repo_id, private, _draft_of(report, progress))
