"""The branches that the stock libraries take on a Mac.

mlx-vlm's rotary kernels are switched on. Without Metal, each is replaced by the library's own
ordinary operations. Like a kernel, these stand-ins do not broadcast positions over a batch.
"""

import json

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten
from mlx_vlm.embedding_loader import load_embedding_model
from mlx_vlm.models import rope_utils

import mlxq
from mlxq import Progress, convert_model
from mlxq.calibration.sampler import Script
from mlxq.calibration.sets import CalibrationRequest
from mlxq.model.engine.backward import Backward, GradientRequest
from mlxq.model.engine.differentiable import gradient_on_any_stream
from mlxq.model.engine.lockstep import run_streamed
from mlxq.model.engine.model import LazyModel
from scripts.sweep.sources import sources
from tests.support.models import TOKENS, other_warnings, relative_error
from tests.support.opening import bound
from tests.support.vision_models import write_seeing


def _from_positions(_, __, pairing):
    def kernel(*, inputs, **_):
        x, positions, *rest = inputs
        assert positions.shape[-2:] == (len(x), x.shape[2])
        return rope_utils._mrope_apply(x, x, positions, *rest, pairing)[:1]

    return kernel


def _from_angles(_, pairing, __, sectioned, cos_layout):
    def kernel(*, inputs, **_):
        x, cos, sin, *selector = inputs
        assert cos.shape[-3:-1] == (len(x), x.shape[2])
        if sectioned:
            axes = mx.concatenate(2 * selector)[None, None, None]
            cos, sin = (mx.take_along_axis(each, axes, 0)[0] for each in (cos, sin))
        settings = {"pairing": pairing, "cos_layout": cos_layout, "mrope_section": None}
        return rope_utils._precomputed_rotary(x, x, cos, sin, sectioned=False, **settings)[:1]

    return kernel


@pytest.fixture
def on_metal(monkeypatch):
    monkeypatch.setattr(rope_utils, "_HAS_METAL", True)
    if not mx.metal.is_available():
        monkeypatch.setattr(rope_utils, "_mrope_apply_kernel", _from_positions)
        monkeypatch.setattr(rope_utils, "_rotary_apply_kernel", _from_angles)
    yield
    rope_utils._compiled_mrope_apply.cache_clear()
    rope_utils._compiled_rotary_apply.cache_clear()


@pytest.fixture(scope="module", params=["qwen3_vl", "glm4v"])
def source(request, tmp_path_factory):
    """The first turns by positions, and the second by angles that it has worked out."""
    work = tmp_path_factory.mktemp(request.param)
    if request.param == "qwen3_vl":
        return write_seeing(work / "source")
    return next(sources(f"mlx_vlm:{request.param}", work))[1]


def test_the_memory_is_that_of_any_other_device(source, request, monkeypatch):
    expected = convert_model(source, fit="8GB", dry_run=True)
    request.getfixturevalue("on_metal")

    def on_the_cpus_stream(*_):
        raise ValueError("[metal_kernel] Only supports the GPU.")

    for kernel in ("_mrope_apply_kernel", "_rotary_apply_kernel"):
        monkeypatch.setattr(rope_utils, kernel, on_the_cpus_stream)
    found = convert_model(source, fit="8GB", dry_run=True)
    assert found.memory and (found.memory, found.fit) == (expected.memory, expected.fit)


def test_a_budget_is_measured_and_distilled(source, out, on_metal, tmp_path):
    (text := tmp_path / "text.txt").write_text("The tide came in over the flats at dusk. " * 20)
    smallest = convert_model(source, dry_run=True).bits_per_weight
    options = {"distill": True, "distill_tokens": 512, "calibration": text, "check": False}
    report = convert_model(source, out, target_bpw=smallest, **options)
    assert report.distillation and not other_warnings(report)


def test_batches_of_several_sizes_have_their_own_positions(source, on_metal):
    opened = bound(source, Progress())
    batches = [mx.tile(TOKENS[:, :20], (3, 1)), mx.tile(TOKENS, (2, 1))]
    for batch, output in zip(batches, run_streamed(opened.model, batches), strict=True):
        assert relative_error(run_streamed(opened.model, [batch[:1]])[0], output[-1:]) < 1e-4
    samples = opened.task.calibration_set(
        CalibrationRequest(lambda: bound(source, Progress()).model, Progress())
    )
    assert samples._sample({4: [Script([5, 6])] * 35}, [0])["4"].shape == (35, 4)


def test_a_loaded_model_keeps_its_kernel_and_can_be_distilled(tmp_path, on_metal):
    def logits(model, tokens):
        return model.language_model(tokens).logits

    source = write_seeing(tmp_path / "source")
    teacher, student = mlxq.load(source)[0], mlxq.load(source, bits=2, method="rtn")[0]
    assert student.language_model.layers[0].self_attn.rotary_emb.fused_apply
    logits(student, TOKENS)  # It now holds a compiled function.
    result = mlxq.distill(teacher, student, [TOKENS[:, :16]] * 4, forward=logits)
    assert result.kl_after < result.kl_before


def test_qwen3_vls_embedder_as_it_is_published(tmp_path, out, on_metal):
    """It has its generator's model_type, and a pooling folder."""
    source = write_seeing(tmp_path / "source")
    (source / "1_Pooling").mkdir()
    (source / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_lasttoken": True}))
    (text := tmp_path / "text.txt").write_text("Gulls stood about on the cold sand. " * 25)
    report = convert_model(source, out, 8, calibration=text)
    assert report.task == "feature-extraction" and report.check["cosine"] > 0.999
    assert load_embedding_model(out)(TOKENS).text_embeds.shape == (1, 128)


@mx.custom_function
def _kernel(x):
    return mx.tanh(x)


@_kernel.vjp
def _(*_):
    raise ValueError("[Primitive::vjp] Not implemented for CustomKernel.")


class Recurrent(nn.Module):
    """As RWKV-7, it picks a kernel by where it runs, in training too."""

    def __init__(self, runs_kernel):
        super().__init__()
        self.first, self.second, self.runs_kernel = nn.Linear(8, 8), nn.Linear(8, 8), runs_kernel

    def __call__(self, x):
        return self.second((_kernel if self.runs_kernel() else mx.tanh)(self.first(x)))


def test_a_kernel_without_a_gradient_is_differentiated_on_the_cpu():
    def loss(parameters):
        return model.update(parameters)(x).sum()

    device, x, found = mx.new_stream(mx.default_device()), mx.random.normal((4, 8)), {}
    model = Recurrent(lambda: mx.default_stream(mx.default_device()) == device)
    mx.eval(parameters := model.parameters())
    expected = dict(tree_flatten(mx.grad(loss)(parameters)))
    with mx.stream(device):
        with pytest.raises(ValueError, match="Not implemented"):
            mx.grad(loss)(parameters)
        direct = gradient_on_any_stream(loss, parameters)
        lazy = LazyModel.of(model.update(parameters))
        wanted = GradientRequest(
            lazy.layers, lambda rows: found.update({rows.path: rows.gradient}), {}
        )
        Backward(lazy, x)(x, mx.ones_like, wanted)
    for gradient in (found["first"], direct["first"]["weight"]):
        assert relative_error(expected["first.weight"], gradient) < 1e-3
