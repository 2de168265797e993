"""Calls to a plain layer, together or apart, against the layer's own output."""

from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlxq.model.engine import layer_forward
from mlxq.model.engine.hooks import LayerCall
from mlxq.runtime.streams import evaluated
from mlxq.tensor.lazy import LazyTensor
from scripts.counting import counting

WIDTH = 16
LAYERS = {
    "linear": lambda height: (nn.Linear(WIDTH, height, bias=False), "__call__"),
    "biased": lambda height: (nn.Linear(WIDTH, height), "__call__"),
    "tied": lambda height: (nn.Embedding(height, WIDTH), "as_linear"),
}


@pytest.fixture(autouse=True)
def _five_rows_at_a_time(monkeypatch):
    monkeypatch.setattr(layer_forward, "bulk_elements", lambda: 5 * WIDTH)
    monkeypatch.setattr(layer_forward, "_LEAST_WEIGHTS_FOR_A_CORE", 2 * WIDTH)


def calls_to(kind, height, shapes):
    layer, method = LAYERS[kind](height)
    inputs = [mx.random.normal((*shape, WIDTH)) for shape in shapes]
    evaluated((layer.parameters(), inputs))
    return [LayerCall("layer", layer, method, (x,), {}) for x in inputs]


@given(
    st.sampled_from(list(LAYERS)),
    st.integers(1, 23),
    st.lists(st.lists(st.sampled_from([0, 1, 2, 3, 40]), max_size=2), min_size=1, max_size=4),
)
def test_each_call_gets_the_layers_own_output(kind, height, shapes):
    calls = calls_to(kind, height, shapes)
    layer_forward.run_layer(calls, LazyTensor.of(calls[0].layer.weight))
    for call in calls:
        wanted = getattr(call.layer, call.method)(call.x)
        assert call.result.shape == wanted.shape and mx.allclose(call.result, wanted, atol=1e-5)


def test_short_calls_share_one_product_for_each_run_of_rows():
    calls, spans = calls_to("linear", 20, [(3,)] * 8), []
    weight = LazyTensor.of(calls[0].layer.weight)
    read = weight.open()
    counted = replace(weight, open=lambda: lambda *span: spans.append(span) or read(*span))
    with counting() as counts:
        layer_forward.run_layer(calls, counted)
    assert sorted(row for span in spans for row in range(*span)) == [*range(20)]
    assert counts.launches < len(calls) * len(spans)
