"""LoRA and DoRA adapters of mlx-lm and of PEFT, merged into tensors as those are read."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

import mlx.core as mx

from mlxq.formats.folder import Folder
from mlxq.runtime.errors import SourceError
from mlxq.runtime.streams import evaluated
from mlxq.tensor.checks import checked
from mlxq.tensor.lazy import LazyTensor, widest_encoding

_CONFIG, _MLX_WEIGHTS, _PEFT_WEIGHTS = (
    "adapter_config.json",
    "adapters.safetensors",
    "adapter_model.safetensors",
)
_FACTOR = re.compile(
    r"(.+)\.(?:lora_(?:embedding_)?([aAbB])|(m|lora_magnitude_vector))(?:\.default)?(?:\.weight)?"
)


@dataclass(frozen=True)
class _Update:
    """`left @ right` is added to the weight. DoRA then sets the length of each row."""

    left: mx.array
    right: mx.array
    lengths: mx.array | None

    def merged_into(self, name: str, weight: LazyTensor) -> LazyTensor:
        shape = (*self.left.shape[:-1], self.right.shape[-1])
        if shape != weight.shape or self.left.shape[-1] != self.right.shape[-2]:
            raise SourceError(f"the adapter makes {name} {shape}, and the model has {weight.shape}")
        left = evaluated(self.left.reshape(-1, self.left.shape[-1]))
        right = evaluated(self.right.reshape(-1, *self.right.shape[-2:]))
        height, lengths = shape[-2], evaluated(self.lengths)

        def merge(rows: mx.array, start: int) -> mx.array:
            stop = start + len(rows)
            updates = [
                left[max(start, i * height) : min(stop, (i + 1) * height)] @ right[i]
                for i in range(start // height, -(-stop // height))
            ]
            merged = rows.astype(mx.float32) + mx.concatenate(updates)
            if lengths is not None:
                merged *= (lengths[start:stop] * mx.rsqrt(mx.square(merged).sum(-1)))[:, None]
            return merged.astype(rows.dtype)

        return replace(weight.map(merge), encoding=widest_encoding([weight]))


class Adapter:
    """PEFT names the source's tensors. mlx-lm names the model's, after `sanitize`."""

    def __init__(self, folder: Folder) -> None:
        files = [n for n in (folder.chosen, _MLX_WEIGHTS, _PEFT_WEIGHTS) if n and n in folder.names]
        if _CONFIG not in folder.names or not files:
            raise SourceError(
                f"{folder} is not an adapter: it needs {_CONFIG}, "
                f"and {_MLX_WEIGHTS} or {_PEFT_WEIGHTS}"
            )
        self._config, self.folder = folder.json(_CONFIG), folder
        self.is_peft = "peft_type" in self._config or files[0] == _PEFT_WEIGHTS
        if (kind := self._config.get("peft_type", "LORA")) != "LORA":
            raise SourceError(f"{folder} is a {kind} adapter, and only LoRA and DoRA can be merged")
        stat = folder.path(files[0]).stat()
        self.fingerprint = str((self._config, stat.st_size, stat.st_mtime_ns))
        self._whole: dict[str, LazyTensor] = {}
        self._factors: dict[str, dict[str, LazyTensor]] = defaultdict(dict)
        for key, entry in folder.header(files[0]).items():
            name, tensor = key.removeprefix("base_model.model."), checked(key, entry.lazy())
            if match := _FACTOR.fullmatch(name):
                self._factors[match[1]][(match[2] or "m").lower()] = tensor
                self._factors[match[1]] |= {"embedding": tensor} if "lora_embedding" in name else {}
            else:
                self._whole[re.sub(r"\.(base_layer|modules_to_save(\.default)?)\.", ".", name)] = (
                    tensor
                )
        if not self._factors and not self._whole:
            raise SourceError(f"the adapter {folder} holds no tensors")

    def _peft_update(self, path: str, a: mx.array, b: mx.array, m: mx.array | None) -> _Update:
        config, rank = self._config, len(a)
        patterns = (config.get("alpha_pattern") or {}).items()
        alphas = (
            alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", path)
        )
        b = (
            b
            * next(alphas, config["lora_alpha"])
            / (math.sqrt(rank) if config.get("use_rslora") else rank)
        )
        if not (config.get("fan_in_fan_out") or "embedding" in self._factors[path]):
            return _Update(b, a, m)
        if m is not None:
            raise SourceError(f"DoRA on the transposed weight of {path} cannot be merged")
        return _Update(a.T, b.T, None)

    def _update(self, path: str, is_table: bool) -> _Update:
        try:
            parts = {k: t.read().astype(mx.float32) for k, t in self._factors[path].items()}
            a, b, m = parts["a"], parts["b"], parts.get("m")
            if self.is_peft:
                return self._peft_update(path, a, b, m)
            b = b * self._config["lora_parameters"]["scale"]
        except (KeyError, TypeError, ValueError, re.error) as error:
            raise SourceError(
                f"the adapter {self.folder} lacks a valid {error} for {path}"
            ) from None
        if a.ndim == 3:
            return _Update(b, a, m)
        return _Update(a, b, m) if is_table else _Update(b.T, a.T, m)

    def merged(
        self, tensors: Mapping[str, LazyTensor], tables: frozenset[str] = frozenset()
    ) -> dict[str, LazyTensor]:
        """The tensors that the adapter changes. `tables` has the paths of embeddings."""

        def find(name: str) -> str:
            spellings = (
                name,
                f"model.{name}",
                name.partition(".")[2],
                name.replace("transformer.", "model."),
            )
            if found := next((each for each in spellings if each in tensors), None):
                return found
            raise SourceError(
                f"the adapter changes {name}, which the model lacks; is it the adapter's base?"
            )

        changed = {}
        for name, tensor in self._whole.items():
            if tensor.shape != (old := tensors[find(name)]).shape:
                raise SourceError(
                    f"the adapter's {name} is {tensor.shape}, and the model has {old.shape}"
                )
            changed[find(name)] = tensor
        for path in self._factors:
            name = find(f"{path}.weight")
            changed[name] = self._update(path, path in tables).merged_into(
                name, changed.get(name, tensors[name])
            )
        return changed
