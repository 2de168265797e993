"""A few architectures of the sweep, each for something that its loader does."""

import pytest

from mlxq import convert_model
from scripts.sweep import stock
from scripts.sweep.older import OlderRelease, make_environment
from scripts.sweep.sources import architectures
from scripts.sweep.trial import try_architecture
from tests.support.draft_heads import write_qwen
from tests.support.models import change_config, write_model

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
    assert LAYOUTS[name] in outcomes[0].layout and outcomes[0].generated and outcomes[0].calibrated


def test_a_model_that_picks_its_layers_in_python_needs_rtn_and_is_told_why():
    outcome = try_architecture("mlx_lm:dbrx")[0]
    assert outcome.verdict == "right" and not outcome.calibrated
    assert "dynamically in Python" in outcome.detail


@pytest.mark.slow
def test_gptq_beats_rounding_where_attention_spreads_flips_to_most_tokens():
    """This tiny model attends to only the two tokens that it ranks highest."""
    outcomes = try_architecture("mlx_vlm:hy_v4", "gptq")
    assert {outcome.verdict for outcome in outcomes} == {"right"}, outcomes


@pytest.mark.real
def test_the_release_that_apps_pin_gets_the_same_model(tmp_path):
    """It takes `mtp.*` for a sign of unshifted norms, and Qwen3's theta only by its older name."""
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}}
    qwen3 = write_model(tmp_path / "qwen3", "qwen3", **rope)
    change_config(qwen3, rope_theta=None)
    with OlderRelease(make_environment(tmp_path / "venv")) as older:
        for source in (write_qwen(tmp_path / "qwen3_5"), qwen3):
            result = convert_model(source, source.with_suffix(".out"), 8, method="rtn").output
            view, expected = older.view(result), stock.output(stock.load_model("mlx_lm", result))
            assert not view.failure and stock.relative_error(expected, view.logits, -1) < 0.04
        assert "rope_theta" in older.view(qwen3).failure


def test_an_embedder_that_keeps_its_positions_takes_batches_of_several_sizes():
    outcomes = try_architecture("mlx_vlm:qwen3_vl_embedding", "gptq")
    assert {outcome.verdict for outcome in outcomes} == {"right"}, outcomes


def test_both_libraries_are_listed():
    assert set(LAYOUTS) < set(architectures())
