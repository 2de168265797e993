"""Large stacks of experts, against the layer's own output with all of its weight."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlx_lm.models.switch_layers import SwitchLinear

from mlxq.model.engine import experts, layer_forward
from mlxq.model.engine.gradients import layer_gradients
from mlxq.model.engine.hooks import LayerCall
from mlxq.runtime.streams import evaluated
from mlxq.tensor.lazy import LazyTensor

HEIGHT, WIDTH = 8, 16


@pytest.fixture(autouse=True)
def _three_experts_at_a_time(monkeypatch):
    for module in (experts, layer_forward):
        monkeypatch.setattr(module, "bulk_elements", lambda: 3 * HEIGHT * WIDTH)


def calls_to(count, routes):
    layer = SwitchLinear(WIDTH, HEIGHT, count)
    layer.bias = mx.random.normal(layer.bias.shape)
    inputs = [(mx.random.normal((len(x), 1, WIDTH)), mx.array(x, mx.uint32)) for x in routes]
    evaluated((layer.parameters(), inputs))
    return [
        LayerCall("stack", layer, "__call__", args, {"sorted_indices": True}) for args in inputs
    ]


@given(st.lists(st.lists(st.integers(0, 10), min_size=1).map(sorted), min_size=1, max_size=3))
def test_outputs_and_gradients_are_the_layers_own(routes):
    calls = calls_to(11, routes)
    layer, first = calls[0].layer, calls[0]
    layer_forward.run_layer(calls, weight := LazyTensor.of(layer.weight))
    for call in calls:
        assert mx.allclose(call.result, layer(*call.args), atol=1e-5)
    pull, of_weight = mx.random.normal(first.result.shape), np.zeros((11 * HEIGHT, WIDTH))

    def observe(found):
        of_weight[found.rows] += np.array(found.gradient)

    [of_x] = layer_gradients(first, weight, pull, observe)
    wanted = mx.vjp(lambda x, w: first.run(x, weight=w), [first.x, layer.weight], [pull])[1]
    assert mx.allclose(of_x, wanted[0], atol=1e-4)
    assert np.allclose(of_weight, wanted[1].reshape(-1, WIDTH), atol=1e-4)


def test_reads_grow_as_the_experts_do_and_spare_those_without_tokens():
    def reads(count, route):
        calls, spans = calls_to(count, [route]), []
        weight = LazyTensor.of(calls[0].layer.weight)
        read = weight.open()
        layer_forward.run_layer(
            calls, replace(weight, open=lambda: lambda *x: spans.append(x) or read(*x))
        )
        return len(spans)

    assert [reads(n, [*range(n)]) for n in (12, 120)] == [4, 40]
    assert reads(120, [0, 1, 119]) == 2
