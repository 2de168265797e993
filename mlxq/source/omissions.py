"""The parts of a source that a model would leave out, though its user has not allowed that."""

from collections.abc import Iterator, Mapping

from mlxq.model.arch.advice import tower_layers
from mlxq.model.arch.binding import Binding
from mlxq.model.arch.config import Config, setting
from mlxq.model.arch.library import INSTALL_VLM, mlx_vlm
from mlxq.model.arch.unused import (
    Omissions,
    dropped_with_towers,
    lost_tower_tensors,
    unplaced_tensors,
)
from mlxq.runtime import OptionError, some_of
from mlxq.storage.formats.tables import head_name, same_values, table_name
from mlxq.tasks.task import Task
from mlxq.tensor.lazy import LazyTensor


def _is_tied_head(name: str, tensors: Mapping[str, LazyTensor], config: Config) -> bool:
    """Whether it only repeats the token table. Codes of a tied head are that table, rounded."""
    table = table_name(tensors)
    if table is None or name != head_name(tensors):
        return False
    if setting(config, "tie_word_embeddings") and tensors[name].encoding:
        return True
    return same_values(tensors[table], tensors[name])


def _tower_message(task: Task, names: list[str]) -> str:
    if mlx_vlm():
        cause = "that no stock library has a place for under this config;"
    else:
        cause = f"that needs mlx-vlm; run {INSTALL_VLM}, or"
    return (
        f"{task.origin.source.folder} has a vision or audio tower ({some_of(names, 1)}) {cause} "
        "take the language model alone with --text-only"
    )


def unasked_omissions(
    task: Task, binding: Binding, tensors: Mapping[str, LazyTensor], omissions: Omissions
) -> Iterator[str]:
    """Yield a message, with its remedy, for lost towers and for other lost tensors.

    Args:
        tensors: The source's, by its own names.

    Raises:
        OptionError: The model needs its tower, or a pattern of `drop` matches nothing.
    """
    architecture = task.architecture
    model = binding.model
    if omissions.text_only and tower_layers(model.module, model.layers):
        raise OptionError(f"{architecture} needs its tower, so it takes no --text-only")
    settled = omissions.allowed(tensors, binding.dropped)
    if towers := [name for name in lost_tower_tensors(binding) if name not in settled]:
        yield _tower_message(task, towers)
        settled |= dropped_with_towers(tensors, binding.dropped)
    dropped = [name for name in binding.dropped if name not in settled]
    unplaced = [
        name
        for name in unplaced_tensors(architecture.config, binding)
        if name not in settled and not _is_tied_head(name, tensors, architecture.config)
    ]
    if lost := task.check_dropped(dropped, unplaced):
        yield (
            f"{architecture} has no place for {some_of(lost)} under this config, and computes "
            "something else without that; --drop PATTERN leaves it out all the same"
        )
