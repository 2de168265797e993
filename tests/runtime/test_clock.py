import pytest

from mlxq import Progress, convert_model
from mlxq.methods.gptq.hessian_files import HessianFiles
from mlxq.runtime.clock import StageEstimate, TimeEstimator
from tests.support.models import write_model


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


def test_the_pass_for_a_tied_head_is_expected_to_take_the_tokens_that_it_takes(
    tmp_path, monkeypatch
):
    """It sets the pace for the long stages after it, so an error there multiplies the estimate."""
    source = write_model(tmp_path / "source", tie_word_embeddings=True)
    seconds, tokens = [], []
    observe = HessianFiles.observe

    def count_tokens(files, model, batches, *rest):
        tokens.append(sum(batch.size for batch in batches))
        observe(files, model, batches, *rest)

    def keep_estimate(_, stages):
        seconds.extend(stage.seconds for stage in stages if stage.name == "Observing inputs")

    monkeypatch.setattr(HessianFiles, "observe", count_tokens)
    monkeypatch.setattr(TimeEstimator, "expect", keep_estimate)
    for count in (2048, 8192):
        convert_model(
            source, tmp_path / str(count), method="gptq", calibration_tokens=count, check=False
        )
    assert tokens[1] < 2 * tokens[0]
    assert seconds[1] / seconds[0] == pytest.approx(tokens[1] / tokens[0], rel=0.25)
