"""A tiny model with a draft head."""

from mlx_vlm.speculative.drafters import (
    qwen3_5_mtp,
)

from tests.support.published import (
    QWEN3_5,
    as_qwen3_5_saves,
    fused,
    own_weights,
    varied,
    whole_config,
    write,
)


def head_weights(package, text):
    return varied(package.Model(package.ModelConfig.from_dict({"text_config": dict(text)})), seed=2)


def write_qwen(folder, text=QWEN3_5):
    text = text | {"mtp_num_hidden_layers": 1}
    head = {f"mtp.{name}": array for name, array in head_weights(qwen3_5_mtp, text).items()}
    return write(folder, text, fused(as_qwen3_5_saves(own_weights(whole_config(text)) | head)))
