"""A checkpoint and a module in memory get the same tensors, by the same planner and driver."""

import pytest
from mlx.utils import tree_flatten

import mlxq
from mlxq.methods.table import METHODS
from mlxq.tensor.scheme import MICROSCALED
from tests.support.models import assert_same_tensors
from tests.support.vision_models import write_vlm

WAYS = [
    *({"method": name} for name in METHODS),
    *({"mode": mode, "method": name} for mode in MICROSCALED for name in ("rtn", "imatrix")),
    {
        "method": "imatrix",
        "bits": 3,
        "layers": ["mlp=8", "o_proj=mxfp8", "embed_tokens=6", "mlp=5:32"],
    },
    {"method": "gptq", "calibration": "text.txt", "layers": ["v_proj=nvfp4"]},
]


@pytest.mark.parametrize("options", WAYS, ids=lambda way: "-".join(map(str, way.values()))[:20])
@pytest.mark.parametrize("family", ["gemma2", "qwen3_moe", "vision"])
def test_both_give_the_same_tensors_bit_for_bit(tiny, tmp_path, out, monkeypatch, family, options):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("The ferry leaves at nine, and at noon when it rains. " * 20)
    source = write_vlm(tmp_path / "vlm", "gemma3") if family == "vision" else tiny(family)
    if options.get("method") in ("gptq", "learned"):
        options = options | {"calibration_tokens": 256}
    mlxq.convert_model(source, out, check=False, **options)
    model = mlxq.quantize_model(mlxq.load(source)[0], **options)
    assert_same_tensors(out, dict(tree_flatten(model.parameters())))
    assert_same_tensors(out, mlxq.save(model, tmp_path / "saved"))
