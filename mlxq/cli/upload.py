"""`mlxq upload`, and printing an upload's result for any command."""

from collections.abc import Sequence
from typing import Any

from mlxq.cli.terminal import TerminalProgress, print_lines
from mlxq.publishing.folder import upload_folder
from mlxq.storage.hub.upload_plan import UploadOptions, UploadPlan


def print_plan(plan: UploadPlan) -> None:
    state = "new" if plan.is_new else f"at commit {plan.parent_commit}"
    lines = {
        "Repo": f"{plan.repo_id}, {state}" + (", by a pull request" if plan.create_pr else ""),
        "Access": f"{plan.visibility}, since {plan.reason}",
        "Add": ", ".join(plan.added) or "nothing",
        "Replace": ", ".join(plan.replaced) or "nothing",
        "Delete": ", ".join(plan.deleted) or "nothing",
    }
    print_lines(lines)
    if plan.draft:
        print()
        print_plan(plan.draft)


def print_how_to_open(plans: Sequence[UploadPlan]) -> None:
    """Print the command that makes new repos public, if they are private only as a precaution."""
    if commands := [plan.command_to_open for plan in plans if plan.command_to_open]:
        print("The upload is private. To make it public, run:", " && ".join(commands))


def run(
    progress: TerminalProgress,
    private: bool,
    public: bool,
    force: bool,
    create_pr: bool,
    dry_run: bool,
    **arguments: Any,
) -> None:
    options = UploadOptions(private, public, force, create_pr)
    plans = upload_folder(options=options, progress=progress, dry_run=dry_run, **arguments)
    progress.finish()
    if not dry_run:
        print(*(plan.url for plan in plans), sep="\n")
        print_how_to_open(plans)
        return
    for plan in plans:
        print_plan(plan)
        if len(plans) > 1:
            print()
    print("Dry run:   nothing was changed")
