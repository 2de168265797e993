"""Finding out which kind of model a source is."""

import pkgutil
import re
from importlib import import_module

import mlxq.tasks
from mlxq.model.arch.library import INSTALL_VLM, mlx_vlm
from mlxq.model.arch.origin import Origin
from mlxq.runtime import SourceError
from mlxq.tasks.task import Task


def _task_classes() -> list[type[Task]]:
    names = (module.name for module in pkgutil.iter_modules(mlxq.tasks.__path__))
    modules = [import_module(f"mlxq.tasks.{name}") for name in names]
    return sorted((m.TASK for m in modules if hasattr(m, "TASK")), key=lambda task: task.precedence)


def find_task(origin: Origin) -> Task:
    """Return the first task that claims the source.

    If none does, raise a SourceError with the reason.
    """
    config = origin.source.config
    folder = origin.source.folder
    classes = str(config.get("architectures"))
    head = re.search(r"\w+For(\w+Classification|QuestionAnswering)", classes)
    for cls in _task_classes():
        if head and not (cls.keeps_heads or origin.has_custom_code):
            continue
        if task := cls.claim(origin):
            return task
    if head:
        remedy = (
            "the only supported classifiers are rerankers with one label: BERT, XLM-RoBERTa and "
            "ModernBERT"
        )
        if not mlx_vlm():
            remedy += f", after {INSTALL_VLM}"
        raise SourceError(f"{folder} is a {head[0]}, whose head the output would lack; {remedy}")
    kind = config["model_type"]
    if mlx_vlm():
        raise SourceError(
            f"neither mlx-lm nor mlx-vlm has model_type {kind!r}, though newer releases may; from "
            "mlx-audio, mlxq only supports Whisper"
        )
    raise SourceError(
        f"mlx-lm cannot run this model of type {kind!r}; if it is a newer generator, a vision or "
        f"an embedding model, run {INSTALL_VLM} to get mlx-vlm"
    )
