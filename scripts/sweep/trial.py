"""One architecture: built, converted at 8 bits, and compared through its stock library alone."""

import copy
import importlib
import json
import pkgutil
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx_lm.utils
import mlx_vlm.utils
import numpy as np
from mlx.utils import tree_flatten
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import mlxq
from scripts.sweep.configs import Config, tiny_configs
from scripts.sweep.layouts import (
    AS_HELD,
    LOGITS,
    TOKENS,
    Arrays,
    saved_by_transformers,
    undo_sanitize,
)

_MOST_PARAMETERS, _GPTQ_TOKENS = 60_000_000, 256
_NOT_ON_TEXT = "it does not run on text alone"
# Rounding to 8 bits moves a weight by under 1%. The output moves by a few times more.
_WEIGHT_ERROR, _OUTPUT_ERROR = 0.02, 0.04


@dataclass
class Outcome:
    """`verdict` is right, refused, WRONG or unbuilt. `judged_by` is logits, or else weights."""

    name: str
    verdict: str
    layout: str = ""
    judged_by: str = ""
    detail: str = ""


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
    pieces = {piece: i for i, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(pieces, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "!"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _load(library: str, folder: Path) -> nn.Module:
    if library == "mlx_lm":
        return mlx_lm.utils.load_model(folder)[0]
    return mlx_vlm.utils.load_model(folder)


def _generated(model: nn.Module, tokens: mx.array) -> mx.array:
    features = vars(model.get_input_embeddings(tokens, None))
    output = model.language_model(tokens, **{k: v for k, v in features.items() if v is not None})
    return getattr(output, "logits", output)


def _embedded(model: nn.Module, tokens: mx.array) -> mx.array:
    return model(tokens, attention_mask=mx.ones_like(tokens)).text_embeds.astype(mx.float32)


def _output(model: nn.Module) -> np.ndarray | None:
    """Logits, or embeddings of text. None for a model that does not run on text alone."""
    model.set_dtype(mx.float32)
    tokens = mx.array(TOKENS)
    mx.random.seed(0)  # Diffusion models draw their canvas.
    if type(model).__module__.startswith("mlx_lm"):
        return np.nan_to_num(np.array(model(tokens)), nan=np.nan, neginf=0)  # Some forbid tokens.
    for run in (_generated, _embedded):
        try:
            return np.array(run(model, tokens))
        except Exception:  # It is another kind of model.
            continue
    return None


def _dense_weights(model: nn.Module) -> dict[str, np.ndarray]:
    arrays = dict(tree_flatten(model.parameters()))
    for path, layer in model.named_modules():
        if hasattr(layer, "bits") and f"{path}.scales" in arrays:
            grid = [arrays.pop(f"{path}.{k}") for k in ("scales", "biases") if k in layer]
            mode = getattr(layer, "mode", "affine")
            arrays[f"{path}.weight"] = mx.dequantize(
                layer.weight, *grid, group_size=layer.group_size, bits=layer.bits, mode=mode
            )
    return {
        name: np.array(mx.clip(array.astype(mx.float32), -1e9, 1e9))
        for name, array in arrays.items()
    }


def _error(expected: Any, found: Any, axis: int | None = None) -> float:
    if found is None or np.shape(expected) != found.shape:
        return np.inf
    sizes = [np.sqrt(np.square(x).sum(axis)) for x in (found - expected, expected)]
    return float(np.median(sizes[0] / np.maximum(sizes[1], 1e-9)))


def _judge(name: str, layout: str, given: Path, source: Path, method: str | None) -> Outcome:
    """`source` is the same model as `given`, in files that the stock library reads."""
    output = given.with_suffix(".8bit")
    library = name.partition(":")[0]
    try:
        with warnings.catch_warnings(action="ignore"):
            tokens = _GPTQ_TOKENS if method == "gptq" else None
            report = mlxq.convert_model(given, output, 8, method=method, calibration_tokens=tokens)
    except mlxq.MlxqError as refusal:
        return Outcome(name, "refused", layout, detail=str(refusal).replace(str(given), "SOURCE"))
    before, after = _load(library, source), _load(library, output)
    expected, found = _output(before), _output(after)
    outcome = Outcome(name, "right", layout, "weights" if expected is None else "logits")
    outcome.detail = " ".join(w for w in report.warnings if "DOES NOT WORK" not in w)
    if method == "gptq" and expected is not None:  # It moves weights on purpose.
        mlxq.convert_model(given, plain := given.with_suffix(".rtn"), 8, method="rtn")
        error, usual = (_error(expected, x, -1) for x in (found, _output(_load(library, plain))))
        if not error < max(_OUTPUT_ERROR, 2 * usual):
            outcome.verdict = "WRONG"
            outcome.detail = f"the output is off by {error:.3g}, and rtn's by {usual:.3g}"
        return outcome
    weights, results = _dense_weights(before), _dense_weights(after)
    errors = {k: _error(x, results.get(k)) for k, x in weights.items()}
    if not errors[worst := max(errors, key=errors.__getitem__)] < _WEIGHT_ERROR:
        outcome.verdict, outcome.detail = "WRONG", f"{worst} is off by {errors[worst]:.3g}"
    elif expected is not None:
        # Random routers turn the least rounding into other routes, so the float model with the
        # rounded weights counts too. So does transformers, where stock misreads a config.
        before.load_weights([(key, mx.array(results[key])) for key in weights])
        wanted = [expected, _output(before), *map(np.load, source.glob(LOGITS))]
        error = min(_error(x, found, -1) for x in wanted)
        if not error < _OUTPUT_ERROR:
            outcome.verdict, outcome.detail = "WRONG", f"the output is off by {error:.3g}"
    return outcome


def _objection(library: str, folder: Path, runs: bool = True, tensors: int = 0) -> str:
    """Why the stock library cannot judge this source, if it cannot."""
    try:
        model = _load(library, folder)
        if len(tree_flatten(model.parameters())) < tensors / 2:
            return "the loader drops whole modules"
        output = _output(model) if runs else np.zeros(1)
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


def _sources(name: str, work: Path) -> Iterator[tuple[str, Path, Path]]:
    """The name of a layout, a folder in it, and one of that model that the stock library runs."""
    library, _, kind = name.partition(":")
    package, folder = importlib.import_module(f"{library}.models.{kind}"), work / "source"
    folder.mkdir()
    _write_tokenizer(folder)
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
    yield layout, folder, folder
    for saved in saved_by_transformers(config, work / "saved", _MOST_PARAMETERS):
        _write_tokenizer(saved)
        if _objection(library, saved):  # Its weights may still do, with our config.
            tie = json.loads((saved / "config.json").read_text()).get("tie_word_embeddings")
            (saved / "config.json").write_text(
                json.dumps(config | {"tie_word_embeddings": bool(tie)})
            )
        if not _objection(library, saved):
            yield "transformers", saved, saved
            held = saved.with_name(AS_HELD)
            if any("experts." in name for name in mx.load(str(held / "model.safetensors"))):
                _write_tokenizer(held)
                shutil.copy(saved / "config.json", held)
                yield "fused", held, saved


def try_architecture(name: str, method: str | None = None) -> list[Outcome]:
    with tempfile.TemporaryDirectory() as work:
        try:
            sources = list(_sources(name, Path(work)))
        except (Exception, SystemExit) as error:
            return [Outcome(name, "unbuilt", detail=" ".join(str(error).split()))]
        outcomes = []
        for layout, given, source in sources:
            try:
                outcomes.append(_judge(name, layout, given, source, method))
            except Exception as error:  # A traceback from mlxq, or stock cannot run its output.
                outcomes.append(Outcome(name, "WRONG", layout, detail=repr(error)[:300]))
        return outcomes
