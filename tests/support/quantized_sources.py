"""Sources that other tools have quantized."""

import json

import mlx.core as mx

from tests.support.models import (
    change_config,
    change_tensors,
    relabel,
)
from tests.support.published import (
    random_fp4,
)


def compressed(layout, **weights):
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"group_0": {"weights": weights}},
    }


UP = "model.layers.0.mlp.up_proj"
SHAPE = (256, 128)


def install_nvfp4(folder, maker, overall):
    codes, values = random_fp4(SHAPE)
    scales = mx.random.randint(0x48, 0x70, (256, 8)).astype(mx.uint8)
    if maker == "compressed-tensors":
        stored = {"weight": None, "weight_packed": codes, "input_global_scale": mx.ones(1)}
        stored["weight_global_scale"] = mx.array([1 / overall])
        weights = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
        change_config(folder, quantization_config=compressed("nvfp4-pack-quantized", **weights))
    else:
        stored = {
            "weight": codes,
            "weight_scale_2": mx.array(overall),
            "input_scale": mx.array(1.0),
        }
        settings = {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}
        (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    change_tensors(folder, {f"{UP}.{k}": x for k, x in (stored | {"weight_scale": scales}).items()})
    relabel(folder, {f"{UP}.weight_scale": "F8_E4M3"})
    return values * mx.repeat(mx.from_fp8(scales, mx.float32), 16, 1) * overall
