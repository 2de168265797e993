import copy

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten

import mlxq
import mlxq.nn as nn
from mlxq.methods.distill import resident
from mlxq.methods.distill.checkpoint import teacher_and_student
from mlxq.methods.distill.on_device import DeviceNetwork
from mlxq.methods.distill.resident import resident_student
from mlxq.model.engine.model import call_model
from tests.support.models import TOKENS, assert_same_tensors, relative_error, stock_model
from tests.support.nets import loss_of, mlp, task, train
from tests.support.opening import bound


def test_a_large_teacher_teaches_a_small_student():
    teacher, student, test = train(mlp(64, 256, 256, 4), 150), mlp(64, 32, 4), task(1000)
    result = mlxq.distill(
        teacher, student, [task(64)[0] for _ in range(200)], epochs=4, learning_rate=2e-2
    )
    assert result.improved and result.kl_after < 0.15 * result.kl_before
    assert loss_of(student, *test) < 0.3


@pytest.mark.parametrize("rate", [None, 1e4])
def test_a_quantized_student_improves_or_stays_as_it_was(rate):
    teacher = train(mlp(64, 64, 4), 100)
    student = nn.quantize(copy.deepcopy(teacher), bits=2)
    before = dict(tree_flatten(student.parameters()))
    result = mlxq.distill(teacher, student, [task(64)[0] for _ in range(100)], learning_rate=rate)
    if rate:
        assert result.kl_after == result.kl_before and not result.improved
        assert_same_tensors(before, dict(tree_flatten(student.parameters())))
    else:
        assert result.kl_after < 0.5 * result.kl_before
        assert mx.array_equal(before["layers.0.weight"], student.layers[0].weight)


@pytest.mark.parametrize("room", [0, 1 << 30], ids=["from its files", "on the device"])
def test_a_packed_student_has_the_gradients_of_a_dense_one(tiny, out, monkeypatch, room):
    monkeypatch.setenv("MLXQ_WORK_AS", "gpu")
    monkeypatch.setattr(resident, "has_gpu", lambda: False)  # Or else it computes in bfloat16.
    mlxq.convert_model(tiny("qwen3_moe"), out, 3, method="rtn")
    models = (bound(folder, mlxq.Progress()).model for folder in (tiny("qwen3_moe"), out))
    teacher, packed = teacher_and_student(*models, [TOKENS], compensated=False, room=room)
    assert isinstance(packed.network, DeviceNetwork) == bool(room)
    dense = resident_student(mlxq.load(out)[0], call_model)
    variables = {name: 0.01 * mx.random.normal(x.shape) for name, x in packed.params.start.items()}
    shaped = {name: variables[name].reshape(x.shape) for name, x in dense.params.start.items()}
    lesson = [TOKENS], [stock_model(tiny("qwen3_moe"))(TOKENS)], mx.subtract
    mx.eval(lesson[:2])
    assert relative_error(lesson[1][0], teacher([TOKENS])[0]) < 1e-4
    found, expected = packed.gradients(variables, *lesson), dense.gradients(shaped, *lesson)
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        assert relative_error(gradient.flatten(), found[name].flatten()) < 1e-3, name
