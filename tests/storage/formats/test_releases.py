"""Whole models as the makers of each format saved them, by scripts/make_releases.py."""

import mlx.core as mx
import numpy as np
import pytest

from mlxq import OptionError, convert_model
from tests.support.commands import ROOT
from tests.support.models import relative_error, stock_model

RELEASES = ROOT / "tests/data/releases"
# The schemes of the down and the up projection, where the codes are kept.
KEPT = {
    "autoround-mixed": ("8-bit/32", "4-bit/32"),
    "autoround-asymmetric": ("2-bit/32", "2-bit/32"),
    "autoround-awq": ("4-bit/32", "4-bit/32"),
    "compressed-tensors-mixed": ("8-bit/128", "4-bit/32"),
    "gemma-qat": ("8-bit/128", "2-bit/64"),
}


def error_against_makers(name, folder):
    expected = np.load(RELEASES / name / "expected.npz")
    logits = stock_model(folder)(mx.array(expected["tokens"]))
    return relative_error(mx.array(expected["logits"]), logits)


@pytest.mark.parametrize("name", KEPT)
def test_codes_are_kept_at_each_layers_own_width(name, out):
    report = convert_model(RELEASES / name, out, check=False)
    layers = {layer.path.rpartition(".")[2]: layer for layer in report.layers}
    assert (layers["down_proj"].scheme, layers["up_proj"].scheme) == KEPT[name]
    assert all("repacked unchanged" in layer.reason for layer in report.layers if layer.quantized)
    assert error_against_makers(name, out) < 0.005


@pytest.mark.parametrize("name", ["bitsandbytes-nf4-nested", "bitsandbytes-fp4"])
def test_bitsandbytes_is_decoded(name, out):
    with pytest.raises(OptionError, match=r"not evenly spaced.*--requantize"):
        convert_model(RELEASES / name, out)
    convert_model(RELEASES / name, out, dequantize=True, check=False)
    assert error_against_makers(name, out) < 0.005


@pytest.mark.parametrize("name", sorted(folder.name for folder in RELEASES.iterdir()))
def test_the_headers_alone_give_the_plan(name, hub, tmp_path):
    hub.publish("org/release", RELEASES / name)
    options = {"bits": 4, "requantize": True, "method": "rtn", "check": False}
    planned = convert_model("org/release", tmp_path / "dry", dry_run=True, **options)
    done = convert_model(RELEASES / name, tmp_path / "done", **options)
    assert [x.scheme for x in planned.layers] == [x.scheme for x in done.layers]
