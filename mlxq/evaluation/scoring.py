"""Scoring models against their source: checkpoints in files, or modules in memory."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxq.evaluation.saving import save_scores
from mlxq.evaluation.task_scores import TaskRequest
from mlxq.model.arch.kv_cache import check_kv_bits
from mlxq.model.engine.layers import unreached_parts
from mlxq.model.engine.model import LazyModel
from mlxq.nn.module_tree import deep_copy, is_packed, leaves
from mlxq.quality.agreement import NotLoadable
from mlxq.quality.behaviour import PROBES_KEY, TASKS_KEY
from mlxq.quality.metrics import Metrics, inputs_of
from mlxq.runtime import OptionError, Progress, Silence, SourceError, blaming, some_of
from mlxq.runtime.arguments import MOST_TOKENS, PathLike, check_range
from mlxq.runtime.clock import TimeEstimator
from mlxq.source.binding import BoundModel, download_and_bind
from mlxq.source.opening import OpenedSource, Provenance, open_model
from mlxq.source.stock_checks import verify_reading
from mlxq.storage.formats.families import family_members
from mlxq.storage.formats.mlx_checkpoint import MLX
from mlxq.storage.formats.text import read_text
from mlxq.tasks.task import EvaluationRequest, Task

# A folder or a Hub id, a module, or a module with its tokenizer, as `load` returns them.
Model: TypeAlias = PathLike | nn.Module | tuple[nn.Module, Any]
_MOST_WINDOWS = 1_000_000


@dataclass(frozen=True)
class Score:
    """One model's size, and its metrics against the source, the main one first."""

    name: str
    bytes: int
    bpw: float
    metrics: Metrics


def evaluation_data(text: PathLike | None, data: PathLike | None) -> Path | None:
    """Return the path of `--text` or `--data`, after checking that it is usable."""
    if text is not None and data is not None:
        raise OptionError("--text cannot be combined with --data")
    given = data if text is None else text
    if given is None:
        return None
    path = Path(given).expanduser()
    if not path.exists():
        raise SourceError(f"cannot read {path}: there is no such file")
    if text is not None and path.is_file() and not read_text(path).strip():
        raise SourceError(f"{path} has no text")
    return path


def _download_and_verify(opened: OpenedSource, progress: Progress) -> BoundModel:
    bound = download_and_bind(opened, progress)
    try:
        verify_reading(bound, progress)
    except NotLoadable as error:
        if opened.source.format == MLX:
            progress.warn(f"{opened.task.library} cannot load {opened.folder}: {error}.")
    return bound


def open_checkpoints(
    source: OpenedSource, names: Sequence[PathLike], progress: Progress
) -> list[BoundModel]:
    """Open checkpoints as their stock loader reads them."""
    others = [open_model(name, progress, source.trust_remote_code, as_stock=True) for name in names]
    return [_download_and_verify(other, progress) for other in others]


class _InFiles:
    """A model to compare, which is read one layer at a time."""

    def __init__(self, opened: OpenedSource) -> None:
        self.opened = opened
        self.task = opened.task
        self.name = opened.source.name
        self.where = str(opened.folder)
        self.is_quantized = opened.source.format is not None
        self.bound: BoundModel | None = None

    @property
    def nbytes(self) -> int:
        return self.opened.source.nbytes

    def parameters(self, model: LazyModel) -> int:
        return sum(tensor.size for tensor in model.tensors.values())

    def read(self, progress: Progress) -> LazyModel:
        self.bound = _download_and_verify(self.opened, progress)
        return self.bound.model


class _InMemory:
    """A model to compare. A copy is run, so that the program can keep using the original."""

    def __init__(self, module: nn.Module, task: Task, name: str) -> None:
        self._module = module
        self.task = task
        self.name = self.where = name
        self.is_quantized = any(map(is_packed, module.modules()))
        self.bound: BoundModel | None = None

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for _, array in tree_flatten(self._module.parameters()))

    def parameters(self, model: LazyModel) -> int:
        sizes = {name: array.size for name, array in tree_flatten(self._module.parameters())}
        for path, layer in leaves(self._module).items():
            if is_packed(layer):
                sizes[f"{path}.weight"] = sizes[f"{path}.weight"] * 32 // layer.bits
                sizes |= {f"{path}.scales": 0, f"{path}.biases": 0}
        return sum(sizes.values())

    def read(self, progress: Progress) -> LazyModel:
        return LazyModel.of(deep_copy(self._module).eval(), self.task.forward)


