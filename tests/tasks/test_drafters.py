"""Drafters that are published on their own convert, and then still draft."""

import json

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_vlm.speculative.drafters import load_drafter
from mlx_vlm.utils import get_model_and_args

from mlxq import OptionError, QuantizationError, convert_model
from mlxq.model.arch.drafting import StandaloneDrafter
from tests.support.models import FAMILIES, VOCABULARY, random_like, store, tensors_of

QWEN3 = FAMILIES["qwen3"] | {"model_type": "qwen3"}
GEMMA4 = {
    **{key: QWEN3[key] for key in ("vocab_size", "hidden_size", "intermediate_size", "head_dim")},
    "model_type": "gemma4_text",
    "num_hidden_layers": 2,
    "num_kv_shared_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 0,
    "sliding_window": 16,
    "layer_types": ["sliding_attention", "full_attention"],
}
ASSISTANT = {"model_type": "gemma4_assistant", "text_config": GEMMA4, "backbone_hidden_size": 192}
ORDERED = {"use_ordered_embeddings": True, "num_centroids": 32, "centroid_intermediate_top_k": 4}
OF_DFLASH = {"mask_token_id": 300, "target_layer_ids": [0, 2]}
DFLASH = QWEN3 | {
    "architectures": ["DFlashDraftModel"],
    "block_size": 8,
    "num_target_layers": 4,
    "layer_types": ["full_attention"] * 2,
    "dflash_config": OF_DFLASH,
}
DRAFTERS = {
    "assistant": ASSISTANT,
    "assistant with centroids": ASSISTANT | ORDERED,
    "dflash": DFLASH,
    "dspark": DFLASH | {"architectures": ["Qwen3DSparkModel"], "markov_rank": 64},
    "eagle3": {
        "model_type": "eagle3",
        "transformer_layer_config": QWEN3 | {"model_type": "llama", "num_hidden_layers": 1},
        "draft_vocab_size": VOCABULARY,
    },
}


def write_drafter(folder, config):
    package, _ = get_model_and_args(config)
    model = package.Model(package.ModelConfig.from_dict(json.loads(json.dumps(config))))
    tensors = {}
    for name, array in tree_flatten(model.parameters()):
        is_float = mx.issubdtype(array.dtype, mx.floating)
        tensors[name] = random_like(name, array).astype(mx.bfloat16) if is_float else array
        if "ordering" in name:
            tensors[name] = mx.arange(array.size)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    store(folder, tensors)
    return folder


@pytest.mark.parametrize("name", DRAFTERS)
def test_a_drafter_converts_by_default_and_is_verified_by_drafting(name, tmp_path, out):
    report = convert_model(write_drafter(tmp_path / "source", DRAFTERS[name]), out)
    assert report.opened == ["drafting"] and not report.warnings and not report.needs_force
    floats = {layer.path for layer in report.layers if not layer.quantized}
    assert floats == ({"model.embed_tokens"} if "centroids" in name else set())
    assert "drafts with it" in (out / "README.md").read_text()


def test_an_assistant_proposes_the_tokens_of_its_source(tmp_path, out):
    def proposals(folder):
        drafter, _ = load_drafter(str(folder))
        mx.random.seed(3)
        drafter.reset(drafter)  # Its own embedding stands in for the target's.
        states = {"sliding_attention": 32, "full_attention": 64}
        drafter.set_shared_kv(
            {k: (mx.random.normal((1, 2, 5, n)),) * 2 for k, n in states.items()}, 5
        )
        hidden = mx.random.normal((1, 1, 128))
        return [
            drafter.draft_block(x, hidden, None, 2, lambda y: y.argmax(-1)).item()
            for x in range(40)
        ]

    config = ASSISTANT | ORDERED | {"backbone_hidden_size": 128}
    source = write_drafter(tmp_path / "source", config)
    convert_model(source, out, bits=8)
    assert "model.layers.0.mlp.up_proj.scales" in tensors_of(out)
    assert sum(a == b for a, b in zip(proposals(out), proposals(source), strict=True)) >= 36


def test_a_drafter_that_would_crash_is_not_written(tmp_path, out, monkeypatch):
    monkeypatch.setattr(StandaloneDrafter, "needing_floats", lambda *_: set())
    with pytest.raises(QuantizationError, match="would not open"):
        convert_model(write_drafter(tmp_path / "source", ASSISTANT | ORDERED), out, method="rtn")
    assert not out.exists()


@pytest.mark.parametrize("options", [{"method": "gptq"}, {"target_bpw": 5}], ids=str)
def test_a_drafter_cannot_be_calibrated(options, tmp_path, out):
    with pytest.raises(OptionError, match=r"alone|without its target"):
        convert_model(write_drafter(tmp_path / "source", DFLASH), out, **options)
