"""A GGUF file, or a split set of them, as a source."""

import math
import re
from collections import Counter
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

import gguf
import mlx.core as mx
import numpy as np

from mlxq.runtime import Progress, SourceError, blaming, some_of
from mlxq.storage.formats.companions import TOKENIZER, licence_files
from mlxq.storage.formats.folder import Folder
from mlxq.storage.formats.gguf.config import rebuild_config
from mlxq.storage.formats.gguf.header import MAX_HEADER_BYTES, StoredTensor, read_gguf
from mlxq.storage.formats.gguf.names import restored, tensor_name
from mlxq.storage.formats.gguf.tokenizer import special_ids, tokenizer_files
from mlxq.storage.formats.source import Source
from mlxq.storage.formats.tensor_files import Entry
from mlxq.tensor.ggml import CODECS, repack_mxfp4
from mlxq.tensor.lazy import Encoding, LazyTensor
from mlxq.tensor.scheme import Scheme

_FLOAT_KINDS = ("F32", "F16", "BF16", "F64")
_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


def _files(folder: Folder) -> list[str]:
    def parts(name: str) -> tuple[str, ...]:
        match = _PART.search(name)
        if not match:
            return (name,)
        numbers = range(1, int(match[1]) + 1)
        return tuple(f"{name[: match.start()]}-{n:05d}-of-{match[1]}.gguf" for n in numbers)

    present = [name for name in folder.names if name.endswith(".gguf") and "mmproj" not in name]
    sets = sorted(set(map(parts, [folder.chosen] if folder.chosen else present)))
    if len(sets) != 1:
        names = some_of((each[0] for each in sets), 30)
        raise SourceError(f"{folder} holds {len(sets)} GGUF models ({names}); give {folder}/FILE")
    if missing := [name for name in sets[0] if name not in folder.names]:
        raise SourceError(f"{folder} lacks {some_of(missing)}; it has {some_of(present, 30)}")
    return list(sets[0])


def _lazy(stored: StoredTensor, folder: Folder) -> LazyTensor:
    kind = stored.kind.name
    shape = stored.shape
    file = stored.path if stored.path.exists() else None
    name = stored.path.relative_to(folder.root).as_posix()
    reader = folder.reader(name, stored.offset, stored.nbytes)
    if kind in _FLOAT_KINDS:
        return Entry(kind, shape, file, stored.offset, reader).lazy()
    rows = math.prod(shape[:-1])
    raw = Entry("U8", (rows, stored.nbytes // rows), file, stored.offset, reader).lazy().open()
    if kind == "MXFP4":
        return LazyTensor.of_codes(
            shape, mx.float16, kind, Scheme("mxfp4"), lambda *span: repack_mxfp4(raw(*span))
        )
    codec = CODECS.get(kind.lower())
    if codec and codec.group_size == 32:
        scheme = Scheme.for_mlx(codec.bits, 32)
        return LazyTensor.of_codes(
            shape, mx.float16, kind, scheme, lambda *span: codec.repack(raw(*span))
        )

    def values(start: int, stop: int) -> mx.array:
        try:
            return mx.array(gguf.dequantize(np.array(raw(start, stop)), stored.kind), mx.float32)
        except NotImplementedError:
            raise SourceError(f"the gguf package cannot decode tensors of type {kind}") from None

    bits = int(re.findall(r"\d+", kind)[0])
    return LazyTensor(shape, mx.float16, lambda: values, Encoding(kind, bits, 32))


class GGUFSource(Source):
    def __init__(self, folder: Folder, progress: Progress) -> None:
        self.folder = folder
        self._progress = progress
        self._quantization = {}
        self.weight_files = _files(folder)
        self._metadata: dict[str, Any] = {}
        self._stored: dict[str, StoredTensor] = {}
        factors = None
        for name in reversed(self.weight_files):
            with folder.beginning(name, MAX_HEADER_BYTES) as file:
                metadata, stored = read_gguf(file, folder.root / name)
            self._metadata, self._stored = self._metadata | metadata, self._stored | stored
            if rope := self._stored.pop("rope_freqs.weight", None):
                factors = folder.part(name, rope.offset, rope.nbytes).view(np.float32)
        self.config = rebuild_config(self._metadata, self._stored, factors)
        self.config |= special_ids(self._metadata)
        quantized = any(tensor.kind.name not in _FLOAT_KINDS for tensor in self._stored.values())
        self.format = "GGUF" if quantized else None

    @property
    def name(self) -> str:
        return _PART.sub("", Path(self.weight_files[0]).name).removesuffix(".gguf")

    @property
    def location(self) -> Path:
        return self.folder.root / self.weight_files[0]

    @property
    def owns_folder(self) -> bool:
        return bool(self.folder.repo_id or not self.folder.chosen)

    @property
    def stated_metadata(self) -> dict[str, Any]:
        keys = {"license": "license", "language": "languages", "tags": "tags"}
        keys |= {"license_name": "license.name", "license_link": "license.link"}
        return {name: self._metadata.get(f"general.{key}") for name, key in keys.items()}

    @cached_property
    def _companions(self) -> list[str]:
        return sorted(licence_files(self.folder)) if self.owns_folder else []

    def _original_tokenizer(self) -> dict[str, Any] | None:
        """Read a tokenizer.json that is stored beside the file."""
        return self.folder.json(TOKENIZER) if TOKENIZER in self.folder.names else None

    @cached_property
    def _tokenizer_files(self) -> dict[str, bytes]:
        return tokenizer_files(self._metadata, self._original_tokenizer)

    def companions(self) -> dict[str, bytes]:
        return super().companions() | self._tokenizer_files

    @property
    def has_tokenizer(self) -> bool:
        return bool(self._tokenizer_files)

    @property
    def has_vocabulary(self) -> bool:
        return self.has_tokenizer

    def places(self, file: str) -> dict[str, tuple[int, int]]:
        path = self.folder.root / file
        return {name: (x.offset, x.nbytes) for name, x in self._stored.items() if x.path == path}

    def stock_settings(self) -> None:
        return None

    @property
    def may_lack_shards(self) -> bool:
        return False

    def tensor_names(self) -> list[str]:
        return [tensor_name(name, self.config["model_type"]) for name in self._stored]

    def tensors(self, unpack_ternary: bool = True) -> dict[str, LazyTensor]:
        config = self.config
        named = {tensor_name(k, config["model_type"]): t for k, t in self._stored.items()}
        with blaming(SourceError, f"the tensors of {self.location} do not fit its metadata"):
            return {
                name: restored(name, _lazy(stored, self.folder), config)
                for name, stored in named.items()
            }

    def stored_sizes(self, names: Collection[str]) -> Counter[str]:
        model_type = self.config["model_type"]
        return Counter({tensor_name(k, model_type): t.nbytes for k, t in self._stored.items()})
