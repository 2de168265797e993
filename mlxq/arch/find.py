"""Choosing the code for a source, from its config alone."""

from mlxq.arch.architecture import Architecture, custom_classes, lm_classes
from mlxq.formats.source import Source
from mlxq.runtime.errors import SourceError
from mlxq.runtime.progress import Progress


def find_architecture(source: Source, trust_remote_code: bool, progress: Progress) -> Architecture:
    config = source.config
    if config.get("model_file") is not None:
        if not trust_remote_code:
            raise SourceError(
                f"{source.folder} builds its model with its own code (model_file "
                f"{config['model_file']!r}); read it, and pass --trust-remote-code to run it"
            )
        return Architecture(config, *custom_classes(source))
    if not isinstance(model_type := config.get("model_type"), str):
        raise SourceError(f"config.json of {source.folder} names no model_type")
    if classes := lm_classes(config):
        return Architecture(config, *classes)
    raise SourceError(f"mlx-lm has no model_type {model_type!r}; a newer mlx-lm may")
