"""Tiny random models of every architecture, in folders that their stock library runs."""

import copy
import importlib
import json
import pkgutil
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_vlm.utils
import numpy as np
from mlx.utils import tree_flatten
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

from scripts.sweep import stock
from scripts.sweep.configs import Config, tiny_configs
from scripts.sweep.layouts import AS_HELD, Arrays, saved_by_transformers, undo_sanitize

_MOST_PARAMETERS, _TRIAL_TOKENS = 60_000_000, 24
_NOT_ON_TEXT = "it does not run on text alone"
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content if m.content is string else "
    "m.content | map(attribute='text') | join }}\n{% endfor %}"
)


def architectures() -> list[str]:
    """As `library:model_type`. A text model that both have is converted through mlx-lm."""
    found: dict[str, list[str]] = {"mlx_lm": [], "mlx_vlm": []}
    for library, names in found.items():
        folder = Path(importlib.import_module(f"{library}.models").__path__[0])
        for module in pkgutil.iter_modules([str(folder)]):
            files = list((folder / module.name).glob("*.py")) or [folder / f"{module.name}.py"]
            text = "".join(file.read_text() for file in files)
            is_model = "\nclass Model(" in text
            if library == "mlx_vlm":  # The others are pipelines that `load_model` does not load.
                is_model = (
                    module.ispkg
                    and "ModelConfig" in (folder / module.name / "__init__.py").read_text()
                )
            twins = {name.lower().replace("-", "_") for name in found["mlx_lm"]}
            if is_model and (module.name not in twins or "vision_config" in text):
                names.append(module.name)
    return [f"{library}:{name}" for library, names in found.items() for name in names]


def _fresh_weights(library: str, package: Any, config: Config) -> Arrays:
    config = copy.deepcopy(config)
    if library == "mlx_lm":
        model = package.Model(package.ModelArgs.from_dict(config))
    else:
        config = {"text_config": {}, "vision_config": {}, "audio_config": {}} | config
        parts = ["text", "vision", "perceiver", "projector", "audio"]
        settings = package.ModelConfig.from_dict(config)
        model = package.Model(mlx_vlm.utils.update_module_configs(settings, package, config, parts))
    weights = dict(tree_flatten(model.parameters()))
    if not 0 < (count := sum(array.size for array in weights.values())) <= _MOST_PARAMETERS:
        raise ValueError(f"it has {count} parameters")

    def varied(array: mx.array) -> mx.array:
        if not mx.issubdtype(array.dtype, mx.floating):
            return array
        spread = 0.1 if array.ndim < 2 else 0.5 * array.shape[-1] ** -0.5
        return (array + spread * mx.random.normal(array.shape)).astype(mx.bfloat16)

    return {name: varied(array) for name, array in weights.items()}


def _write_tokenizer(folder: Path) -> None:
    """Unless transformers, which reads the config to load one, rejects this tiny config."""
    pieces = {piece: i for i, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(pieces, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "!"}
    settings["chat_template"] = _TEMPLATE
    settings |= {f"{name}_token": f"<{name}>" for name in ("image", "boi", "eoi", "video", "audio")}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if stock.failure_of(AutoTokenizer.from_pretrained, folder):
        for file in folder.glob("tokenizer*"):
            file.unlink()


def _write_processor(folder: Path, kind: str) -> None:
    """Where mlx-vlm opens the folder only with one, and transformers' usual one will do."""
    if not stock.failure_of(mlx_vlm.load, str(folder)):
        return
    file = folder / "preprocessor_config.json"
    usual = IMAGE_PROCESSOR_MAPPING_NAMES.get(kind, {}).get("torchvision")
    for name in filter(None, [usual, "CLIPImageProcessor"]):
        file.write_text(json.dumps({"image_processor_type": name}))
        if not stock.failure_of(mlx_vlm.load, str(folder)):
            return
    file.unlink()


def _drop_unusable_template(folder: Path) -> None:
    """mlx-vlm gives some families their prompt as a bare string, which no template takes."""
    if "Chat messages should be" in stock.failure_of(stock.generate, "mlx_vlm", folder):
        file = folder / "tokenizer_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"chat_template": None}))


def _objection(library: str, folder: Path, runs: bool = True, tensors: int = 0) -> str:
    """Why the stock library cannot judge this source, if it cannot."""
    try:
        model = stock.load_model(library, folder)
        if len(tree_flatten(model.parameters())) < tensors / 2:
            return "the loader drops whole modules"
        output = stock.output(model, _TRIAL_TOKENS) if runs else np.zeros(1)
        if output is None and hasattr(model, "language_model") and runs:
            return _NOT_ON_TEXT
        if output is not None and not np.isfinite(output).all():
            return "its output is not finite"
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:200]
    return ""


def _write(library: str, package: Any, config: Config, folder: Path) -> tuple[str, str]:
    """The name of the layout, and the library's objection to the folder."""

    def loads(changed: Arrays) -> bool:
        mx.save_safetensors(str(folder / "model.safetensors"), changed, {"format": "pt"})
        return not _objection(library, folder, runs=False, tensors=len(fresh))

    mx.random.seed(0)
    try:
        fresh = _fresh_weights(library, package, config)
        (folder / "config.json").write_text(json.dumps(config))
    except Exception as error:
        return "", f"{type(error).__name__}: {error}"[:200]
    if loads(fresh) and (objection := _objection(library, folder)):
        return "as in MLX", objection
    weights, changes = undo_sanitize(fresh, loads)
    loads(weights)
    return ", ".join(changes) or "as in MLX", _objection(library, folder, tensors=len(fresh))


def sources(name: str, work: Path) -> Iterator[tuple[str, Path, Path]]:
    """The name of a layout, a folder in it, and one of that model that the stock library runs."""
    library, _, kind = name.partition(":")
    package, folder = importlib.import_module(f"{library}.models.{kind}"), work / "source"
    folder.mkdir()
    failures = []
    for config in tiny_configs(kind, package):
        layout, objection = _write(library, package, config, folder)
        if not objection:
            break
        failures.append((objection, config))
    else:
        loadable = [config for objection, config in failures if objection == _NOT_ON_TEXT]
        if not loadable:
            raise LookupError(failures[0][0] if failures else "it has no config class")
        layout, _ = _write(library, package, config := loadable[0], folder)
    _write_tokenizer(folder)
    if library == "mlx_vlm":
        _write_processor(folder, kind)
        _drop_unusable_template(folder)
    yield layout, folder, folder
    for saved in saved_by_transformers(config, work / "saved", _MOST_PARAMETERS):
        if _objection(library, saved):  # Its weights may still do, with our config.
            tie = json.loads((saved / "config.json").read_text()).get("tie_word_embeddings")
            (saved / "config.json").write_text(
                json.dumps(config | {"tie_word_embeddings": bool(tie)})
            )
        if not _objection(library, saved):
            _write_tokenizer(saved)
            yield "transformers", saved, saved
            held = saved.with_name(AS_HELD)
            if any("experts." in name for name in mx.load(str(held / "model.safetensors"))):
                shutil.copy(saved / "config.json", held)
                _write_tokenizer(held)
                yield "fused", held, saved
