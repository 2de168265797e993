"""`save`."""

from pathlib import Path

import mlx.nn as nn

from mlxq.runtime.arguments import PathLike, checked_arguments
from mlxq.runtime.long_work import long_work
from mlxq.toolkit.saving import save_model


@checked_arguments
@long_work()
def save(
    model: nn.Module,
    folder: PathLike,
    *,
    source: PathLike | bool | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a model so that `mlxq.load` restores it whole.

    If MLX's own layers can run it, the result is a stock checkpoint.

    Args:
        model: Any module, quantized, pruned or neither.
        folder: The folder to create.
        source: The folder or Hub id whose config and tokenizer belong to the model. A model from
            `mlxq.load` knows its own; False saves without them.
        overwrite: Replace a checkpoint that is there.

    Returns:
        The folder.

    Raises:
        OptionError: The model is prepared for training, or no config describes its shapes.
        QuantizationError: The stock library would not load the result.
        OutputError: The folder exists, or cannot be written.
    """
    return save_model(model, folder, source, overwrite)
