import pytest

from mlxq import Progress, convert_model
from mlxq.runtime.clock import TimeEstimator


class Listening(Progress):
    def __init__(self):
        super().__init__()
        self.estimates, self.stages = [], []

    def stage(self, name, total):
        self.stages.append(name)

    def time_left(self, seconds):
        self.estimates.append((self.stages[-1], seconds))


def test_the_estimate_extrapolates_the_pace_of_the_current_stage():
    now, heard = 0, Listening()
    clock = TimeEstimator(heard, lambda: now)
    clock.stage("a", 10)
    assert heard.estimates == []
    now = 30
    clock.advance(2)
    now = 100
    clock.advance(8)
    clock.stage("b", 4)
    now = 101
    clock.advance(1)
    assert heard.estimates == [("a", pytest.approx(120)), ("a", 0), ("b", pytest.approx(3))]


@pytest.mark.parametrize("options", [{}, {"method": "gptq", "calibration_tokens": 512}], ids=str)
def test_the_estimate_for_quantizing_falls_to_zero(llama, out, options):
    convert_model(llama, out, progress=(heard := Listening()), **options)
    left = [seconds for stage, seconds in heard.estimates if stage == "Quantizing"]
    assert left[0] > 0 and left[-1] == 0
