import json
import sys

import pytest

import mlxq.tasks
from mlxq import convert_model
from mlxq.cli.main import main
from tests.support.models import change_config

FORECAST = '''
import mlx.core as mx

from mlxq.calibration.sets import CalibrationSet
from mlxq.tasks.task import Task


class Forecast(Task):
    """Reads its first logit as the next value of a series."""

    name, precedence, usage = "time-series-forecasting", 0, 'MODEL = ""  # Forecast with it.'

    @classmethod
    def claim(cls, origin):
        return cls(origin, origin.mlx_lm) if origin.source.config.get("forecasts") else None

    def forward(self, module, batch):
        return module(batch["series"])[..., 0]

    def example(self, length=2):
        return {"series": mx.arange(length)[None]}

    def calibration_set(self, request):
        return CalibrationSet([self.example(64)])

    def evaluate(self, source, others, asked):
        from mlxq.model.engine.lockstep import run_streamed

        wanted, *found = (run_streamed(m, [self.example(32)])[0] for m in (source, *others))
        drifts = [mx.square(x - wanted).mean().item() for x in found]
        return [{"drift": drift, "windows": 1, "length": 32} for drift in drifts]

    def smoke_check(self, source, results, progress):
        found = self.evaluate(source, results, None)
        return [{"drift": each["drift"], "tokens": 32, "damaged": False} for each in found]


TASK = Forecast
'''


def test_a_new_kind_of_model_is_one_file(llama, tmp_path, out, monkeypatch, request, capsys):
    (tmp_path / "forecast.py").write_text(FORECAST)
    monkeypatch.setattr(mlxq.tasks, "__path__", [*mlxq.tasks.__path__, str(tmp_path)])
    request.addfinalizer(lambda: sys.modules.pop("mlxq.tasks.forecast"))
    change_config(llama, forecasts=True)
    (llama / "tokenizer.json").unlink()
    report = convert_model(llama, out, target_bpw=5, method="gptq")
    assert report.task == "time-series-forecasting" and report.check["drift"] > 0
    card = (out / "README.md").read_text()
    assert "(drift 0." in card and "# Forecast with it." in card and report.task in card
    assert main(["evaluate", str(llama), str(out), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["drift"] == pytest.approx(
        report.check["drift"], rel=1e-3
    )
