"""The default's calibration takes further passes for further tokens."""

import mlx.core as mx
import pytest

from mlxq import Progress
from mlxq.calibration import statistics
from mlxq.calibration.disk_batches import DiskBatches
from tests.support.opening import bound


@pytest.fixture
def model(tiny):
    return bound(tiny("llama"), Progress()).model


def batches(count):
    return [mx.random.randint(0, 256, (2, 32), key=mx.random.key(n)) for n in range(count)]


def test_several_passes_give_the_importance_of_one(model, monkeypatch):
    whole = statistics.observe_inputs(model, batches(7), Progress(), find_peak=True)
    monkeypatch.setattr(statistics, "PASS_TOKENS", 128)
    parted = statistics.observe_inputs(model, DiskBatches(batches(7)), Progress(), find_peak=True)
    # A pass's batches are multiplied as one matrix, and some BLAS kernels round by its height.
    assert parted.peak == pytest.approx(whole.peak, rel=1e-6)
    assert parted.directions.keys() == whole.directions.keys()
    for path, importance in whole.importance.items():
        assert mx.allclose(parted.importance[path], importance, rtol=1e-4)


@pytest.mark.parametrize(("name", "limit"), [("PASS_TOKENS", 256), ("usable_memory", lambda: 1)])
def test_no_pass_grows_with_the_number_of_batches(model, monkeypatch, name, limit):
    lockstep, held = statistics.lockstep, []

    def counted(model, batches, schedule):
        held.append(sum(map(len, batches.values())))
        return lockstep(model, batches, schedule)

    monkeypatch.setattr(statistics, name, limit)
    monkeypatch.setattr(statistics, "lockstep", counted)
    statistics.observe_inputs(model, batches(12), Progress())
    assert sum(held) == 12 and max(held) <= 4
