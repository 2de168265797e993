"""How much text a mixture of experts is calibrated on."""

import re
from types import SimpleNamespace

import numpy as np
import pytest

from mlxq import convert_model
from mlxq.calibration.experts import worthwhile_growth
from mlxq.conversion.stages import calibrate
from mlxq.methods.gptq import sequential
from mlxq.tasks import text
from tests.support.models import steady_kl, write_model


@pytest.mark.parametrize(
    ("coverage", "growth"),
    [
        ([2, 3, 1, 5], 1),
        ([0.6, 0.7, 0.9, 0.8], 2),
        ([0.3, 0.3, 0.3, 0.3], 4),  # Doubling alone gains nothing.
        ([9, 9, 0.3, 0], 1),  # The starved experts are hardly ever used.
        ([0.01, 0.01], 1),
    ],
    ids=str,
)
def test_the_text_grows_while_that_gives_many_tokens_a_covered_expert(coverage, growth):
    assert worthwhile_growth({"experts": np.array(coverage)}, lambda _: True) == growth
    assert worthwhile_growth({"experts": np.array(coverage)}, lambda n: n <= 2) <= 2


@pytest.fixture
def mixture(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_FULL_TOKENS", 512)
    return write_model(tmp_path / "source", "qwen3_moe", num_experts=16)


def starved(report):
    [counts] = re.findall(r"(\d+) of (\d+) experts saw fewer", str(report.notes))
    return tuple(map(int, counts))


def test_more_text_leaves_fewer_experts_starved_and_loses_less(mixture, tmp_path, out):
    options = {"method": "gptq", "bits": 3, "check": False}
    fixed = convert_model(mixture, tmp_path / "fixed", calibration_tokens=512, **options)
    grown = convert_model(mixture, out, **options)

    assert "calibration takes" in str(grown.notes) and "calibration takes" not in str(fixed.notes)
    assert starved(fixed)[1] == starved(grown)[1] == 2 * 16
    assert starved(grown)[0] < starved(fixed)[0] / 2
    assert steady_kl(mixture, out) < steady_kl(mixture, fixed.output)


def test_the_text_does_not_outgrow_the_disk(mixture, out, monkeypatch):
    monkeypatch.setattr(sequential, "total_memory", lambda: 1)  # Every Hessian goes to disk.
    nearly_full = SimpleNamespace(disk_usage=lambda _: SimpleNamespace(free=1000))
    monkeypatch.setattr(calibrate, "shutil", nearly_full)
    report = convert_model(mixture, out, method="gptq", check=False)
    assert "calibration takes" not in str(report.notes)
