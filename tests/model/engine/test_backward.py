"""The streamed backward pass, against MLX's own on a model that holds its weights."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

from mlxq import Progress
from mlxq.model.engine import experts, layer_forward
from mlxq.model.engine.backward import Backward, GradientRequest
from mlxq.model.engine.model import LazyModel
from mlxq.runtime.streams import evaluated, parallel_map
from tests.support.models import TOKENS, stock_model
from tests.support.opening import bound


def assert_same_gradients(model, module, batch, folder=None):
    pull = evaluated(mx.random.normal(module(evaluated(batch)).shape))
    loss = nn.value_and_grad(module, lambda: (module(batch) * pull).sum())
    expected = evaluated(dict(tree_flatten(loss()[1])))
    norms = evaluated({name: x for name, x in tree_flatten(module.parameters()) if "norm" in name})
    backward = Backward(model, batch, folder)

    def gradients(_):
        sums = {p: np.zeros((model.weight(p).rows, model.weight(p).width)) for p in model.layers}

        def observe(found):
            sums[found.path][found.rows] += np.array(found.gradient)

        found = backward(batch, lambda _: pull, GradientRequest(model.layers, observe, norms))
        return {f"{p}.weight": x for p, x in sums.items()} | {k: np.array(found[k]) for k in norms}

    for found in parallel_map(gradients, range(2)):
        for name, gradient in found.items():
            wanted = np.array(expected[name]).reshape(gradient.shape)
            assert np.abs(gradient - wanted).max() < 1e-4 * np.abs(wanted).max(), name


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "deepseek_v3", "jamba"])
def test_every_gradient_is_that_of_mlx(tiny, family, tmp_path, monkeypatch):
    monkeypatch.setattr(layer_forward, "bulk_elements", lambda: 20_000)
    monkeypatch.setattr(experts, "bulk_elements", lambda: 20_000)
    model = bound(tiny(family), Progress()).model
    assert_same_gradients(model, stock_model(tiny(family)), TOKENS, tmp_path)
    assert not list(tmp_path.iterdir())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.RMSNorm(16), nn.Linear(16, 16)

    def __call__(self, x, seen=None):
        y = mx.tanh(self.linear(self.norm(x)))
        if seen is not None:
            seen.append(y)
        return x + y, {"extra": y, "nothing": None}


class Tangle(nn.Module):
    """Uses its blocks twice, multiplies their outputs, and lets one of them fill a list."""

    def __init__(self):
        super().__init__()
        self.blocks, self.head = [Block(), Block(), Block()], nn.Linear(16, 4)

    def __call__(self, x):
        seen = []
        first, more = self.blocks[0](x)
        second, _ = self.blocks[1](first, seen)
        third, _ = self.blocks[2](self.blocks[2](second)[0])
        return self.head(third * first + more["extra"] * seen[0])


@pytest.mark.parametrize("on_disk", [False, True])
def test_blocks_that_are_no_simple_chain(on_disk, tmp_path):
    model = Tangle()
    folder = tmp_path if on_disk else None
    assert_same_gradients(LazyModel.of(model), model, mx.random.normal((5, 16)), folder)


@pytest.mark.parametrize("on_disk", [False, True])
def test_blocks_that_add_to_their_input_in_place(on_disk, tmp_path):
    class InPlace(Block):
        def __call__(self, x):
            x += mx.tanh(self.linear(self.norm(x)))
            return x

    model = nn.Sequential(nn.Linear(16, 16), InPlace(), InPlace())
    folder = tmp_path if on_disk else None
    assert_same_gradients(LazyModel.of(model), model, mx.random.normal((5, 16)), folder)


def test_a_block_that_does_not_repeat_itself_is_refused():
    class Noisy(Block):
        def __call__(self, x):
            return self.linear(x) + mx.array(np.random.rand(), mx.float32) * 100

    model = LazyModel.of(nn.Sequential(Noisy()))
    with pytest.raises(ValueError, match=r"layers\.0 gives another output"):
        Backward(model, x := mx.ones((1, 16)))(x, mx.ones_like, GradientRequest((), print, {}))
