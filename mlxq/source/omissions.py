"""Finding the parts of a source that a model would omit without the user's permission."""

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
    """Whether a head only repeats the embedding.

    A quantized tied head is the embedding, rounded.
    """
    table = table_name(tensors)
    if table is None or name != head_name(tensors):
        return False
    if setting(config, "tie_word_embeddings") and tensors[name].encoding:
        return True
    return same_values(tensors[table], tensors[name])


def _tower_message(task: Task, names: list[str]) -> str:
    if mlx_vlm():
        cause = "that no stock library supports with this config;"
    else:
        cause = f"that needs mlx-vlm; run {INSTALL_VLM}, or"
    return (
        f"{task.origin.source.folder} has a vision or audio tower ({some_of(names, 1)}) {cause} "
        "take the language model alone with --text-only"
    )


def unasked_omissions(
    task: Task, binding: Binding, tensors: Mapping[str, LazyTensor], omissions: Omissions
) -> Iterator[str]:
    """Yield a message with a remedy for omitted towers, and one for other omitted tensors.

    Args:
        tensors: The source's tensors, by their own names.

    Raises:
        OptionError: The model needs its tower, or a pattern of `drop` matches nothing.
    """
    architecture = task.architecture
    model = binding.model
    if omissions.text_only and tower_layers(model.module, model.layers):
        raise OptionError(f"{architecture} needs its tower, so --text-only cannot be used")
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
            f"{architecture} does not use {some_of(lost)} with this config, so the output would "
            "be a different model; pass --drop PATTERN to leave it out anyway"
        )
