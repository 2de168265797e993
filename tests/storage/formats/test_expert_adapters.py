"""LoRA on fused experts, by its definition. scripts/check_peft.py asks PEFT itself."""

import json

import mlx.core as mx
import pytest

from mlxq import SourceError
from mlxq.runtime import Silence
from tests.support.models import FAMILIES, relative_error, store
from tests.support.opening import bound
from tests.support.published import apart, fused, own_weights, write

MOE = FAMILIES["qwen3_moe"] | {"model_type": "qwen3_moe", "moe_intermediate_size": 96}
BLOCK = "model.layers.1.mlp"
RANK, EXPERTS = 2, 4
SHAPES = {"gate_up_proj": (192, 128), "down_proj": (128, 96)}
LAYOUTS = {"apart": apart, "fused": fused, "inputs_first": lambda x: fused(x, True)}


def write_adapter(folder, names, version="0.20.0", turned=False, stated=None):
    """Return the update of each parameter, as [experts, outputs, inputs]."""
    tensors, updates = {}, {}
    for depth, name in enumerate(reversed(names)):
        outputs, inputs = SHAPES[name][:: -1 if turned else 1]
        a = mx.random.normal((EXPERTS, RANK, inputs)) / 8
        b = mx.random.normal((EXPERTS, outputs, RANK)) / 8
        updates[name] = 3 * (b @ a).swapaxes(1, 2) if turned else 3 * b @ a
        holder = f"base_model.model.{BLOCK}.experts{'.base_layer' * depth}"
        tensors[f"{holder}.lora_A.weight"] = a.flatten(0, 1)
        tensors[f"{holder}.lora_B.weight"] = b.transpose(1, 2, 0).flatten(1)
    folder.mkdir()
    store(folder, tensors, "adapter_model.safetensors")
    config = {"peft_type": "LORA", "peft_version": version, "r": RANK, "lora_alpha": 3 * RANK}
    config["target_parameters"] = [f"mlp.experts.{name}" for name in stated or names]
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return updates


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("names", [list(SHAPES), ["gate_up_proj"], ["down_proj"]], ids=str)
@pytest.mark.parametrize("era", [{}, {"version": "0.18.1", "turned": True}], ids=["now", "early"])
def test_it_is_merged_into_experts_of_any_layout(tmp_path, layout, names, era):
    weights = own_weights(MOE)
    source = write(tmp_path / "base", MOE, LAYOUTS[layout](weights))
    updates = write_adapter(tmp_path / "adapter", names, **era)
    gate, up = mx.split(updates.get("gate_up_proj", mx.zeros((1, 2, 1))), 2, axis=1)
    merged = bound(source, Silence(), adapter=tmp_path / "adapter").model.tensors
    for part, update in {"gate": gate, "up": up, "down": updates.get("down_proj", 0)}.items():
        name = f"{BLOCK}.switch_mlp.{part}_proj.weight"
        expected = weights[name].astype(mx.float32) + update
        assert relative_error(expected, merged[name].read().astype(mx.float32)) < 0.005


def test_factors_that_the_config_does_not_account_for_are_refused(tmp_path):
    source = write(tmp_path / "base", MOE, apart(own_weights(MOE)))
    write_adapter(tmp_path / "adapter", list(SHAPES), stated=["down_proj"])
    with pytest.raises(SourceError, match="target_parameters do not say"):
        bound(source, Silence(), adapter=tmp_path / "adapter")
