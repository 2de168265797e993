"""Reading an adapter's files, and producing the tensors of the fine-tuned model."""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlxq.runtime import SourceError, blaming
from mlxq.storage.formats.adapters import updates
from mlxq.storage.formats.adapters.experts import EXPERT_FACTOR, with_trained_experts
from mlxq.storage.formats.adapters.names import Names
from mlxq.storage.formats.folder import Folder
from mlxq.storage.formats.known_settings import MLX_LORA, PEFT, check_settings
from mlxq.storage.formats.tables import head_name, head_name_beside, same_values, table_name
from mlxq.tensor.checks import checked
from mlxq.tensor.lazy import LazyTensor

Tensors = dict[str, LazyTensor]

_CONFIG = "adapter_config.json"
_MLX_WEIGHTS = "adapters.safetensors"
_PEFT_WEIGHTS = "adapter_model.safetensors"
_WEIGHTS = (_MLX_WEIGHTS, _PEFT_WEIGHTS, "weights.safetensors")
# mlx-vlm's default.
_EARLY_ALPHA = 0.1
# Maps each part of a layer's update to a pattern for the end of its tensor name.
_PARTS = {
    "a": r"A|lora_(embedding_)?[aA](\.weight)?",
    "b": r"B|lora_(embedding_)?[bB](\.weight)?",
    "bias": r"lora_B\.bias",
    "lengths": r"m|lora_magnitude_vector(\.weight)?",
    "rows": r"(token_adapter\.)?trainable_tokens_delta",
}
_PART = re.compile(rf"(.+?)\.(?:{'|'.join(f'(?P<{k}>{v})' for k, v in _PARTS.items())})")
_WRAPPER = re.compile(
    r"\.(default|base_layer|original_layer|token_adapter(?=\.base_layer)|modules_to_save)(?=\.|$)"
)


@dataclass(frozen=True)
class Merged:
    """The tensors that an adapter changes or adds, and the config settings that change too."""

    tensors: Tensors
    settings: dict[str, Any]


