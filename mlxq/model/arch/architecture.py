"""A config together with mlx-lm's code for it."""

import copy
import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.model.arch import config as configs
from mlxq.model.arch.advice import model_predicates
from mlxq.model.arch.config import Config
from mlxq.model.arch.library import mlx_lm
from mlxq.model.arch.opening import Opened, open_in_mlx_lm
from mlxq.model.arch.private import decode_floats, lm_classes
from mlxq.model.arch.transformers_view import add_layer_types
from mlxq.runtime import SourceError, blaming
from mlxq.tensor import matrix_scales
from mlxq.tensor.dtypes import is_float


class Architecture:
    """mlx-lm's code for a config. With `repair`, mlx-lm reads the config as transformers does."""

    library = "mlx-lm"
    # Its loader casts every float to float16, whatever the checkpoint stores.
    always_float16 = False

    def __init__(self, config: Config, model_class: type, arguments: Any, repair: bool) -> None:
        self.config = decode_floats(config)
        self.repairs = repair
        self.model_class = model_class
        self._arguments = arguments
        if repair:
            for section in configs.sections(self.config):
                self._repair(section)

    def __str__(self) -> str:
        return f"{self.library}'s {self.config.get('model_type')}"

    def _repair(self, section: Config) -> None:
        arguments = self._arguments
        if section is not self.config:
            classes = lm_classes(section)
            arguments = classes[1] if classes else None
        known = configs.field_names(arguments)
        # Even if this version accepts both spellings, the versions in apps may know only the older
        # one.
        takes_both = "rope_theta" in known and not configs.has_rope_by_layer(section)
        if "rope_parameters" not in known or takes_both:
            configs.add_rope_settings(section)
        configs.add_scaling_to_rope_parameters(section)
        configs.add_yarn_settings(section)
        add_layer_types(section, known)
        configs.add_window_pattern(section, arguments)
        configs.add_expert_count(section, known)
        configs.add_global_heads(section, known)
        configs.add_feed_forward_width(section, known)

    def with_config(self, config: Config) -> "Architecture":
        """Return the same code for another config, which is used without repairs."""
        twin = copy.copy(self)
        twin.config = config
        return twin

    def with_settings(self, **settings: Any) -> "Architecture":
        """Return a copy with these settings in every section, since loaders read different ones."""
        config = copy.deepcopy(self.config)
        for section in configs.sections(config):
            section |= settings
        return self.with_config(config)

    def with_inferred_tie(self, tensor_names: Iterable[str]) -> "Architecture":
        """Return a copy with a missing tie flag set from the tensors, as defaults differ."""
        config = copy.deepcopy(self.config)
        key = "tie_word_embeddings"
        has_flag = key in configs.field_names(self._arguments)
        if self.repairs and has_flag and config.get(key) is None:
            heads = ("lm_head.weight", "output.weight", "embed_out.weight")
            config[key] = not any(name.endswith(heads) for name in tensor_names)
        return self.with_config(config)

    def build(self) -> nn.Module:
        """Build the module tree. Its parameters are lazy, so it takes no memory."""
        kind = self.config.get("model_type")
        with blaming(SourceError, f"config.json does not describe a valid {kind} model"):
            return self._build().eval()

    def build_blank(self, dtype: mx.Dtype) -> nn.Module:
        """Build the module with all floats as zeros of this type, which take no memory when run."""

        def blank(array: mx.array) -> mx.array:
            zero = mx.array(0, dtype if is_float(array.dtype) else array.dtype)
            return mx.broadcast_to(zero, array.shape)

        return self.build().apply(blank)

    def load_stock(self, folder: Path, strict: bool) -> nn.Module:
        """Load a checkpoint as a user of the library would, without reading any weights yet."""
        # A model_file only gets this far if the user has trusted it.
        return mlx_lm().utils.load_model(folder, True, strict, trust_remote_code=True)[0]

    def open_as_user(self, folder: Path, trusted: bool) -> Opened:
        """Open a checkpoint that has a tokenizer, using the library's public `load`."""
        return open_in_mlx_lm(folder, trusted)

    def _build(self) -> nn.Module:
        configs.add_required(self.config, self._arguments)
        return self.model_class(self._arguments.from_dict(copy.deepcopy(self.config)))

    def sanitize(self, module: nn.Module, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        return module.sanitize(weights) if hasattr(module, "sanitize") else weights

    def logits(self, module: nn.Module, tokens: mx.array, cache: Any = None) -> mx.array:
        return module(tokens) if cache is None else module(tokens, cache=cache)

    def make_cache(self, module: nn.Module) -> Any:
        return mlx_lm().models.cache.make_prompt_cache(module)

    def kept_in_own_type(self, module: nn.Module, names: Iterable[str]) -> set[str]:
        """Return the names that `cast_predicate` excludes from casting, such as router biases."""
        predicates = model_predicates(module, "cast_predicate")
        return {name for name in names if not all(may_cast(name) for may_cast in predicates)}

    def matrix_scale_name(self, module: nn.Module, path: str, layer: nn.Module) -> str:
        """Return the loader's name for a layer's NVFP4 per-matrix scale, if it supports one."""
        name = matrix_scales.LARGEST
        quantize = getattr(layer, "to_quantized", None)
        return name if quantize and name in inspect.signature(quantize).parameters else ""

    def attach_matrix_scales(self, module: nn.Module, factors: dict[str, mx.array]) -> None:
        """Attach the per-matrix factors, by path, to the layers that hold NVFP4 codes."""
        layers = dict(module.named_modules())
        name = matrix_scales.LARGEST
        for path, factor in factors.items():
            setattr(layers[path], name, matrix_scales.as_stored(name, factor))
            layers[path].freeze()

    @property
    def context_length(self) -> int:
        return int(
            configs.setting(self.config, "max_position_embeddings", "n_positions") or 1 << 30
        )

    def stop_tokens(self) -> Any:
        return configs.setting(self.config, "eos_token_id")

    def lost_towers(self, module: nn.Module) -> list[str]:
        """List the sections of the config whose towers this module lacks."""
        paths = " ".join(path for path, _ in module.named_modules())
        return [f"{kind}_config" for kind in ("vision", "audio") if f"{kind}_tower" not in paths]
