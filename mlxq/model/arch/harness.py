"""Scores from lm-evaluation-harness, through mlx-lm's own adapter."""

import importlib.util
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mlxq.model.arch.library import PLAIN_TOKENIZER, mlx_lm
from mlxq.model.arch.stock import loadable_path
from mlxq.model.arch.tokenizer import with_fixed_date
from mlxq.runtime import OptionError

# The harness's results for each task, with keys such as `acc,none` and `acc_stderr,none`.
Scores = dict[str, dict[str, Any]]
# A model and its tokenizer.
Loaded = tuple[Any, Any]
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


def load_checkpoint(folder: Path, trusted: bool) -> Loaded:
    """Load a checkpoint with stock mlx-lm."""
    settings = {"trust_remote_code": trusted, **PLAIN_TOKENIZER}
    with loadable_path(folder) as path:
        return mlx_lm().load(str(path), tokenizer_config=settings, trust_remote_code=trusted)


def score_models(
    loaders: Sequence[Callable[[], Loaded]], tasks: Sequence[str], limit: int | None
) -> list[Scores]:
    """Score some models, one in memory at a time. This is for a child process only.

    The harness seeds the process's generators, sets up logging and prints progress bars. mlx-lm's
    adapter takes only a path, so the `load` that it calls is replaced.

    Args:
        limit: The largest number of items to score in each task.
    """
    mlx_lm()
    import lm_eval
    from lm_eval.tasks import TaskManager
    from mlx_lm import evaluate as adapter

    # Listing the harness's own thousands of tasks takes many seconds.
    manager = TaskManager(include_defaults=not all(map(os.path.isabs, tasks)))
    manager.load(tasks)  # Refuse an unknown name before any model is loaded.
    adapter.load = lambda loader, **_: loader()
    scores = []
    for loader in loaders:
        model = adapter.MLXLM(loader)
        with_fixed_date(model.tokenizer)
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
