"""The settings of each quantized format and adapter type that mlxq applies or can safely ignore.

Any other enabled setting might change the computation, so it is refused.
"""

import re
from collections.abc import Mapping
from typing import Any

from mlxq.runtime import SourceError
from mlxq.storage.formats.bitnet import BITNET
from mlxq.storage.formats.bitsandbytes import BITSANDBYTES
from mlxq.storage.formats.gemma_qat import GEMMA_QAT
from mlxq.storage.formats.mlx_checkpoint import MLX
from mlxq.storage.formats.packed import AUTOROUND

# Maps each setting to a pattern for its known values.
Known = dict[str, str]


def _any_value(names: str) -> Known:
    return dict.fromkeys(names.split(), ".*")


# The tensors show which layers are quantized. MLX keeps activations and the cache in float.
_EVERY_FORMAT = _any_value(
    """quant_method provider producer version quantization_status modules_to_not_convert
    modules_to_convert ignored_layers ignore exclude_modules kv_cache_scheme kv_cache_quant_algo"""
)
# These only say how AutoGPTQ, GPTQModel, optimum or AutoRound found the codes, or which kernel to
# use.
_SEARCH = _any_value(
    """bits group_size sym desc_act static_groups act_group_aware true_sequential damp_percent
    damp_auto_increment mse lm_head dynamic meta format checkpoint_format dataset tokenizer
    batch_size pad_token_id model_seqlen max_input_length cache_block_outputs block_name_to_quantize
    to_quant_block_names quant_block_list module_name_preceding_first_block
    modules_in_block_to_quantize model_name_or_path model_file_base_name use_cuda_fp16 use_exllama
    disable_exllama exllama_config pack_impl autoround_version iters lr minmax_lr nsamples seqlen
    amp train_bs gradient_accumulate_steps enable_minmax_tuning enable_norm_bias_tuning
    enable_quanted_input use_quant_input low_gpu_mem_usage scale_dtype enable_alg_ext
    supported_types static_kv_dtype static_kv_granularity static_attention_dtype
    static_attention_granularity"""
) | {
    "method": "gptq|awq",
    "data_type": "int",
    "act_bits": "16",
    "pack_dtype": r"(torch\.)?int32",
    "backend": "(?!llm.awq).*",  # llm-awq packs its words in another order.
}
# ModelOpt's, which may also stand in an FP8 config whose experts it has quantized.
_NVFP4_LAYERS = {
    "moe_quant_algo": "(W4A16_)?NVFP4|(MX)?FP8",
    "moe_quant_format": "nvfp4-pack-quantized",
    "quantized_layers": r"(?!.*'quant_algo': '(?!(W4A16_)?NVFP4'|(MX)?FP8')).*",
}
_FP8 = _any_value(
    """activation_scheme activation_scale_ub weight_block_size dequantize quant_algo config_groups
    group_size weight_per_tensor act_per_tensor"""
) | {"fmt": "e4m3|e5m2|(float8_)?e4m3fn", "scale_fmt": "float|ue8m0", "expert_dtype": "fp[48]"}

_FORMATS: dict[str, Known] = {
    "GPTQ": _SEARCH,
    "AWQ": _SEARCH
    | _any_value("w_bit q_group_size zero_point do_fuse fuse_max_seq_len modules_to_fuse"),
    "FP8": _FP8 | _NVFP4_LAYERS,
    # A per-layer entry may change the layer's width, but not its number format.
    AUTOROUND: _SEARCH
    | _any_value("packing_format backend act_group_size act_sym act_dynamic act_data_type")
    | {"extra_config": r"(?!.*'(data_type': '(?!int'|float|fp'|bf16|fp16)|act_bits': \d\b)).*"},
    # The `llm_int8` settings are always saved. Of those, only the layer list matters at 4 bits.
    BITSANDBYTES: _any_value(
        """load_in_4bit _load_in_4bit bnb_4bit_use_double_quant bnb_4bit_compute_dtype
        bnb_4bit_quant_storage llm_int8_skip_modules llm_int8_threshold llm_int8_has_fp16_weight
        llm_int8_enable_fp32_cpu_offload"""
    )
    | {"bnb_4bit_quant_type": "nf4|fp4"},
    GEMMA_QAT: _any_value("num_bits quantize_embeddings module_quant_configs"),
    "MXFP4": _any_value("dequantize"),
    "NVFP4": _FP8 | _NVFP4_LAYERS | {"group_size": "16"},
    # The other settings quantize float weights, or normalise inputs, at run time.
    BITNET: _any_value("rms_norm_eps")
    | {"linear_class": "(auto)?bitlinear", "quantization_mode": "offline"},
    "compressed-tensors": _any_value(
        "config_groups format global_compression_ratio sparsity_config"
    ),
    MLX: _any_value("bits group_size mode"),
}
_COMPRESSED_GROUP = _any_value("targets weights input_activations output_activations format")
_COMPRESSED_WEIGHTS = _any_value(
    """num_bits symmetric group_size block_structure dynamic actorder scale_dtype zp_dtype observer
    observer_kwargs"""
) | {"type": "int|float", "strategy": "tensor|channel|group|tensor_group|block"}

PEFT = _any_value(
    """peft_type peft_version task_type auto_mapping base_model_name_or_path revision inference_mode
    r rank_pattern lora_alpha alpha_pattern lora_dropout target_modules exclude_modules
    layers_to_transform layers_pattern fan_in_fan_out bias lora_bias use_rslora use_dora
    modules_to_save trainable_token_indices ensure_weight_tying modules_to_tie target_modules_to_tie
    megatron_core runtime_config qalora_group_size eva_config velora_config loraplus_lr_ratio
    target_parameters"""
) | {
    # The other initialisations change the base weights in ways that the adapter's files cannot
    # reproduce.
    "init_lora_weights": "true|gaussian|eva|orthogonal|mica|nora|pissa|olora"
}
MISTRAL_PARAMS = _any_value(
    """dim n_layers head_dim hidden_dim n_heads n_kv_heads rope_theta norm_eps vocab_size
    max_seq_len max_position_embeddings tied_embeddings yarn llama_4_scaling vision_encoder
    causal"""
) | {
    "sliding_window": r"\d+",
    "moe": r"\{('num_experts(_per_tok)?': \d+(, )?){2}\}",
    "quantization": r"\{('qformat_weight': 'fp8_e4m3'|'qscheme_act': '\w+'|, )+\}",
}
MLX_LORA = _any_value("rank scale dropout keys alpha use_dora")


def check_settings(settings: Mapping[str, Any], known: Known, where: str, remedy: str) -> None:
    for key, value in settings.items():
        if value and not re.fullmatch(known.get(key, "(?!)"), str(value), re.I | re.DOTALL):
            raise SourceError(
                f"{where} has {key} = {str(value)[:60]}, which mlxq cannot apply and which may "
                f"change what the model computes; {remedy}"
            )


def check_quantization_settings(name: str, settings: dict[str, Any], folder: object) -> None:
    if name == MLX:  # The remaining keys are per-layer entries.
        settings = {k: v for k, v in settings.items() if not isinstance(v, dict | bool)}
    tables = [(settings, _EVERY_FORMAT | _FORMATS[name])]
    if name == "compressed-tensors":
        for group in settings["config_groups"].values():
            tables.append((group, _COMPRESSED_GROUP))
            tables.append((group.get("weights") or {}, _COMPRESSED_WEIGHTS))
    remedy = "convert the float model, or remove the setting if the weights do not depend on it"
    for table, known in tables:
        check_settings(table, known, f"the {name} config of {folder}", remedy)
