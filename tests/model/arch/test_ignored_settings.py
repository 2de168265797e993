"""Settings that transformers applies and the stock code skips are written otherwise, or named."""

import math

import mlx.core as mx
import pytest
from mlx_lm.utils import load_model

from mlxq import MlxqWarning, OptionError, Report, SourceError, convert_model
from tests.support.models import change_config, config_of, write_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def model_with(tmp_path, family, settings):
    source = write_model(tmp_path / "source", family)
    change_config(source, **settings)
    return source


@pytest.mark.parametrize(
    ("family", "settings", "name", "tokens"),
    [
        ("qwen3_moe", {"rope_scaling": YARN}, "yarn", 128),
        ("lfm2", {"rope_parameters": YARN | {"rope_theta": 1e4}}, "yarn", 128),
        ("mistral", {"sliding_window": 64}, "sliding_window", 64),
        ("gemma2", {"sliding_window": 32}, "sliding_window", 32),
        ("phi3", {"sliding_window": 100, "pad_token_id": 0}, "sliding_window", 100),
        (
            "qwen2",
            {"sliding_window": 48, "use_sliding_window": True, "max_window_layers": 1},
            "sliding_window",
            48,
        ),
    ],
)
def test_the_summary_and_the_card_give_the_limit(
    tmp_path, out, run, family, settings, name, tokens
):
    printed = run("convert", model_with(tmp_path, family, settings), "-o", out, "--method", "rtn")
    for text in (printed, run.printed.err, (out / "README.md").read_text()):
        assert f"only up to a context of {tokens} tokens" in text and name in text
    report = Report.load(out)
    assert report.context_limit.tokens == report.memory[-1]["context"] == tokens


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"rope_scaling": YARN}),
        ("qwen3", {"rope_parameters": YARN | {"rope_theta": 1e4}}),
        ("llama", {"rope_scaling": LLAMA3}),
        ("llama", {"sliding_window": 64, "hidden_act": "swish"}),
        ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
        ("gemma2", {"sliding_window": 512, "hidden_activation": "gelu"}),
        ("gemma2", {"sliding_window": 512, "final_logit_softcapping": 20.0}),
        ("qwen2", {"sliding_window": 48, "use_sliding_window": False}),
        ("qwen2", {"sliding_window": 48, "use_sliding_window": True, "max_window_layers": 2}),
    ],
)
def test_a_setting_that_is_followed_or_off_sets_no_limit(tmp_path, out, family, settings):
    report = convert_model(model_with(tmp_path, family, settings), out, dry_run=True)
    assert report.context_limit is None and not report.warnings


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"hidden_act": "relu"}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("gemma3_text", {"final_logit_softcapping": 30.0}),
        ("qwen3_moe", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    ],
)
def test_a_setting_that_matters_from_the_first_token_is_refused(tmp_path, out, family, settings):
    with pytest.raises(SourceError, match=f"{next(iter(settings))}.* ignores"):
        convert_model(model_with(tmp_path, family, settings), out)


def test_fit_keeps_to_the_limit(tmp_path, out):
    source = model_with(tmp_path, "mistral", {"sliding_window": 64})
    with pytest.warns(MlxqWarning, match="sliding_window"):
        assert convert_model(source, out, fit="8GB", dry_run=True).fit.context == 64
    with pytest.raises(OptionError, match="right only up to --context 64"):
        convert_model(source, out, fit="8GB", context=256)


@pytest.mark.parametrize("factor", [1.0, 1.5])
@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_yarns_attention_factor_reaches_the_stock_model(tmp_path, out, key, factor):
    yarn = YARN | {"attention_factor": factor, "rope_theta": 1e4}
    convert_model(model_with(tmp_path, "qwen3", {key: yarn}), out, method="rtn")
    rope = load_model(out)[0].layers[0].self_attn.rope
    length = mx.square(rope(mx.ones((1, 1, 1, 32)))).mean().item()
    assert math.sqrt(length) == pytest.approx(factor, rel=1e-4)


def test_scaling_that_a_user_added_reaches_rope_parameters(tmp_path, out):
    settings = {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
        "rope_scaling": YARN,
    }
    convert_model(model_with(tmp_path, "qwen3", settings), out, method="rtn")
    assert config_of(out)["rope_parameters"].items() >= (YARN | {"rope_theta": 1e4}).items()


def test_lfm2_gets_the_width_that_older_releases_require(tmp_path, out):
    convert_model(model_with(tmp_path, "lfm2", {"block_ff_dim": None}), out, method="rtn")
    assert config_of(out)["block_ff_dim"] == 256
