"""A gptq result that is clearly worse than rounding is no success."""

from dataclasses import replace

import mlx.core as mx
import pytest

import mlxq
from mlxq import QuantizationError, convert_model
from mlxq.evaluation.baseline import stock_rounding
from mlxq.methods.method import by_rows
from mlxq.methods.table import METHODS
from mlxq.runtime import Silence
from mlxq.tensor.solvers.ranged import round_to_nearest
from tests.support.models import steady_kl, write_model
from tests.support.opening import bound

GPTQ = {"method": "gptq", "calibration_tokens": 256}


def solve_with_noise(monkeypatch, share):
    def solve(problem):
        def rounded(path, _, rows):
            noise = share * mx.random.normal(rows.shape, key=mx.random.key(len(path)))
            return round_to_nearest((rows * (1 + noise)).astype(rows.dtype), problem.schemes[path])

        return by_rows(problem, rounded, 1 << 20)

    monkeypatch.setitem(METHODS, "gptq", replace(METHODS["gptq"], solve=solve))


def test_it_is_refused_and_the_work_is_kept(llama, tmp_path, out, monkeypatch):
    solve_with_noise(monkeypatch, 0.15)
    with pytest.raises(QuantizationError, match=r"worse .* than rounding.*--method imatrix"):
        convert_model(llama, out, **GPTQ)
    assert not out.exists()
    assert "Resuming" in str(convert_model(llama, out, check=False, **GPTQ).notes)
    rounded = convert_model(llama, tmp_path / "rtn", method="rtn").output
    assert steady_kl(llama, out) > 1.5 * steady_kl(llama, rounded)


def test_one_that_is_about_as_good_is_written(llama, out, monkeypatch):
    solve_with_noise(monkeypatch, 0.03)
    assert convert_model(llama, out, **GPTQ).check


def test_the_baseline_is_the_checkpoint_that_rounding_gives(tmp_path, out):
    """Its unquantized floats are cast too, which is most of the loss at 8 bits."""
    source = write_model(tmp_path / "source", dtype=mx.float32)
    options = {"dtype": "bfloat16", "layers": ["*=none", "layers.1.mlp=8"]}
    mlxq.convert_model(source, out, 8, method="rtn", **options)
    rounded = bound(out, Silence()).model
    baseline = stock_rounding(bound(source, Silence()).model, rounded)
    for name, tensor in rounded.tensors.items():
        assert mx.array_equal(baseline.tensors[name].read(), tensor.read()), name
