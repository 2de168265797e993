"""What to do with a finished checkpoint: the last lines of the summary."""

import shlex
from pathlib import Path

from mlxq.model.arch.drafter import draft_folder
from mlxq.quality.report import Report
from mlxq.runtime.commands import as_flags, command_line, installed_command

# LM Studio lists the models in PUBLISHER/MODEL folders of this one.
_LM_STUDIO = "~/.lmstudio/models"


def short_path(path: Path) -> str:
    """Return a path relative to the current folder, if it is inside that."""
    if not path.is_relative_to(Path.cwd()):
        return str(path)
    relative = str(path.relative_to(Path.cwd()))
    return f"./{relative}" if relative.startswith("-") else relative


def _command_to_try(report: Report, output: str, source: str, trusted: bool) -> str:
    operands = {"generate": [output, "--prompt", "Hello"], "evaluate": [source, output]}
    arguments = operands.get(report.command, [output])
    if trusted and report.command in operands:
        arguments.append("--trust-remote-code")
    return command_line(report.command, *arguments)


def _server_command(report: Report, folder: Path, trusted: bool) -> str:
    """Return the stock server's command, with the settings that the memory was planned for."""
    has_draft = "draft" in report.settings
    flags: dict[str, object] = {"model": short_path(folder), **report.generation_settings}
    flags["draft_model"] = short_path(draft_folder(folder)) if has_draft else None
    flags["trust_remote_code"] = trusted or None
    package = "mlx_vlm" if has_draft or report.library == "mlx-vlm" else "mlx_lm"
    return shlex.join([installed_command(f"{package}.server"), *as_flags(flags)])


def next_steps(report: Report, source: str, trusted: bool) -> dict[str, str]:
    folder = report.output
    assert folder
    lines = {"Try it": _command_to_try(report, short_path(folder), source, trusted)}
    if report.command == "generate":
        is_listed = folder.parent.parent == Path(_LM_STUDIO).expanduser()
        lines["LM Studio"] = (
            "it is listed under My Models"
            if is_listed
            else f"move the folder into {_LM_STUDIO}/local/"
        )
        lines["Serve it"] = _server_command(report, folder, trusted)
    return lines
