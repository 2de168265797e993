"""Which reader a folder needs."""

from mlxq.formats.folder import Folder
from mlxq.formats.mistral import MistralSource, has_mistral_layout
from mlxq.formats.source import Source
from mlxq.runtime import Progress


def open_source(folder: Folder, progress: Progress) -> Source:
    names = [folder.chosen] if folder.chosen else folder.names
    kinds = {name.rpartition(".")[2] for name in names}
    if "gguf" in kinds and "safetensors" not in kinds:
        from mlxq.formats.gguf.source import GGUFSource

        return GGUFSource(folder, progress)
    if has_mistral_layout(folder):
        return MistralSource(folder, progress)
    return Source(folder, progress)
