"""Scores from lm-evaluation-harness, through mlx-lm's own adapter.

The harness seeds the process's generators, sets up logging and prints progress bars. So it runs in
a child process, which this module also is: it reads a request from stdin, and writes a file.
"""

import importlib.util
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlxq.runtime import OptionError, SourceError
from mlxq.runtime.children import ChildFailed, run_child, serve_parent
from mlxq.runtime.cpu.process import tune_cpu

# By a task's name: the harness's own table, with keys such as `acc,none` and `acc_stderr,none`.
Scores = dict[str, dict[str, Any]]
_SUFFIXES = (".yaml", ".yml")


def task_names(tasks: str | Sequence[str] | None) -> list[str]:
    """Return the names of `--tasks`, with each task file as an absolute path.

    Raises:
        OptionError: A file is missing, or the harness is not installed.
    """
    if tasks is None:
        return []
    names = [name.strip() for name in (tasks.split(",") if isinstance(tasks, str) else tasks)]
    if not any(names):
        raise OptionError("--tasks needs a name, such as arc_easy, or a task's YAML file")
    if importlib.util.find_spec("lm_eval") is None:
        raise OptionError("--tasks needs lm-evaluation-harness; run `pip install 'mlxq[tasks]'`")
    files = {name: Path(name).expanduser() for name in names if name.lower().endswith(_SUFFIXES)}
    for file in files.values():
        if not file.is_file():
            raise OptionError(f"cannot read the task {file}: there is no such file")
    return [str(files[x].absolute()) if x in files else x for x in dict.fromkeys(names) if x]


def run_tasks(
    folders: Sequence[Path], tasks: Sequence[str], limit: int | None, trusted: bool
) -> list[Scores]:
    """Score the models in these folders, one in memory at a time.

    Args:
        limit: The most items of each task.
        trusted: The models' own code may run.

    Raises:
        SourceError: A task is unknown, its data cannot be had, or mlx-lm cannot run a model.
    """
    request = {"folders": [*map(str, folders)], "tasks": tasks, "limit": limit, "trusted": trusted}
    try:
        return json.loads(run_child(__name__, json.dumps(request).encode()))
    except ChildFailed as cause:
        raise SourceError(f"lm-evaluation-harness fails: {cause}") from None


def _score(folders: list[str], tasks: list[str], limit: int | None, trusted: bool) -> list[Scores]:
    tune_cpu()
    from mlxq.arch.library import mlx_lm

    mlx_lm()
    import lm_eval
    from lm_eval.tasks import TaskManager
    from mlx_lm.evaluate import MLXLM

    # Listing the harness's own thousands of tasks takes many seconds.
    manager = TaskManager(include_defaults=not all(map(os.path.isabs, tasks)))
    manager.load(tasks)  # An unknown name is refused before any model is read.
    scores = []
    for folder in folders:
        model = MLXLM(folder, trust_remote_code=trusted)
        results = lm_eval.simple_evaluate(
            model=model,
            tasks=tasks,
            task_manager=manager,
            limit=limit,
            apply_chat_template=model.use_chat_template,
            log_samples=False,
        )
        scores.append(results["results"])
        del model
    return scores


if __name__ == "__main__":
    serve_parent(lambda request: json.dumps(_score(**json.loads(request)), default=float).encode())
