"""A few architectures of the sweep, each for something that its loader does."""

import pytest

from scripts.sweep.trial import architectures, try_architecture

LAYOUTS = {
    "mlx_lm:falcon_h1": "1-D convolutions",  # Scales in place.
    "mlx_lm:deepseek_v3": "latent attention",
    "mlx_lm:granitemoe": "experts",
    "mlx_lm:baichuan_m1": "",  # Normalises its head.
    "mlx_lm:afm7": "",  # Its layers know of no mode.
    "mlx_vlm:qwen3_5": "names",  # Shifts its norms in place.
    "mlx_vlm:qwen3_5_moe": "experts",
    "mlx_vlm:gemma3": "",  # Ties its head on loading.
    "mlx_vlm:gemma4": "names",  # Holds a layer under a second, hidden name.
    "mlx_vlm:deepseek_v4": "experts",  # Advises 4 bits for its experts.
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_it_ends_right(name):
    outcomes = try_architecture(name)
    assert {(o.verdict, o.judged_by) for o in outcomes} == {("right", "logits")}, outcomes
    assert LAYOUTS[name] in outcomes[0].layout


def test_a_model_that_picks_its_layers_in_python_is_rounded_to_nearest_and_told_why():
    outcome = try_architecture("mlx_lm:dbrx")[0]
    assert outcome.verdict == "right" and "in Python as it goes" in outcome.detail


def test_an_embedder_that_keeps_its_positions_takes_batches_of_several_sizes():
    outcomes = try_architecture("mlx_vlm:qwen3_vl_embedding", "gptq")
    assert {outcome.verdict for outcome in outcomes} == {"right"}, outcomes


def test_both_libraries_are_listed():
    assert set(LAYOUTS) < set(architectures())
