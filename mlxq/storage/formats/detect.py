"""Choosing the reader for a folder."""

from mlxq.runtime import Progress
from mlxq.storage.formats.folder import Folder
from mlxq.storage.formats.mistral import MistralSource, has_mistral_layout
from mlxq.storage.formats.source import Source


def open_source(folder: Folder, progress: Progress) -> Source:
    names = [folder.chosen] if folder.chosen else folder.names
    kinds = {name.rpartition(".")[2] for name in names}
    if "gguf" in kinds and "safetensors" not in kinds:
        from mlxq.storage.formats.gguf.source import GGUFSource

        return GGUFSource(folder, progress)
    if has_mistral_layout(folder):
        return MistralSource(folder, progress)
    return Source(folder, progress)
