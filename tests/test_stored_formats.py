"""Files of every released format version. They are never written again, and must keep loading."""

import mlx.core as mx
import pytest

import mlxq
from mlxq.calibration.cache import StatisticsFile
from mlxq.runtime.ranks import ALONE
from tests.support.commands import ROOT
from tests.support.nets import mlp

VERSIONS = pytest.mark.parametrize(
    "folder", sorted(ROOT.glob("tests/data/version-*")), ids=lambda p: p.name
)
# Each file was made from this input.
X = mx.sin(mx.arange(128.0)).reshape(2, 64)


@VERSIONS
def test_tensors(folder):
    tensors = mlxq.load_tensors(folder / "tensors.safetensors")
    assert tensors["blocks"].scheme == mlxq.Scheme("int6", (2, 10), symmetric=True)
    assert all(mx.allclose(tensor.dequantize(), X, atol=0.02) for tensor in tensors.values())


@VERSIONS
def test_a_saved_model(folder):
    model, _ = mlxq.load(folder / "model", mlp(64, 10, 4))
    assert mx.allclose(model(X), mx.load(str(folder / "model-output.npy")), atol=1e-3)
    assert len(mlxq.quantized_tensors(model)) == 4


@VERSIONS
def test_a_report_and_its_recipe(folder, llama, out):
    report = mlxq.Report.load(folder)
    replayed = mlxq.convert_model(llama, out, recipe=folder / "mlxq_recipe.toml", dry_run=True)
    assert [x.scheme for x in replayed.layers] == [x.scheme for x in report.layers]
    assert report.bits_per_weight == pytest.approx(5, rel=0.01) and report.check["kl"] > 0


def test_a_report_of_version_3():
    report = mlxq.Report.load(ROOT / "tests/data/report-3")
    assert [size["name"] for size in report.sizes] == ["tiny-3bit", "tiny-4bit"]
    assert report.memory[-1]["bytes"] > report.sizes[1]["bytes"] and report.verified["result"]


def test_statistics_of_version_1():
    file = ROOT / "tests/data/statistics-1.safetensors"
    arrays = StatisticsFile(file, mlxq.Progress(), ALONE)._arrays
    shapes = [x.shape for name, x in sorted(arrays.items()) if "down_proj" in name]
    assert shapes == [(1, 256), (4, 256)]


def test_a_report_from_before_version_4_says_nothing_of_what_opened():
    assert mlxq.Report.load(ROOT / "tests/data/report-3").opened is None
