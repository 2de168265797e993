"""Tiny embedding models and rerankers."""

import json

from mlx_vlm.utils import get_model_and_args

from tests.support.models import FAMILIES, store
from tests.support.published import varied, write

ENCODER = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 130,
    "pad_token_id": 1,
}


def weights_of(config, package, class_name="Model"):
    package = get_model_and_args({"model_type": package})[0]
    return varied(getattr(package, class_name)(package.ModelConfig.from_dict(dict(config))))


def write_reranker(folder, kind="bert"):
    config = ENCODER | {"model_type": kind, "architectures": ["XForSequenceClassification"]}
    weights = weights_of(
        config | {"num_labels": 1}, kind.replace("-", "_"), "SequenceClassificationModel"
    )
    return write(folder, config | {"id2label": {"0": "LABEL_0"}}, weights)


def add_module(folder, name, weight=None, **settings):
    (folder / name).mkdir()
    if weight is not None:
        store(folder / name, {"linear.weight": weight})
        settings = {"activation_function": "torch.nn.modules.linear.Identity"} | settings
        settings["out_features"] = len(weight)
    (folder / name / "config.json").write_text(json.dumps(settings))


def write_gemma(folder):
    weights = weights_of(
        config := FAMILIES["gemma3_text"] | {"model_type": "gemma3_text"}, "gemma3_embedding"
    )
    dense = [weights.pop(f"dense.{i}.weight") for i in range(2)]
    write(folder, config, {k.removeprefix("model."): x for k, x in weights.items()})
    add_module(folder, "1_Pooling", pooling_mode_mean_tokens=True)
    add_module(folder, "2_Dense", dense[0])
    add_module(folder, "3_Dense", dense[1])
    return folder
