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
    """Save a model so that `mlxq.load` can restore it completely.

    If MLX's own layers can run it, the result is a stock checkpoint.

    Args:
        model: Any module, whether or not it is quantized or pruned.
        folder: The folder to create.
        source: The folder or Hub id with the model's config and tokenizer. A model from `mlxq.load`
            remembers its source. Pass False to save without them.
        overwrite: Replace an existing checkpoint.

    Returns:
        The folder.

    Raises:
        OptionError: The model is prepared for training, or no config describes its shapes.
        QuantizationError: The stock library would not load the result.
        OutputError: The folder exists, or cannot be written.
    """
    return save_model(model, folder, source, overwrite)
