"""A model that changes arrays in place gets what the same model gets when it makes new ones."""

import copy
import operator

import mlx.core as mx
import pytest

import mlxq
import mlxq.nn as nn
from mlxq import MlxqWarning, QuantizationConfig
from mlxq.methods.gptq import sequential as gptq
from mlxq.methods.gptq.residuals import find_residual_projections
from mlxq.model.engine.model import LazyModel
from tests.support.models import relative_error
from tests.support.nets import ConvNet, images, task


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(64, 64) for _ in range(3)]
        self.norms = [nn.RMSNorm(64) for _ in range(3)]
        self.add = operator.add

    def __call__(self, x):
        x = self.add(x, 0.5)
        for layer in self.layers:
            x = self.add(x, 3 * nn.relu(layer(x)))
        return x


def both_spellings(model):
    other = copy.deepcopy(model)
    other.add = operator.iadd
    return model, other


@pytest.mark.parametrize(
    ("options", "memory"),
    [
        ({"method": "imatrix"}, 1 << 40),
        ({"method": "gptq"}, 1 << 40),
        ({"method": "gptq"}, 1),
        ({"config": QuantizationConfig(activations="static")}, 1 << 40),
    ],
    ids=["imatrix", "gptq", "gptq in passes", "static ranges"],
)
def test_calibration(options, memory, monkeypatch):
    monkeypatch.setattr(gptq, "usable_memory", lambda: memory)
    x, outputs = task(400)[0], []
    for model in both_spellings(Residual()):
        batches = [x[:200], x[200:]]
        outputs.append(mlxq.quantize_model(model, calibration=batches, **options)(x[:]))
        assert mx.array_equal(mx.concatenate(batches), x)
    assert relative_error(*outputs) < 1e-6


def test_distillation():
    x, results = task(160)[0], []
    for teacher in both_spellings(Residual()):
        student = mlxq.quantize_model(copy.deepcopy(teacher))
        results.append(mlxq.distill(teacher, student, mx.split(x, 16)))
    assert results[1].kl_after == pytest.approx(results[0].kl_after, rel=1e-4)


@pytest.mark.parametrize("swaps", [False, True])
def test_the_writers_of_a_residual_stream_are_found(swaps):
    class Normed(Residual):
        def __call__(self, x):
            for norm, layer in zip(self.norms, self.layers, strict=True):
                added = layer(norm(x))
                x = self.add(added, x) if swaps else self.add(x, added)
            return x

    for model in both_spellings(Normed()):
        writers = find_residual_projections(LazyModel.of(model), task(20)[0])
        assert {path: x.norm for path, x in writers.items()} == {
            "layers.0": "norms.0",
            "layers.1": "norms.1",
        }


@pytest.mark.parametrize(
    "change",
    [lambda x: operator.iadd(x, 1), lambda x: operator.imul(x, x), lambda x: x.__setitem__(0, 1)],
    ids=["add", "multiply", "assign"],
)
def test_a_norm_is_not_folded_past_a_change(change):
    class Changing(ConvNet):
        def __call__(self, x):
            change(x := self.conv(x))
            x = self.hidden_norm(self.hidden(self.norm(x).flatten(1)))
            change(x)
            return x

    model, x = Changing().eval(), images()
    model.norm.running_var = mx.full(8, 4.0)
    wanted = model(x)
    with pytest.warns(MlxqWarning, match="^norm cannot be folded"):
        mlxq.fuse_batch_norms(model, x)
    assert mx.allclose(model(x), wanted, atol=1e-5) and isinstance(model.hidden_norm, nn.Identity)