class Adapter:
    """A LoRA or DoRA adapter (arXiv:2106.09685, arXiv:2402.09353).

    PEFT uses the source's tensor names. mlx-lm uses the model's names after `sanitize`.
    """

    def __init__(self, folder: Folder) -> None:
        files = [n for n in (folder.chosen, *_WEIGHTS) if n and n in folder.names]
        if _CONFIG not in folder.names or not files:
            raise SourceError(
                f"{folder} is not an adapter: it needs {_CONFIG}, "
                f"and {_MLX_WEIGHTS} or {_PEFT_WEIGHTS}"
            )
        self._config = folder.json(_CONFIG)
        self.folder = folder
        self.is_peft = "peft_type" in self._config or files[0] == _PEFT_WEIGHTS
        # mlx-vlm's earlier format has its settings at the top, and calls the factors A and B.
        self.is_early_mlx_vlm = "rank" in self._config and "lora_parameters" not in self._config
        self._check_settings()
        self._file = folder.path(files[0])
        stat = self._file.stat()
        self.fingerprint = str((self._config, stat.st_size, stat.st_mtime_ns))
        self._whole: Tensors = {}
        self._parts: dict[str, Tensors] = defaultdict(dict)
        self._tables: set[str] = set()
        # For each module of fused experts, the factors by their nesting depth in PEFT's wrappers.
        self._experts: dict[str, dict[tuple[int, str], LazyTensor]] = defaultdict(dict)
        for key, entry in folder.header(files[0]).items():
            name = _WRAPPER.sub("", key.removeprefix("base_model.model."))
            if match := EXPERT_FACTOR.fullmatch(key.removeprefix("base_model.model.")):
                place = len(match["depth"]), match["factor"]
                self._experts[match["path"]][place] = checked(key, entry.lazy())
            elif (match := _PART.fullmatch(name)) and self._has_part(match):
                part = next(part for part in _PARTS if match[part])
                self._parts[match[1]][part] = checked(key, entry.lazy())
                if "lora_embedding" in name:
                    self._tables.add(match[1])
            elif ".original_module." not in name:
                self._whole[name] = checked(key, entry.lazy())
        if not (self._parts or self._whole or self._experts):
            raise SourceError(f"the adapter {folder} holds no tensors")

    def _has_part(self, match: re.Match[str]) -> bool:
        """In other formats, a plain `A` or `B` is a trained parameter of the model itself."""
        return self.is_early_mlx_vlm or not match[0].endswith((".A", ".B"))

    def digest(self) -> str:
        with self._file.open("rb") as file:
            return str((self._config, hashlib.file_digest(file, "sha256").hexdigest()))

    def _check_settings(self) -> None:
        config = self._config
        where = f"the adapter {self.folder}"
        kind = config.get("peft_type", "LORA")
        if kind != "LORA":
            raise SourceError(f"{self.folder} is a {kind} adapter; mlxq merges only LoRA and DoRA")
        remedy = "merge it with the library that trained it, and convert the result"
        if self.is_peft:
            check_settings(config, PEFT, where, remedy)
        else:
            known = {**dict.fromkeys(config, ".*"), "fine_tune_type": "lora|dora|full"}
            check_settings(config, known, where, remedy)
            parameters = config.get("lora_parameters")
            if isinstance(parameters, dict):
                check_settings(parameters, MLX_LORA, where, remedy)

    def _peft_scale(self, path: str, rank: int) -> float:
        patterns = (self._config.get("alpha_pattern") or {}).items()
        alphas = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", path))
        alpha = next(alphas, self._config["lora_alpha"])
        return float(alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank))

    def _with_peft_factors(
        self, path: str, weight: LazyTensor, a: mx.array, b: mx.array, lengths: mx.array | None
    ) -> LazyTensor:
        scale = self._peft_scale(path, len(a))
        is_table = path in self._tables
        if a.ndim != 2 or len(weight.shape) != 2:
            raise SourceError(f"the adapter's LoRA on {path}, which is no matrix, cannot be merged")
        # One flag covers all layers, but GPT-2 has both orientations. So use it only for square
        # matrices.
        square = len(b) == a.shape[1]
        flag = bool(self._config.get("fan_in_fan_out"))
        transposed = is_table or (flag if square else weight.shape[0] != len(b))
        start = str(self._config.get("init_lora_weights")).lower()
        if start in ("pissa", "olora"):
            if is_table:
                raise SourceError(f"the adapter's {start} on the embedding {path} cannot be merged")
            weight = updates.without_start(path, weight, start, len(a), scale, transposed)
        factors = (a.T, scale * b.T) if transposed else (scale * b, a)
        weight = updates.plus_product(path, weight, *factors)
        if lengths is None:
            return weight
        stretch = updates.with_column_lengths if transposed else updates.with_row_lengths
        return stretch(weight, lengths)

    def _with_mlx_factors(
        self, path: str, weight: LazyTensor, a: mx.array, b: mx.array, is_table: bool
    ) -> LazyTensor:
        config = self._config
        if self.is_early_mlx_vlm:
            b = b * (config.get("alpha", _EARLY_ALPHA) / config["rank"])
        else:
            b = b * config["lora_parameters"]["scale"]
        if a.ndim == 3:  # A stack of experts.
            return updates.plus_product(path, weight, b, a)
        if is_table:
            return updates.plus_product(path, weight, a, b)
        return updates.plus_product(path, weight, b.T, a.T)

    def _trained_tokens(self, path: str) -> list[int]:
        indices = self._config["trainable_token_indices"]
        if isinstance(indices, dict):
            [indices] = [
                tokens for key, tokens in indices.items() if f".{path}".endswith(f".{key}")
            ]
        return list(indices)

    def _trained_weight(self, path: str, weight: LazyTensor, is_table: bool) -> LazyTensor:
        parts = {k: t.read().astype(mx.float32) for k, t in self._parts[path].items()}
        rows = parts.get("rows")
        if rows is not None:
            indices = self._trained_tokens(path)
            in_range = 0 <= min(indices) <= max(indices) < weight.rows
            if rows.shape != (len(indices), weight.width) or not in_range:
                raise SourceError(f"the adapter's trainable_token_indices do not fit {path}")
            return updates.with_rows(weight, indices, rows)
        a = parts["a"]
        b = parts["b"]
        lengths = parts.get("lengths")
        is_dora = self._config.get("use_dora") or self._config.get("fine_tune_type") == "dora"
        if is_dora and lengths is None:
            raise SourceError(f"the adapter says that it is DoRA, and has no magnitudes for {path}")
        if self.is_peft:
            return self._with_peft_factors(path, weight, a, b, lengths)
        weight = self._with_mlx_factors(path, weight, a, b, is_table)
        return weight if lengths is None else updates.with_row_lengths(weight, lengths)

    def _trained_bias(self, path: str, bias: LazyTensor) -> LazyTensor:
        parts = self._parts[path]
        scale = self._peft_scale(path, parts["a"].shape[0])
        return updates.plus(bias, scale * parts["bias"].read().astype(mx.float32))

    def _trained_experts(self, path: str, tensors: Tensors) -> Tensors:
        stored = {key: x.read().astype(mx.float32) for key, x in self._experts[path].items()}
        depths = sorted({depth for depth, _ in stored}, reverse=True)
        factors = [(stored[depth, "A"], stored[depth, "B"]) for depth in depths]
        targets = [f".{name}" for name in self._config.get("target_parameters") or ()]
        targets = [x for x in targets if f".{path}".endswith(x.rpartition(".")[0])]
        if not targets:
            # PEFT targets both automatically if `target_modules` names the MLP's layers.
            targets = [".gate_up_proj", ".up_proj", ".down_proj"]
        version = re.findall(r"\d+", str(self._config.get("peft_version", "0")))
        is_early = list(map(int, version[:2])) < [0, 19]
        return with_trained_experts(tensors, path, factors, targets, self._peft_scale, is_early)

    def _is_own_copy(self, name: str) -> bool:
        """Whether PEFT trained a separate copy of this tensor, which is no longer tied."""
        path = name.rpartition(".")[0]
        return any(path.endswith(key) for key in self._config.get("modules_to_save") or ())

    def _is_idle(self, path: str) -> bool:
        """Whether B is still zero, as in a layer that the model never calls."""
        b = self._parts[path].get("b")
        return b is not None and not mx.any(b.read())

    def _trained(self, base: Tensors, tables: Collection[str], tied: tuple[str, ...]) -> Tensors:
        names = Names(base)
        result = dict(base)
        resizable = {table_name(base), head_name(base)}

        def find(name: str) -> str:
            if key := names.find(name):
                return key
            raise SourceError(
                f"the adapter changes {name}, which the model lacks; is it the adapter's base?"
            )

        for name in sorted(self._whole, key=self._is_own_copy):
            key = find(name)
            tensor = self._whole[name]
            old = base[key]
            # PEFT may have added rows for new tokens.
            kept_axes = slice(1 if self.is_peft and key in resizable else 0, None)
            if tensor.shape[kept_axes] != old.shape[kept_axes]:
                raise SourceError(f"the adapter's {name} is {tensor.shape}, not {old.shape}")
            shared = key in tied and not self._is_own_copy(name)
            result |= dict.fromkeys(tied if shared else [key], tensor)
        untrained = {x for x in self._parts if not names.find(f"{x}.weight") and self._is_idle(x)}
        for path, parts in self._parts.items():
            if path in untrained and len(untrained) < len(self._parts):
                continue
            with blaming(SourceError, f"the adapter {self.folder} is not valid for {path}"):
                key = find(f"{path}.weight")
                result[key] = self._trained_weight(path, result[key], path in tables)
                if "bias" in parts:
                    key = key.removesuffix("weight") + "bias"
                    if key not in result:
                        raise SourceError(f"the adapter has a lora_bias, and {path} has no bias")
                    result[key] = self._trained_bias(path, result[key])
        for path in self._experts:
            with blaming(SourceError, f"the adapter {self.folder} is not valid for {path}"):
                result |= self._trained_experts(path, result)
        return result

    def _head_follows_table(self, table: str, head: str) -> bool:
        """Whether tied layers stay tied.

        They do if PEFT is told to tie them, or only tokens are trained.
        """
        names = Names([table, head])
        with_tokens = {
            names.find(f"{p}.weight") for p, parts in self._parts.items() if "rows" in parts
        }
        return bool(self._config.get("ensure_weight_tying")) or with_tokens - {None} == {table}

    def merged(self, tensors: Mapping[str, LazyTensor], tables: Collection[str] = ()) -> Merged:
        """Merge the adapter.

        `tables` has the embeddings' paths, because mlx-lm does not mark them.
        """
        base = dict(tensors)
        settings: dict[str, Any] = {}
        table = table_name(base)
        head = head_name(base)
        is_tied = self.is_peft and table and not head
        if table and is_tied:
            head = head_name_beside(table)
            base[head] = base[table]
        trained = self._trained(base, tables, (table, head) if table and head and is_tied else ())
        if table and head and is_tied:
            if self._head_follows_table(table, head) or same_values(trained[table], trained[head]):
                del trained[head]
            else:
                settings["tie_word_embeddings"] = False
        if table and trained[table].shape[0] != base[table].shape[0]:
            settings["vocab_size"] = trained[table].shape[0]
        return Merged({k: t for k, t in trained.items() if t is not tensors.get(k)}, settings)
