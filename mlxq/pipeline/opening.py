"""A model by name: its files, its architecture and, on demand, its weights and tokenizer."""

import os
from functools import cached_property

from mlxq.arch.binding import Binding, bind
from mlxq.arch.find import find_architecture
from mlxq.arch.tokenizer import Tokenizer
from mlxq.formats.adapter import Adapter
from mlxq.formats.detect import open_source
from mlxq.formats.folder import Folder
from mlxq.hub.download import locate
from mlxq.nn._lazy_model import LazyModel
from mlxq.runtime.errors import SourceError
from mlxq.runtime.progress import Progress
from mlxq.tensor.lazy import LazyTensor


class OpenModel:
    """Creating one reads the config, and refuses what cannot be read, but downloads no weights."""

    def __init__(
        self,
        where: Folder | str | os.PathLike[str],
        progress: Progress,
        trust_remote_code: bool = False,
        revision: str | None = None,
        adapter: str | os.PathLike[str] | None = None,
    ) -> None:
        self.folder = where if isinstance(where, Folder) else locate(where, revision)
        self.source = open_source(self.folder, progress)
        self.architecture = find_architecture(self.source, trust_remote_code, progress)
        self.trust_remote_code = trust_remote_code
        self._adapter = None if adapter is None else Adapter(locate(adapter))

    def fingerprint(self) -> str:
        return self.source.fingerprint() + (self._adapter.fingerprint if self._adapter else "")

    def download(self) -> "OpenModel":
        self.source.download()
        return self

    @cached_property
    def tensors(self) -> dict[str, LazyTensor]:
        """By the source's own names."""
        return self.source.tensors()

    def bind(self) -> Binding:
        """A new module tree on every call."""
        adapter = self._adapter
        merged = adapter.merged(self.tensors) if adapter and adapter.is_peft else {}
        binding = bind(self.architecture, self.tensors | merged)
        if lost := merged.keys() & binding.dropped:
            raise SourceError(f"the adapter changes {min(lost)}, which this model does not use")
        if adapter and not adapter.is_peft:
            model = binding.model
            model.tensors |= adapter.merged(model.tensors, model.embeddings)
        return binding

    @cached_property
    def binding(self) -> Binding:
        return self.bind()

    @property
    def model(self) -> LazyModel:
        return self.binding.model

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.source, self.architecture, self.trust_remote_code)
