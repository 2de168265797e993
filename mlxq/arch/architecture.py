"""A config, and mlx-lm's code for it."""

import copy
import importlib.util
import sys
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlxq.arch import config as configs
from mlxq.arch.advice import own_predicates
from mlxq.arch.library import mlx_lm
from mlxq.formats.source import Source
from mlxq.nn._modules import leaves, takes_mode
from mlxq.plan.plan import Plan
from mlxq.runtime.errors import OptionError, SourceError, blaming
from mlxq.tensor.scheme import Scheme

# mlx-swift-lm's text models of these families look layers up without `language_model.`.
_UNPREFIXED_IN_SWIFT = ("gemma", "mistral", "ministral")


def lm_classes(config: configs.Config) -> tuple[type, type] | None:
    """mlx-lm's Model and ModelArgs, if it has them."""
    try:
        return mlx_lm().utils._get_classes(config)
    except (ValueError, AttributeError, KeyError, TypeError):
        return None


def custom_classes(source: Source) -> tuple[type, type]:
    """The classes of the repo's own `model_file`. This runs its code."""
    name = source.config["model_file"]
    if name not in source.folder.names:
        raise SourceError(f"{source.folder} lacks its model_file {name!r}")
    mlx_lm()
    spec = importlib.util.spec_from_file_location("mlxq_custom_model", source.folder.path(name))
    if spec is None or spec.loader is None:
        raise SourceError(f"the model_file {name!r} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.Model, module.ModelArgs


class Architecture:
    """A text generator of mlx-lm's. `task` tells the subclasses apart."""

    library = "mlx-lm"
    task = "text-generation"
    # What `forward` gives for text: "logits", "embeddings", or None where text is no input.
    output: str | None = "logits"

    def __init__(self, config: configs.Config, model_class: type, arguments: type) -> None:
        self.config = mlx_lm().utils._decode_tagged_floats(copy.deepcopy(config))
        self._model_class, self._arguments = model_class, arguments

    def repair_config(self) -> None:
        """Make it mean to the stock loader what it means to transformers."""
        for section in configs.sections(self.config):
            own = lm_classes(section)
            arguments = self._arguments if section is self.config else own and own[1]
            if "rope_parameters" not in configs.field_names(arguments):
                configs.add_rope_settings(section)
            configs.add_window_pattern(section, arguments)

    def change(self, **settings: Any) -> None:
        """Of the language model. The loaders differ on the section that they read."""
        for section in self.language_sections:
            section |= settings

    @property
    def context_length(self) -> int:
        keys = ("max_position_embeddings", "n_positions")
        return int(configs.setting(self.config, *keys) or 1 << 30)

    @property
    def writes_text(self) -> bool:
        return self.output == "logits"

    @property
    def language_sections(self) -> list[configs.Config]:
        return configs.sections(self.config)

    def infer_tie(self, tensor_names: Iterable[str]) -> None:
        """With no tie flag the libraries' defaults differ, so let the tensors decide."""
        key = "tie_word_embeddings"
        if key in configs.field_names(self._arguments) and self.config.get(key) is None:
            heads = ("lm_head.weight", "output.weight", "embed_out.weight")
            self.config[key] = not any(name.endswith(heads) for name in tensor_names)

    def build(self) -> nn.Module:
        """The module tree. Its parameters are lazy, so it takes no memory."""
        kind = self.config.get("model_type")
        with blaming(SourceError, f"config.json does not describe a valid {kind} model"):
            return self._build().eval()

    def is_own(self, module: nn.Module) -> bool:
        return isinstance(module, self._model_class)

    def load_stock(self, folder: Path, strict: bool) -> nn.Module:
        """As a user of the library would, but with nothing read yet."""
        # A model_file gets this far only if it is trusted.
        return mlx_lm().utils.load_model(folder, True, strict, trust_remote_code=True)[0]

    def _build(self) -> nn.Module:
        configs.add_required(self.config, self._arguments)
        return self._model_class(self._arguments.from_dict(copy.deepcopy(self.config)))  # type: ignore[attr-defined]

    def sanitize(self, module: nn.Module, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        return module.sanitize(weights) if hasattr(module, "sanitize") else weights

    def forward(self, module: nn.Module, tokens: mx.array, cache: Any = None) -> mx.array:
        return module(tokens) if cache is None else module(tokens, cache=cache)

    def make_cache(self, module: nn.Module) -> Any:
        return mlx_lm().models.cache.make_prompt_cache(module)

    def kept_in_own_type(self, module: nn.Module, names: Iterable[str]) -> set[str]:
        """Those that its `cast_predicate` sets apart, such as the biases of routers."""
        predicates = own_predicates(module, "cast_predicate")
        return {name for name in names if not all(may_cast(name) for may_cast in predicates)}

    def _stop_tokens(self) -> Any:
        return configs.setting(self.config, "eos_token_id")

    def _shapes_with(self, config: configs.Config) -> dict[str, tuple[int, ...]] | None:
        twin = copy.copy(self)
        twin.config = config
        try:
            return {name: array.shape for name, array in tree_flatten(twin.build().parameters())}
        except SourceError:
            return None

    def output_config(self, module: nn.Module, dtype: mx.Dtype) -> configs.Config:
        """The config of a checkpoint that holds `module`, and none of what that leaves out."""
        config = configs.for_output(self.config, dtype)
        if config.get("eos_token_id") is None and (stops := self._stop_tokens()) is not None:
            config["eos_token_id"] = stops  # mlx-lm does not look into text_config.
        changes = [configs.without_draft_layers]
        changes += [partial(configs.without, key) for key in self._lost_towers(module)]
        for change in changes:
            if (bare := change(config)) != config and self._shapes_with(bare) == self._shapes_with(
                config
            ):
                config = bare
        return mlx_lm().utils._encode_tagged_floats(config)

    def _lost_towers(self, module: nn.Module) -> list[str]:
        paths = " ".join(path for path, _ in module.named_modules())
        return [f"{kind}_config" for kind in ("vision", "audio") if f"{kind}_tower" not in paths]

    def quantization_entries(self, module: nn.Module, plan: Plan) -> configs.Config:
        """The plan's entries for config.json, as every stock loader can use them."""
        if not (entry := plan.config_entries().get("quantization")):
            return {}
        layers = leaves(module)
        for path, scheme in plan.quantized.items():
            # Loaders pass a layer's entry on as it is, and add a mode if it has no entry.
            if scheme.is_integer and not takes_mode(layers[path]):
                entry[path] = {"group_size": scheme.group_size, "bits": scheme.bits}
        if str(self.config.get("model_type")).startswith(_UNPREFIXED_IN_SWIFT):
            entry = (
                entry
                | {path.removeprefix("language_model."): x for path, x in entry.items()}
                | entry
            )
        return {"quantization": entry, "quantization_config": entry}


def mixed_schemes(
    recipe: str, module: nn.Module, layers: dict[str, nn.Module], group_size: int
) -> dict[str, Scheme]:
    """What one of mlx_lm.convert's `--quant-predicate` recipes gives each layer."""
    mlx_lm()
    from mlx_lm.convert import mixed_quant_predicate_builder

    try:
        predicate = mixed_quant_predicate_builder(recipe, module, group_size)
        return {path: Scheme.for_mlx(**predicate(path, layer)) for path, layer in layers.items()}
    except ValueError as error:
        raise OptionError(f"{recipe} does not suit this model ({error}); use --layer") from None
