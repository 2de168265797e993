"""A source's tensors that its architecture has does not use."""

import mlx.core as mx
import pytest

import mlxq
from mlxq import MlxqWarning, OptionError, SourceError, convert_model, evaluate_models
from tests.support.models import (
    assert_same_tensors,
    change_config,
    change_tensors,
    tensors_of,
    write_model,
)

UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("v_head.summary.weight", "v_head"),
        ("model.final_proj.weight", "final_*"),
        (f"{UP}.bias", "up_proj.bias"),
        ("model.layers.2.mlp.up_proj.weight", "layers.2"),
        ("model.image_newline", "model.image_newline"),
    ],
)
def test_a_trained_tensor_goes_only_when_it_is_named(tiny, llama, tmp_path, out, name, pattern):
    change_tensors(llama, {name: mx.ones(256, mx.bfloat16)})
    with pytest.raises(SourceError, match=f"does not use {name}.*--drop"):
        convert_model(llama, out, method="rtn")
    with pytest.raises(SourceError, match=f"does not use {name}"):
        mlxq.load(llama)
    assert list(tmp_path.iterdir()) == [llama]
    report = convert_model(llama, out, method="rtn", drop=[pattern])
    assert report.dropped == [name] and report.settings["drop"] == [pattern] and not report.warnings
    assert_same_tensors(out, convert_model(tiny("llama"), tmp_path / "plain", method="rtn").output)
    with pytest.warns(MlxqWarning, match=f"does not use {name}"):
        evaluate_models(llama, out, windows=1, length=8)


def test_naming_one_lets_no_other_go(llama, out):
    change_tensors(llama, {"v_head.weight": mx.ones(4), "q_head.weight": mx.ones(4)})
    for options in ({"drop": "v_head"}, {"text_only": True}):
        with pytest.raises(SourceError, match=r"does not use q_head\.weight"):
            convert_model(llama, out, method="rtn", **options)


@pytest.mark.parametrize("pattern", ["v_haed", "up_proj", ""])
def test_a_pattern_that_matches_nothing_without_a_place_is_refused(llama, out, pattern):
    change_tensors(llama, {"v_head.weight": mx.ones(4)})
    with pytest.raises(OptionError, match=r"matches none.*v_head\.weight"):
        convert_model(llama, out, drop=["v_head", pattern])


def test_what_changes_no_output_is_dropped_and_listed(tmp_path, out):
    source = write_model(tmp_path / "source", "gemma2")
    change_config(source, num_nextn_predict_layers=1)
    harmless = {
        f"{UP}.bias": mx.zeros(256),
        "lm_head.weight": tensors_of(source)["model.embed_tokens.weight"],
        "model.token_map": mx.arange(8),
        "model.layers.2.eh_proj.weight": mx.ones((4, 64)),
    }
    change_tensors(source, harmless)
    report = convert_model(source, out, method="rtn")
    assert set(report.dropped) == harmless.keys() and not report.warnings
