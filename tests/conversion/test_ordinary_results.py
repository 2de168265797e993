"""`quantize_model` gives an ordinary model, and the one that the converter would write."""

import copy
import pickle

import mlx.core as mx
import pytest

import mlxq
import mlxq.nn as nn
from mlxq import QuantizationConfig as Config
from tests.support.models import TOKENS
from tests.support.nets import ConvNet, images, mlp
from tests.support.vision_models import write_vlm

CONFIGS = {
    "stock": None,
    "channels": Config("int2", output_layer=True),
    "symmetric": Config("int3", "tensor", symmetric=True, biases=True),
    "blocks without a kernel": Config("int2", (4, 16)),
    "static": Config("int3", activations="static"),
    "activations alone": Config(weights=False, activations="dynamic", activation_dtype="int3"),
    "casts": Config("float16"),
    "microscaled": Config("mxfp4"),
}


def pair(kind):
    teacher = ConvNet().eval() if kind == "convolutions" else mlp(64, 128, 64, 8)
    batches = [
        images() if kind == "convolutions" else mx.random.normal((64, 64)) for _ in range(16)
    ]
    student = copy.deepcopy(teacher)
    if kind == "held":
        student.layers = list(map(nn.MaybeQuantized, student.layers))
    options = {"config": CONFIGS.get(kind, CONFIGS["channels"])} if kind != "stock" else {"bits": 2}
    return teacher, mlxq.quantize_model(student, calibration=batches, **options), batches


KINDS = [*CONFIGS, "convolutions", "held"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "twin_of", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"]
)
def test_it_can_be_copied(kind, twin_of):
    _, model, [x, *_] = pair(kind)
    twin = twin_of(model)
    assert mx.array_equal(twin(x), model(x))
    assert mlxq.quantized_tensors(twin).keys() == mlxq.quantized_tensors(model).keys()


@pytest.mark.parametrize("kind", KINDS)
def test_it_can_be_distilled_and_keeps_its_schemes_and_codes(kind):
    teacher, student, batches = pair(kind)
    before = mlxq.quantized_tensors(student)
    result = mlxq.distill(teacher, student, batches[2:], validation=batches[:2], epochs=2)
    assert result.improved or kind in ("casts", "activations alone")
    # Batch by batch, since dynamic ranges depend on the batch.
    p, q = (nn.log_softmax(mx.stack([*map(model, batches[:2])])) for model in (teacher, student))
    assert (p.exp() * (p - q)).sum(-1).mean().item() == pytest.approx(
        result.kl_after, rel=0.02, abs=1e-6
    )
    for name, tensor in mlxq.quantized_tensors(student).items():
        assert tensor.scheme == before[name].scheme
        assert tensor.scheme.is_cast or mx.array_equal(tensor.codes, before[name].codes)


@pytest.mark.parametrize(
    "layers",
    [[], ["mlp=8", "down_proj=3", "mlp=6"], ["down_proj=mxfp8"], ["vision_tower=8"]],
    ids=str,
)
def test_it_gets_the_schemes_that_the_converter_gives(tmp_path, out, layers):
    def schemes(model):
        return {
            p: (x.mode, x.bits, x.group_size) for p, x in model.named_modules() if "scales" in x
        }

    mlxq.convert_model(
        source := write_vlm(tmp_path / "vlm", "llava"), out, method="rtn", layers=layers
    )
    model = mlxq.quantize_model(
        mlxq.load(source)[0],
        calibration=TOKENS,
        layers=layers,
        forward=lambda m, x: m.language_model(x),
    )
    assert schemes(model) == schemes(mlxq.load(out)[0])


def test_a_weight_that_only_a_later_batch_reads_directly_stays_float():
    class FastPath(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)

        def __call__(self, x):
            return (
                self.second(self.first(x)) if len(x) < 8 else self.first(x) @ self.second.weight.T
            )

    with pytest.warns(mlxq.MlxqWarning, match="second.*reads its weight directly"):
        model = mlxq.quantize_model(FastPath(), calibration=[mx.ones((2, 64)), mx.ones((9, 64))])
    assert list(mlxq.quantized_tensors(model)) == ["first.weight"]
