"""`mlxq.load` takes the arguments of `mlx_lm.load`, by name and by position."""

import inspect

import mlx.core as mx
import mlx_lm
import pytest

import mlxq
from tests.support.models import TOKENS, config_of


def test_it_has_every_parameter_of_the_stock_function():
    theirs, ours = (list(inspect.signature(load).parameters) for load in (mlx_lm.load, mlxq.load))
    assert set(theirs) <= set(ours) and theirs[2:] == ours[2 : len(theirs)]


@pytest.mark.parametrize("lazy", [False, True])
def test_the_same_call_gives_the_same_model_tokenizer_and_config(checkpoint, lazy):
    (checkpoint / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    arguments = str(checkpoint), {"padding_side": "left"}, {"rope_theta": 70.0}, None, lazy, True
    (model, tokenizer, config), (expected, _, stock) = (
        mlxq.load(*arguments),
        mlx_lm.load(*arguments),
    )

    assert mx.array_equal(model(TOKENS), expected(TOKENS))
    assert not mx.allclose(model(TOKENS), mlxq.load(path_or_hf_repo=checkpoint)[0](TOKENS))
    assert tokenizer.padding_side == "left" and stock.items() <= config.items()


def test_a_changed_config_is_used_for_quantizing_and_is_saved(llama, out):
    options = {"bits": 3, "layers": ["q_proj=none"], "return_config": True}
    model, _, config = mlxq.load(llama, model_config={"rope_theta": 70.0}, **options)
    saved = config_of(mlxq.save(model, out))
    assert saved["rope_theta"] == config["rope_theta"] == 70
    assert saved["quantization"] == config["quantization"]


@pytest.mark.parametrize(
    "options",
    [{"model_config": {"quantization": {}}}, {"model": {}, "tokenizer_config": {}}, {"model": 3}],
    ids=str,
)
def test_arguments_that_cannot_be_followed_are_refused(checkpoint, options):
    with pytest.raises(mlxq.OptionError):
        mlxq.load(checkpoint, **options)