def _is_path(model: object) -> bool:
    return isinstance(model, str | os.PathLike)


def _is_one_model(models: object) -> bool:
    if _is_path(models) or isinstance(models, nn.Module):
        return True
    is_pair = isinstance(models, tuple) and len(models) == 2 and isinstance(models[0], nn.Module)
    return is_pair and not _is_one_model(models[1])  # type: ignore[index]


def _or_its_sizes(model: Any) -> list[Any]:
    """Return the checkpoints of a family's folder, or else the model itself."""
    return (family_members(Path(model).expanduser()) if _is_path(model) else []) or [model]


def _distinct_names(models: Sequence[_InFiles | _InMemory]) -> list[str]:
    """Return the models' names, with the whole path or Hub id for those that share one."""
    counts = Counter(model.name for model in models)
    return [model.name if counts[model.name] == 1 else model.where for model in models]


def _task_of_module(model: Any, trust_remote_code: bool) -> Task | None:
    """Return the task of a module from `mlxq.load`, or the task of its tokenizer's folder."""
    module, tokenizer = model if isinstance(model, tuple) else (model, None)
    if not isinstance(module, nn.Module):
        raise OptionError(f"give a folder, a Hub id or a module to evaluate, and not {model!r}")
    if provenance := vars(module).get(Provenance.KEY):
        return provenance.task
    where = getattr(tokenizer, "name_or_path", None)
    return open_model(where, Silence(), trust_remote_code).task if where else None


def _open_all(
    models: Sequence[Any], revision: str | None, trust_remote_code: bool, progress: Progress
) -> list[_InFiles | _InMemory]:
    """Open the source, which comes first, and the others. No weights are downloaded yet."""
    in_files = {}
    tasks = {}
    for number, model in enumerate(models):
        if not _is_path(model):
            tasks[number] = _task_of_module(model, trust_remote_code)
        elif number == 0:
            in_files[number] = _InFiles(open_model(model, progress, trust_remote_code, revision))
        else:
            in_files[number] = _InFiles(
                open_model(model, progress, trust_remote_code, as_stock=True)
            )
    known = [*(model.task for model in in_files.values()), *filter(None, tasks.values())]
    if not known:
        raise OptionError(
            "these modules have no known tokenizer; give one of them as (model, tokenizer), or as "
            "a folder, or load it with mlxq.load"
        )
    opened: list[_InFiles | _InMemory] = []
    for number, model in enumerate(models):
        if number in in_files:
            opened.append(in_files[number])
        else:
            module = model[0] if isinstance(model, tuple) else model
            name = f"model {number}" if number else "the source"
            opened.append(_InMemory(module, tasks[number] or known[0], name))
    return opened


def _warn_of_unreached(
    where: str, model: LazyModel, library: str, task: Task, metrics: Metrics, progress: Progress
) -> None:
    parts = unreached_parts(model, task.examples(metrics))
    if not parts:
        return
    message = (
        f"The figures of {where} come from {inputs_of(metrics)}, which does not reach its "
        f"quantized {some_of(parts)}."
    )
    if library == "mlx-vlm" and "pictures" not in metrics:
        message += " No image or audio was tried."
    progress.warn(message)


def _for_harness(
    request: TaskRequest, models: Sequence[_InFiles | _InMemory]
) -> list[OpenedSource]:
    opened: list[OpenedSource] = []
    for model in models:
        if not isinstance(model, _InFiles):
            raise OptionError(f"tasks= needs models in files, and {model.name} is in memory")
        request.check(model.opened)
        source = model.opened.source
        if opened and (source.format not in (None, MLX) or source.location.is_file()):
            raise OptionError(f"--tasks scores MLX checkpoints, and {model.where} is not one")
        opened.append(model.opened)
    return opened


