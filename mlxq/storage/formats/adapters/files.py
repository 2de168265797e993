"""The tokenizer, chat template and settings that a trainer saves beside an adapter."""

from mlxq.storage.formats.chat_template import templates_of, with_templates
from mlxq.storage.formats.companions import (
    has_vocabulary,
    is_tokenizer_file,
    is_usage_file,
    read_companion,
)
from mlxq.storage.formats.folder import Folder


def trained_files(folder: Folder) -> dict[str, bytes]:
    """Read those of a folder's files that take the place of the base model's."""
    names = [name for name in folder.names if is_tokenizer_file(name) or is_usage_file(name)]
    folder.fetch(names)
    return {name: read_companion(folder, name) for name in names}


def with_trained_files(base: dict[str, bytes], trained: dict[str, bytes]) -> dict[str, bytes]:
    """Replace the base's files. A chat template stays unless `trained` has one of the same name."""
    if not trained:
        return base
    kept = base
    if has_vocabulary(trained):  # A loader could mix the files of two tokenizers.
        kept = {name: content for name, content in base.items() if not is_tokenizer_file(name)}
    templates = templates_of(base, "the base model") | templates_of(trained, "the adapter")
    return with_templates(kept | trained, templates, "the adapter")
