"""Which quantized format a config describes."""

from typing import Any

from mlxq.formats.folder import Folder
from mlxq.formats.known_settings import check_quantization_settings
from mlxq.formats.mlx_checkpoint import MLX
from mlxq.formats.packed import weight_settings
from mlxq.runtime import SourceError

_KEYS = ("quantization", "quantization_config", "compression_config")
# Older tools kept their settings in a file of their own.
_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_MODELOPT = "hf_quant_config.json"
_COMPRESSED = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


def pop_settings(config: dict[str, Any], folder: Folder) -> dict[str, Any]:
    holders = [c for c in (config, config.get("text_config")) if isinstance(c, dict)]
    found = [holder.pop(key, None) for holder in holders for key in _KEYS]
    own = folder.json(_MODELOPT).get("quantization") if _MODELOPT in folder.names else None
    if isinstance(own, dict):
        found.append({"quant_method": "modelopt"} | own)
    found += [{"quant_method": m} | folder.json(f) for f, m in _FILES.items() if f in folder.names]
    return next((each for each in found if each and isinstance(each, dict)), {})


def _compressed_variant(settings: dict[str, Any]) -> str | None:
    groups = settings.get("config_groups", {}).values()
    layouts = {str(group.get("format") or settings.get("format")) for group in groups}
    if settings.get("transform_config"):
        return "transforms"
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return "sparse storage"
    return min(layouts - {*_COMPRESSED}, default=None if layouts else "no quantized layers")


def _format(settings: dict[str, Any], folder: Folder) -> str:
    method, variant = str(settings.get("quant_method", "")).lower(), settings.get("quant_algo")
    if method in ("fp8", "fbgemm_fp8") or variant == "FP8":
        return "FP8"
    if not method:
        if "group_size" in settings:
            return MLX
        is_bnb = {"load_in_4bit", "load_in_8bit"} & {*settings}
        method = "bitsandbytes" if is_bnb else "an unnamed method"
    try:
        if method == "awq":
            variant = str(settings.get("version") or settings.get("format") or "gemm").lower()
            if variant == "gemm":
                return "AWQ"
        elif method == "gptq":
            variant = settings.get("checkpoint_format") or settings.get("format") or "gptq"
            if variant in ("gptq", "gptq_v2") and not settings.get("is_marlin_format"):
                return "GPTQ"
        elif method == "compressed-tensors" and not (variant := _compressed_variant(settings)):
            return method
    except AttributeError:
        raise SourceError(f"the {method} quantization_config of {folder} is not valid") from None
    raise SourceError(
        f"{folder} is quantized with {method}{f' ({variant})' * bool(variant)}, which mlxq cannot "
        "read; convert the float model that it was made from"
    )


def integer_format(settings: dict[str, Any], folder: Folder) -> str | None:
    """None for floats, of which FP8 is one. Refuses by name what mlxq cannot read."""
    if not settings:
        return None
    name = _format(settings, folder)
    check_quantization_settings(name, settings, folder)
    if name == "compressed-tensors":
        has_integers = any(w.get("type", "int") == "int" for w in weight_settings(settings))
        return name if has_integers else None
    return None if name == "FP8" else name