def evaluate(
    source: Model,
    checkpoints: Model | Sequence[Model],
    *,
    text: PathLike | None,
    data: PathLike | None,
    windows: int | None,
    length: int | None,
    probes: bool,
    kv_bits: int | None,
    tasks: str | Sequence[str] | None,
    task_limit: int | None,
    revision: str | None,
    trust_remote_code: bool,
    progress: Progress,
    saves: bool = False,
) -> list[Score]:
    """Score each checkpoint against the source. `mlxq.evaluate_models` documents the arguments.

    Args:
        saves: Keep figures that a card could show in the checkpoints' reports.
    """
    progress = TimeEstimator(progress)
    check_range("--windows", windows, 1, _MOST_WINDOWS)
    check_range("--length", length, 2, MOST_TOKENS)
    request = EvaluationRequest(progress, evaluation_data(text, data), windows, length, kv_bits)
    check_kv_bits(kv_bits)
    if kv_bits and tasks is not None:
        raise OptionError("--tasks cannot be combined with --kv-bits")
    harness = TaskRequest.of(tasks, task_limit)
    listed: Any = [checkpoints] if _is_one_model(checkpoints) else checkpoints
    listed = [model for each in listed for model in _or_its_sizes(each)]
    reference, *others = _open_all([source, *listed], revision, trust_remote_code, progress)
    if reference.is_quantized and not kv_bits:
        progress.warn(
            f"{reference.where} is itself quantized, so these figures are differences from it, and "
            "not losses. To compare checkpoints, give their float model first."
        )

    # Score all the models on one task, so that their metrics are comparable.
    task = reference.task
    is_whole = []
    for other in others:
        shared = reference.task.shared_with(other.task)
        if shared is None:
            raise SourceError(f"{other.where} is another kind of model than {reference.where}")
        is_whole.append(shared is reference.task)
        if shared is not reference.task and task is reference.task:
            progress.warn(f"{other.where} lacks its source's tower, so only text can be scored.")
            task = shared

    in_files = _for_harness(harness, [reference, *others]) if harness else []
    if kv_bits:
        for other in others:
            other.task.check_kv_bits(kv_bits)

    models = [other.read(progress) for other in others]
    reference_model = reference.read(progress)
    # Extra metrics, each with one value per checkpoint.
    further: dict[str, Sequence[Any]] = {}
    if harness:  # Run the tasks first, so that a wrong task name fails early.
        folders = [opened.source.location for opened in in_files[1:]]
        further[TASKS_KEY] = harness.scores(in_files[0], folders, progress)
    scored = models
    if kv_bits:
        further["kv_bits"] = [kv_bits] * len(models)
        pairs = zip(others, models, strict=True)
        scored = [other.task.with_quantized_cache(model, kv_bits) for other, model in pairs]
    scores = []
    with blaming(SourceError, "cannot run the models"):
        all_metrics = task.evaluate(reference_model, scored, request)
        if probes:
            further[PROBES_KEY] = task.probe(reference_model, scored, request)
        for key, values in further.items():
            for metrics, value in zip(all_metrics, values, strict=True):
                metrics[key] = value
        rows = zip(others, _distinct_names(others), models, all_metrics, is_whole, strict=True)
        for other, name, model, metrics, whole in rows:
            _warn_of_unreached(other.where, model, other.task.library, task, metrics, progress)
            parameters = reference.parameters(reference_model) if whole else other.parameters(model)
            scores.append(Score(name, other.nbytes, 8 * other.nbytes / parameters, metrics))
    is_standard = not (request.data or windows or length or kv_bits) and all(is_whole)
    if saves and is_standard and reference.bound:
        scored_files = [(x.bound, y) for x, y in zip(others, all_metrics, strict=True) if x.bound]
        if folders_saved := save_scores(reference.bound, scored_files):
            names = some_of(folder.name for folder in folders_saved)
            progress.note(f"The figures are saved in the report of {names}, for an upload's card.")
    return scores
