"""A model to read. Its config is read immediately, and its tensors on demand."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from mlxq.runtime import OptionError, Progress, SourceError
from mlxq.runtime.streams import parallel_map
from mlxq.storage.formats.chat_template import with_findable_template
from mlxq.storage.formats.companions import (
    TOKENIZER,
    companion_files,
    custom_vocabularies,
    has_vocabulary,
    is_template,
    is_tokenizer_file,
    module_folders,
    read_companion,
)
from mlxq.storage.formats.folder import Folder
from mlxq.storage.formats.mlx_checkpoint import MLX, read_mlx
from mlxq.storage.formats.packed import ACTIVATION_SCALES
from mlxq.storage.formats.quantization import coded_format, is_stale, pop_settings
from mlxq.storage.formats.readers import MISREAD_BY_STOCK, READERS, Stored
from mlxq.storage.formats.shards import is_counted, module_files, read_entries, weight_files
from mlxq.storage.formats.tekken import TEKKEN, tokenizer_files
from mlxq.storage.formats.tensor_files import Entry
from mlxq.storage.formats.text import json_bytes
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.scheme import Scheme

CONFIG = "config.json"
REPORT = "mlxq_report.json"
# The first file describes the layers of a model from `mlxq.save`. The second name is the prefix of
# shards that only mlxq can run.
LAYERS = "mlxq_layers.json"
OWN_SHARDS = "mlxq_model"
_TEXT_SETTING = re.compile(r"(bos|eos|pad)_token_id|transformers_version|_name_or_path|use_cache")


def _read_config(folder: Folder) -> dict[str, Any]:
    weights = [name for name in folder.names if name.endswith((".safetensors", ".bin"))]
    if "adapter_config.json" in folder.names and all("adapter" in name for name in weights):
        raise SourceError(
            f"{folder} is a LoRA adapter, not a model; give its base model as the source, with "
            f"--adapter {folder}"
        )
    if "model_index.json" in folder.names and CONFIG not in folder.names:
        raise SourceError(
            f"{folder} is a diffusers pipeline, which none of the stock loaders supports"
        )
    if CONFIG not in folder.names:
        raise SourceError(f"{folder} has no {CONFIG}; give the folder of a Hugging Face model")
    return folder.json(CONFIG)


class Source:
    """A folder of safetensors files. Creating one downloads no weights.

    Attributes:
        config: The model's config, without its quantization.
        format: The name of the quantized format, or None for floats and FP8.
    """

    module_files: Sequence[str] = ()

    def __init__(self, folder: Folder, progress: Progress) -> None:
        self.folder = folder
        self._progress = progress
        self.config = self._read_config()
        self._quantization = pop_settings(self.config, folder)
        self.weight_files = weight_files(folder, progress)
        self.module_files = module_files(folder)
        if self._quantization and is_stale(self._quantization, folder, self.weight_files):
            progress.note(
                "The config says that the model is quantized, but its weights are floats."
            )
            self._quantization = {}
        self.format = coded_format(self._quantization, folder, self.weight_files)

    def _read_config(self) -> dict[str, Any]:
        return _read_config(self.folder)

    @property
    def is_encoded(self) -> bool:
        """Whether the weights are anything but plain floats."""
        return bool(self.format or self._quantization)

    @property
    def mlx_scheme(self) -> Scheme | None:
        """The scheme that the config of an MLX checkpoint names for the whole model."""
        if self.format != MLX:
            return None
        stated = self._quantization
        with suppress(OptionError):
            return Scheme.for_mlx(
                stated.get("bits"), stated["group_size"], stated.get("mode", "affine")
            )
        return None

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def location(self) -> Path:
        """The path that an output must not replace."""
        return self.folder.root

    @property
    def owns_folder(self) -> bool:
        """Whether the folder's card and licence are this model's."""
        return True

    @property
    def stated_metadata(self) -> dict[str, Any]:
        """Card metadata that the weights file itself contains, such as a licence."""
        return {}

    @property
    def nbytes(self) -> int:
        return sum(map(self.folder.size, [*self.weight_files, *self.module_files]))

    @property
    def is_downloaded(self) -> bool:
        return all((self.folder.root / name).exists() for name in self.weight_files)

    @property
    def is_streamed(self) -> bool:
        return any(map(self.folder.is_streamed, self.weight_files))

    @property
    def is_from_mlx(self) -> bool:
        """Whether MLX wrote the files."""
        first = self.weight_files[0]
        says_so = (
            first.endswith(".safetensors") and self.folder.metadata(first).get("format") == "mlx"
        )
        return self.format == MLX or says_so

    def places(self, file: str) -> dict[str, tuple[int, int]]:
        """Return the offset and size of each tensor in one of the weight files."""
        return {name: (x.offset, x.nbytes) for name, x in self.folder.header(file).items()}

    def download(self) -> None:
        self.folder.fetch([*self.weight_files, *self.module_files, *self._companions])
        vars(self).pop("_entries", None)  # Those that were read from headers alone have no data.

    @cached_property
    def _companions(self) -> list[str]:
        return companion_files(self.folder, self.config)

    @property
    def code_files(self) -> list[str]:
        return [name for name in self._companions if name.endswith(".py")]

    def companions(self) -> dict[str, bytes]:
        """Read the files that accompany the weights, such as the tokenizer and the licence."""
        self.folder.fetch(self._companions)
        files = {name: read_companion(self.folder, name) for name in self._companions}
        files = self._from_tekken | self._empty_modules | files
        return with_findable_template(files, self.folder)

    @property
    def _empty_modules(self) -> dict[str, bytes]:
        """A config for each normalisation step, whose empty folder git and the Hub cannot store."""
        modules = module_folders(self.folder) if self.owns_folder else {}
        empty = (path for path, kind in modules.items() if kind == "Normalize")
        return {f"{path}/{CONFIG}": json_bytes({}) for path in empty}

    @cached_property
    def _from_tekken(self) -> dict[str, bytes]:
        if TEKKEN not in self._companions or TOKENIZER in self._companions:
            return {}
        return tokenizer_files(self.folder, self._progress)

    @property
    def has_tokenizer(self) -> bool:
        return any(map(is_tokenizer_file, self._companions))

    @property
    def has_vocabulary(self) -> bool:
        """Whether it has a whole tokenizer, and not just the settings of one."""
        return has_vocabulary(self._companions) or bool(self._custom_vocabularies)

    @property
    def _custom_vocabularies(self) -> set[str]:
        return custom_vocabularies(self.folder, self.code_files)

    def fingerprint(self) -> str:
        """Return a string that changes when the source does, without reading any weights."""
        names = [*self.weight_files, *self.module_files]
        config = self.config
        if self.folder.commit:
            # Makers keep editing a new release's card, template and stop tokens. A long conversion
            # survives that, since the finished layers remain valid.
            names += self.code_files
            config = {key: x for key, x in config.items() if not _TEXT_SETTING.fullmatch(key)}
        else:
            names += self._companions
        return str([config, self._quantization, names, list(map(self.folder.stamp, names))])

    def digest(self) -> str:
        """Hash everything that defines the model. A copy of the model has the same digest."""

        companions = {*self.code_files, *self._custom_vocabularies}
        companions |= {x for x in self._companions if is_tokenizer_file(x) or is_template(x)}
        companions -= {name for name in companions if "/" in name}
        files = sorted(
            parallel_map(self.folder.sha256, [*self.weight_files, *self.module_files, *companions])
        )
        facts = json.dumps([self.config, self._quantization, files], sort_keys=True, default=str)
        return hashlib.sha256(facts.encode()).hexdigest()

    @cached_property
    def _entries(self) -> dict[str, Entry]:
        return self._read_entries()

    def _read_entries(self) -> dict[str, Entry]:
        entries = read_entries(self.folder, self.weight_files, self._progress)
        for file in self.module_files:
            module = file.partition("/")[0]
            entries |= {f"{module}.{name}": x for name, x in self.folder.header(file).items()}
        return entries

    def tensor_names(self) -> list[str]:
        return [name for file in self.weight_files for name in self.folder.header(file)]

    def stored_tensors(self) -> dict[str, LazyTensor]:
        """Return the tensors as stored. A Hub model's tensors read as zeros until `download`."""
        if self.weight_files[0].startswith(OWN_SHARDS):
            raise SourceError(f"{self.folder} has layers that only mlxq.load can run")
        return {name: entry.lazy() for name, entry in self._entries.items()}

    def joined(
        self, tensors: dict[str, LazyTensor], shapes: Mapping[str, tuple[int, ...]] | None = None
    ) -> dict[str, LazyTensor]:
        """Join each weight of an MLX checkpoint with its scales and biases."""
        return read_mlx(tensors, self._quantization, shapes)

    def _content(self, name: str) -> bytes:
        entry = self._entries[name]
        return self.folder.part(self._file_of[name], entry.offset, entry.nbytes).tobytes()

    @cached_property
    def _file_of(self) -> dict[str, str]:
        return {name: file for file in self.weight_files for name in self.folder.header(file)}

    def tensors(self, unpack_ternary: bool = True) -> dict[str, LazyTensor]:
        """Return the decoded tensors by their Hugging Face names."""
        stored = Stored(
            self.format,
            self.stored_tensors(),
            self._entries,
            self._quantization,
            self._content,
            unpack_ternary,
        )
        with self.folder.keeping_reads():  # A reader inspects a few values from all over the model.
            return READERS[self.format](stored)

    @property
    def has_fp8(self) -> bool:
        return any(entry.is_fp8 for entry in self._entries.values())

    def stock_settings(self) -> dict[str, Any] | None:
        """Return the config keys that a stock loader needs, or None if it misreads the files."""
        entries = self._entries
        repeats = sum(len(self.folder.header(name)) for name in self.weight_files) > len(entries)
        # The loader mistakes GPTQ for AWQ, and assumes that FP8 is E4M3 with float scales in blocks
        # of 128.
        odd_types = any(e.dtype in ("F8_E5M2", "F8_E8M0", "U8") for e in entries.values())
        odd_fp8 = odd_types or self._quantization.get("weight_block_size") != [128, 128]
        # It also drops AWQ's activation scales silently.
        scaled = any(map(ACTIVATION_SCALES.fullmatch, entries))
        if repeats or (self.has_fp8 and odd_fp8) or scaled or self.format in MISREAD_BY_STOCK:
            return None
        keys = ["quantization_config"]
        if self.format == MLX:
            keys.append("quantization")
        return dict.fromkeys(keys, self._quantization) if self._quantization else {}

    @property
    def may_lack_shards(self) -> bool:
        return not is_counted(self.folder, self.weight_files)

    def stored_sizes(self, names: Collection[str]) -> Counter[str]:
        """Count the bytes of each named tensor, its scales and zero points included."""
        sizes: Counter[str] = Counter()
        for name, entry in self._entries.items():
            owners = name, re.sub("_(blocks|scales|(weight_)?scale(_inv|_2)?)$", "", name)
            layer = re.sub(r"\.(weight\..+|\w+)$", ".weight", name)
            sizes[next((owner for owner in owners if owner in names), layer)] += entry.nbytes
        return sizes
