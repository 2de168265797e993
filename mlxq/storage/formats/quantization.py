"""Identifying the quantized format that a config describes."""

import re
from typing import Any

from mlxq.runtime import SourceError
from mlxq.storage.formats.bitnet import BITNET
from mlxq.storage.formats.bitsandbytes import BITSANDBYTES
from mlxq.storage.formats.folder import Folder
from mlxq.storage.formats.fp4 import has_fp4
from mlxq.storage.formats.gemma_qat import GEMMA_QAT
from mlxq.storage.formats.known_settings import check_quantization_settings
from mlxq.storage.formats.mlx_checkpoint import MLX
from mlxq.storage.formats.packed import AUTOROUND, autoround_layout, weight_settings

_KEYS = ("quantization", "quantization_config", "compression_config")
# Older tools stored their settings in a separate file.
_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_MODELOPT = "hf_quant_config.json"
_COMPRESSED = ("pack", "int", "float", "naive", "mxfp4-pack", "nvfp4-pack", "mxfp8")
_NAMED = dict.fromkeys(("fp8", "fbgemm_fp8", "mxfp8"), "FP8") | {"mxfp4": "MXFP4", "bitnet": BITNET}
_NAMED |= {"gemma": GEMMA_QAT}
_MODELOPT_FORMATS = dict.fromkeys(("FP8", "MXFP8"), "FP8")
_MODELOPT_FORMATS |= dict.fromkeys(("NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"), "NVFP4")
# The integer types among them are those of buffers, such as position ids.
_PLAIN_TYPES = ("F16", "BF16", "F32", "F64", "I64", "BOOL")
_QUANTIZER_STATE = re.compile(r"weight_(global_)?scale|\.scales$|\.absmax$")


def pop_settings(config: dict[str, Any], folder: Folder) -> dict[str, Any]:
    """Remove the quantization settings from a config, or read them from an older tool's file."""
    holders = [c for c in (config, config.get("text_config")) if isinstance(c, dict)]
    candidates = [holder.pop(key, None) for holder in holders for key in _KEYS]
    modelopt = folder.json(_MODELOPT).get("quantization") if _MODELOPT in folder.names else None
    if isinstance(modelopt, dict):
        candidates.append({"quant_method": "modelopt"} | modelopt)
    candidates += [
        {"quant_method": m} | folder.json(f) for f, m in _FILES.items() if f in folder.names
    ]
    return next((each for each in candidates if each and isinstance(each, dict)), {})


def _compressed_variant(settings: dict[str, Any]) -> str | None:
    groups = settings.get("config_groups", {}).values()
    layouts = {str(group.get("format") or settings.get("format")) for group in groups}
    if settings.get("transform_config"):
        return "transforms"
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return "sparse storage"
    unknown = layouts - {f"{name}-quantized" for name in _COMPRESSED}
    return min(unknown, default=None if layouts else "no quantized layers")


def _format(settings: dict[str, Any], folder: Folder) -> str:
    method = str(settings.get("quant_method", "")).lower()
    variant = settings.get("quant_algo")
    if method in _NAMED:
        return _NAMED[method]
    if variant == "FP8" or (method in ("modelopt", "") and str(variant) in _MODELOPT_FORMATS):
        return _MODELOPT_FORMATS[str(variant)]
    if not method:
        if "group_size" in settings:
            return MLX
        is_bnb = {"load_in_4bit", "load_in_8bit"} & {*settings}
        method = BITSANDBYTES if is_bnb else "an unnamed method"
    try:
        if method == "awq":
            variant = str(settings.get("version") or settings.get("format") or "gemm").lower()
            if variant == "gemm":
                return "AWQ"
        elif method == "gptq":
            variant = settings.get("checkpoint_format") or settings.get("format") or "gptq"
            if variant in ("gptq", "gptq_v2") and not settings.get("is_marlin_format"):
                return "GPTQ"
        elif method.replace("_", "-").endswith("auto-round"):
            variant = settings.get("packing_format")
            if autoround_layout(settings):
                return AUTOROUND
        elif method == BITSANDBYTES:
            variant = "8 bits"
            if settings.get("load_in_4bit") or settings.get("_load_in_4bit"):
                return BITSANDBYTES
        elif method == "compressed-tensors":
            variant = _compressed_variant(settings)
            if not variant:
                return method
    except AttributeError:
        raise SourceError(f"the {method} quantization_config of {folder} is not valid") from None
    described = f"{method} ({variant})" if variant else method
    raise SourceError(
        f"{folder} is quantized with {described}, which mlxq cannot read; convert the float model "
        "that it was made from"
    )


def coded_format(settings: dict[str, Any], folder: Folder, files: list[str]) -> str | None:
    """Return the format's name, or None for floats and FP8. Refuse an unsupported format."""
    if not settings:
        return None
    name = _format(settings, folder)
    check_quantization_settings(name, settings, folder)
    if name == "compressed-tensors":
        kinds = {(w.get("type", "int"), w.get("num_bits", 8)) for w in weight_settings(settings)}
        return None if kinds <= {("float", 8)} else name
    if name not in ("FP8", "MXFP4", "NVFP4"):
        return name
    # DeepSeek V4 declares its FP4 experts as FP8, and a dequantized model may keep its old config.
    if has_fp4({key: entry for file in files for key, entry in folder.header(file).items()}):
        has_nvfp4_experts = "NVFP4" in str(settings.get("moe_quant_algo")).upper()
        return name.replace("FP8", "NVFP4" if has_nvfp4_experts else "MXFP4")
    return None


def is_stale(settings: dict[str, Any], folder: Folder, files: list[str]) -> bool:
    """Whether the config announces quantized weights, and the files hold plain floats.

    Merging an adapter into a quantized model often leaves such a config behind.
    """
    is_bitsandbytes = {"load_in_4bit", "load_in_8bit"} & settings.keys()
    if not is_bitsandbytes:
        # An unknown format or setting may act on floats as the model runs, and so does BitNet.
        name = _format(settings, folder)
        check_quantization_settings(name, settings, folder)
        if name == BITNET:
            return False
    return not any(
        entry.dtype not in _PLAIN_TYPES or _QUANTIZER_STATE.search(key)
        for file in files
        for key, entry in folder.header(file).items()
    )
