import mlx.core as mx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlxq.model.arch.graph import Graph
from mlxq.model.arch.sanitizing import sanitize_lazily
from mlxq.tensor.lazy import LazyTensor


def add(weights, name):
    weights[name] += 1


def multiply(weights, name):
    weights[name] *= 3


def assign(weights, name):
    weights[name][:2] = 7


def rename(weights, name):
    weights[f"{name}.new"] = weights.pop(name)


def share(weights, name):
    weights[f"{name}.twin"] = weights[name]


def stack(weights, name):
    weights[name] = mx.stack(
        [weights[name], weights["matrix"]] if name == "other" else [weights[name]] * 2
    )


def scale_by_value(weights, name):
    weights[name] /= weights[name].max().item()


EDITS = [add, multiply, assign, rename, share, stack, scale_by_value]
SHAPES = {"norm": (8,), "matrix": (2, 8), "other": (2, 8), "experts": (3, 2, 8)}


@given(st.lists(st.tuples(st.sampled_from(EDITS), st.sampled_from(list(SHAPES))), max_size=5))
def test_any_edits_give_what_they_give_on_real_arrays_however_often_they_are_read(edits):
    def sanitize(weights):
        for edit, name in edits:
            if name in weights and (
                edit is not stack
                or weights[name].shape
                == SHAPES[name]
                == getattr(weights.get("matrix"), "shape", None)
            ):
                edit(weights, name)
        return weights

    def arrays():
        return {
            k: mx.random.uniform(1, 2, s, key=mx.random.key(len(k) + ord(k[0])))
            for k, s in SHAPES.items()
        }

    expected = sanitize(arrays())
    tensors = {name: LazyTensor.of(array) for name, array in arrays().items()}
    found = sanitize_lazily(sanitize, sanitize, tensors).tensors
    assert found.keys() == expected.keys()
    for name in [*found] * 2:
        assert mx.array_equal(found[name].read(), expected[name]), name


@pytest.mark.parametrize("layers", [10, 100])
def test_sanitize_does_not_run_again_for_each_small_tensor(layers):
    runs = []

    def sanitize(weights):
        runs.append(1)
        return {name: array.T for name, array in weights.items()}

    tensors = {f"layers.{i}": LazyTensor.of(mx.full((4, 8), i)) for i in range(layers)}
    found = sanitize_lazily(sanitize, sanitize, tensors).tensors
    assert [tensor.read()[0, 0].item() for tensor in found.values()] == list(range(layers))
    assert len(runs) == 2


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_as_many_experts_as_each_has_rows(axis):
    def sanitize(weights):
        return {"stack": mx.stack(list(weights.values()), axis)}

    arrays = {str(i): mx.random.normal((4, 4), key=mx.random.key(i)) for i in range(4)}
    found = sanitize_lazily(sanitize, sanitize, {k: LazyTensor.of(x) for k, x in arrays.items()})
    assert mx.array_equal(found.tensors["stack"].read(), sanitize(arrays)["stack"])
    assert ("stack" in found.streamed) == (axis == 0)


def test_mlx_still_exports_graphs_as_they_are_read_here():
    inputs = {name: mx.zeros((2, 4)) for name in "abcd"}
    a, b, c, d = inputs.values()
    mx.eval(d)
    outputs = {"same": a, "sum": a + b, "stack": mx.stack([c, a])}
    graph = Graph(inputs, outputs)
    assert [graph.made_by(name, ["Add"]) for name in outputs] == ["a", None, None]
    assert Graph(inputs, {"x": a[::-1]}).made_by("x", ["Slice"]) == "a"
    assert [graph.stacked(name) for name in outputs] == [[], [], ["c", "a"]]
    assert graph.sources("sum") == {"a", "b"} and graph.evaluated_inputs() == {"d"}
    assert Graph({}, {"x": mx.from_fp8(a.astype(mx.uint8))}).decodes_fp8 and not graph.decodes_fp8
