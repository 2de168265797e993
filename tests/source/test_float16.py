"""A float16 result must run in float16. The stock libraries judge, in the stored types."""

import mlx.core as mx
import pytest
from mlx_lm.utils import load_model

import mlxq
from mlxq import MlxqWarning, Progress, QuantizationError, convert_model
from mlxq.calibration.statistics import observe_inputs
from mlxq.source import float16
from mlxq.source.float16 import Headroom
from tests.support.encoders import write_reranker
from tests.support.models import (
    TOKENS,
    change_tensors,
    kl,
    stock_model,
    tensors_of,
    with_own_code,
    write_model,
)
from tests.support.opening import bound
from tests.support.published import write_gemma4
from tests.support.speech_models import write_whisper
from tests.support.vision_models import write_vlm

# No weight of these comes near float16's limit. A part of a name -> its factor.
OVERFLOWS = {
    "in a product": {"0.mlp.gate_proj": 300, "0.mlp.up_proj": 300, "0.mlp.down_proj": 1e-3},
    "in the residual stream": {"1.mlp.up_proj": 300, "1.mlp.down_proj": 300},
    "in the last layer": {"model.norm": 300, "lm_head": 300},
}


def scaled(folder, factors, dtype):
    def factor(name):
        return next((x for part, x in factors.items() if part in name), 1)

    tensors = tensors_of(folder)
    change_tensors(folder, {name: x.astype(dtype) * factor(name) for name, x in tensors.items()})
    return folder


def float_types(folder):
    return {x.dtype for x in tensors_of(folder).values()} - {mx.uint32}


def is_finite(folder):
    return bool(mx.isfinite(load_model(folder)[0](TOKENS)).all())


@pytest.mark.parametrize("where", OVERFLOWS)
@pytest.mark.parametrize("options", [{}, {"method": "rtn"}, {"bits": 16}], ids=str)
def test_float16_on_request_is_refused_where_it_overflows(tmp_path, out, where, options):
    source = scaled(write_model(tmp_path / "source", "qwen2"), OVERFLOWS[where], mx.bfloat16)
    with pytest.raises(QuantizationError, match=r"not run in float16.*--dtype bfloat16"):
        convert_model(source, out, dtype="float16", **options)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("where", OVERFLOWS)
@pytest.mark.parametrize(
    ("dtype", "method"), [(mx.float32, "rtn"), (mx.float32, "imatrix"), (mx.float16, "imatrix")]
)
def test_unasked_such_a_model_gets_bfloat16(tmp_path, out, where, dtype, method):
    source = scaled(write_model(tmp_path / "source", "qwen2"), OVERFLOWS[where], dtype)
    assert is_finite(source) == (dtype == mx.float32)
    report = convert_model(source, out, 8, method=method)
    assert float_types(out) == {mx.bfloat16} and is_finite(out)
    assert any("to bfloat16" in note and "overflow" in note for note in report.notes)


def test_loading_does_the_same(tmp_path):
    source = scaled(write_model(tmp_path / "m", "qwen2"), OVERFLOWS["in a product"], mx.float32)
    assert mx.isfinite(mlxq.load(source, bits=8)[0](TOKENS)).all()
    for options in ({}, {"bits": 8}):
        with pytest.raises(QuantizationError, match="not run in float16"):
            mlxq.load(source, dtype="float16", **options)


def test_a_model_that_fits_gets_float16_without_a_word(llama, out):
    report = convert_model(llama, out, 8, method="rtn", dtype="float16")
    assert float_types(out) == {mx.float16} and not report.warnings
    assert kl(stock_model(llama)(TOKENS), load_model(out)[0](TOKENS).astype(mx.float32)) < 0.01


def test_one_that_comes_close_draws_a_warning(tmp_path, out):
    source = scaled(
        write_model(tmp_path / "m", "qwen2"), {"model.norm": 70, "lm_head": 70}, mx.bfloat16
    )
    with pytest.warns(MlxqWarning, match="may overflow float16.*close"):
        convert_model(source, out, method="rtn", dtype="float16")
    assert is_finite(out)


def test_an_overflow_that_leaves_finite_outputs_is_found(llama, out):
    body = """
        def __call__(self, tokens, cache=None):
            x = 1000 * self.model(tokens, cache)
            x = x * mx.rsqrt((x * x).mean(-1, keepdims=True))
            return self.model.embed_tokens.as_linear(x)
    """
    options = {"method": "rtn", "dtype": "float16", "trust_remote_code": True}
    with pytest.raises(QuantizationError, match="its output is wrong"):
        convert_model(with_own_code(llama, body), out, **options)


def test_a_model_that_draws_at_random_is_not_taken_to_overflow(llama, out):
    body = """
        def __call__(self, tokens, cache=None):
            return super().__call__(mx.random.randint(0, 256, tokens.shape), cache)
    """
    options = {"method": "rtn", "dtype": "float16", "trust_remote_code": True}
    assert not convert_model(with_own_code(llama, body), out, **options).warnings


def test_the_result_itself_is_tried_too(tmp_path, out, monkeypatch):
    monkeypatch.setattr(float16, "measure_headroom", lambda *_, **__: Headroom())
    source = scaled(write_model(tmp_path / "m", "qwen2"), OVERFLOWS["in a product"], mx.bfloat16)
    with pytest.raises(QuantizationError, match=r"the result does not run in float16.*down_proj"):
        convert_model(source, out, method="rtn", dtype="float16")
    assert not out.exists()


def test_calibration_sees_the_peak_of_the_last_layer(tmp_path):
    source = scaled(write_model(tmp_path / "m", "qwen2"), {"lm_head": 1000}, mx.float32)
    peak = observe_inputs(
        bound(source, Progress()).model, [TOKENS], Progress(), find_peak=True
    ).peak
    assert peak == pytest.approx(mx.abs(stock_model(source)(TOKENS)).max().item(), rel=1e-3)


@pytest.mark.parametrize(
    ("write", "part"),
    [
        (write_gemma4, "vision_tower.encoder.layers.0.mlp"),
        (write_gemma4, "embed_audio"),
        (write_reranker, "layer.0.intermediate"),
    ],
    ids=["picture", "sound", "ranking"],
)
def test_every_kind_of_input_is_tried(tmp_path, out, write, part):
    source = scaled(write(tmp_path / "source"), {}, mx.float32)
    convert_model(source, out, method="rtn")
    assert float_types(out) == {mx.float16}
    matrices = {
        k: 15_000 * mx.sign(x) for k, x in tensors_of(source).items() if part in k and x.ndim == 2
    }
    change_tensors(source, matrices)
    report = convert_model(source, tmp_path / "loud", method="rtn")
    assert float_types(report.output) == {mx.bfloat16}
    assert any("overflow at" in note for note in report.notes)


def test_a_tower_that_cannot_be_tried_gets_the_safe_type(tmp_path, out):
    source = scaled(write_vlm(tmp_path / "vlm", "llava"), {}, mx.float32)
    convert_model(source, out, method="rtn")
    assert float_types(out) == {mx.bfloat16}
    with pytest.warns(MlxqWarning, match="no input could be made for .*vision_tower"):
        convert_model(source, tmp_path / "asked", method="rtn", dtype="float16")


def test_a_whisper_has_no_other_type_to_go_to(tmp_path, out):
    source = scaled(write_whisper(tmp_path / "source"), {"encoder.blocks.0.mlp": 500}, mx.float32)
    with pytest.raises(QuantizationError, match=r"overflow at encoder.*in no other type"):
        convert_model(source, out, method="rtn")
