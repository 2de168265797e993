import pytest

from mlxq import Progress, convert_model
from mlxq.runtime.clock import StageEstimate, TimeEstimator


class Listening(Progress):
    def __init__(self):
        super().__init__()
        self.estimates, self.stages = [], []

    def stage(self, name, total):
        self.stages.append(name)

    def time_left(self, seconds):
        self.estimates.append((self.stages[-1], seconds))


def test_the_estimate_learns_the_pace_of_the_machine_and_passes_over_what_is_left_out():
    now, heard = 0, Listening()
    clock = TimeEstimator(heard, lambda: now)
    clock.expect(
        [StageEstimate("a", 100), StageEstimate("b", 500), StageEstimate("c", 200, total=40)]
    )
    clock.stage("a", 10)
    assert heard.estimates[-1][1] == pytest.approx(800)
    now = 150
    clock.advance(5)
    assert heard.estimates[-1][1] == pytest.approx(3 * 750, rel=0.02)
    now = 300
    clock.advance(5)
    clock.stage("c", 10)  # As after resuming, only a quarter is left.
    assert heard.estimates[-1][1] == pytest.approx(3 * 50, rel=0.02)


def test_the_first_estimate_of_a_conversion_covers_its_later_stages(llama, tmp_path):
    firsts = []
    for options in ({}, {"method": "gptq", "calibration_tokens": 1024}):
        convert_model(
            llama, tmp_path / str(len(firsts)), progress=(heard := Listening()), **options
        )
        assert heard.estimates[0][0] == "Calibrating" and heard.estimates[-1][1] == pytest.approx(0)
        firsts.append(heard.estimates[0][1])
    assert firsts[1] > 5 * firsts[0]
