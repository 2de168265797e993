"""A tiny Whisper, judged by mlx-audio."""

import wave

import mlx.core as mx
import numpy as np
import pytest
from mlx_audio.stt.utils import load_model
from mlx_lm.utils import dequantize_model

import mlxq
from mlxq import OptionError, SourceError, convert_model, evaluate_models
from mlxq.runtime import Silence
from mlxq.tasks import speech
from tests.support.models import assert_same_tensors, kl
from tests.support.opening import bound
from tests.support.speech_models import write_whisper

pytestmark = pytest.mark.filterwarnings("ignore:Could not load WhisperProcessor")


def record(file, seconds, rate=16_000, channels=1, pitch=300):
    file.parent.mkdir(exist_ok=True)
    times = np.arange(int(seconds * rate)) / rate
    sound = (9000 * np.sin(2 * np.pi * pitch * times * (1 + times))).astype("<i2")
    with wave.open(str(file), "wb") as stream:
        stream.setparams((channels, 2, rate, 0, "NONE", ""))
        stream.writeframes(sound.repeat(channels).tobytes())
    return file.parent


def stock(folder):
    (model := load_model(folder, strict=True)).set_dtype(mx.float32)
    return dequantize_model(model)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("whisper") / "source")


@pytest.mark.parametrize("vocabulary", [320, 51_865], ids=["english", "multilingual"])
def test_scores_are_stocks_on_the_sources_own_transcript(tmp_path, out, vocabulary):
    source, folder = write_whisper(tmp_path / "source", vocabulary), record(tmp_path / "a/1.wav", 2)
    report = convert_model(source, out, method="rtn")
    assert (report.task, report.library) == ("automatic-speech-recognition", "mlx-audio")
    [result] = evaluate_models(source, out, data=folder, length=8)
    task, models, losses = bound(source, Silence()).task, (stock(source), stock(out)), []
    for sound in task.read_clips(folder, 9, Silence())[1]:
        tokens = [262, 265] if vocabulary == 320 else [262]
        for step in range(8):
            tokens.append(models[0](sound, mx.array([tokens]))[0, -1].argmax().item())
            tokens += [264, 265] * (vocabulary > 320 and step == 0)
        losses.append(kl(*(model(sound, mx.array([tokens])) for model in models)))
    assert result.clips == 2 and result.kl == pytest.approx(np.mean(losses), rel=0.01)


@pytest.mark.parametrize("options", [{}, {"method": "gptq"}, {"target_bpw": 8}], ids=str)
@pytest.mark.parametrize("given", [False, True], ids=["babble", "folder"])
def test_calibration(source, tmp_path, out, options, given):
    folder = record(tmp_path / "a/1.wav", 4) if given else None
    report = convert_model(source, out, calibration=folder, **options)
    assert all(x.weighted_sqnr_db for x in report.layers) and not report.warnings
    assert report.check["clips"] == 2 and any("babble" in note for note in report.notes) != given
    rtn = convert_model(source, tmp_path / "rtn", method="rtn").output
    results = evaluate_models(source, [out, rtn], data=record(tmp_path / "b/1.wav", 4, pitch=420))
    assert results[0].kl < results[1].kl


def test_any_rate_and_channels_give_the_same_sound(source, tmp_path):
    task = bound(source, Silence()).task
    folders = record(tmp_path / "a/1.wav", 1), record(tmp_path / "b/1.WAV", 1, 44_100, 2)
    plain, other = (task.read_clips(folder, 9, Silence())[1][0] for folder in folders)
    assert mx.abs(plain - other).mean() < 0.02 * mx.abs(plain).mean()


def test_what_cannot_be_heard_is_refused(source, tmp_path, out):
    folder = record(tmp_path / "a/1.wav", 0.01)
    with pytest.raises(SourceError, match=r"1\.wav holds no usable audio"):
        convert_model(source, out, calibration=folder)
    (folder / "1.wav").write_text("not sound")
    with pytest.raises(SourceError, match=r"1\.wav as audio"):
        convert_model(source, out, calibration=folder)
    (text := tmp_path / "text.txt").write_text("Words.")
    with pytest.raises(SourceError, match=r"no file that this model takes: \.wav"):
        convert_model(source, out, calibration=text)


def test_what_mlx_audio_cannot_load_is_refused(source, out, monkeypatch):
    with pytest.raises(OptionError, match="mlx-audio cannot load a Whisper in mxfp8"):
        convert_model(source, out, layers=["mlp1=mxfp8"])
    monkeypatch.setattr(speech, "mlx_audio", lambda: None)
    with pytest.raises(SourceError, match=r"mlxq\[audio\]"):
        convert_model(source, out)


def test_in_memory_it_gets_the_converters_tensors(source, tmp_path, out):
    convert_model(source, out, calibration=(folder := record(tmp_path / "a/1.wav", 2)))
    mlxq.save(mlxq.quantize_model(mlxq.load(source)[0], calibration=folder), tmp_path / "saved")
    assert_same_tensors(out, tmp_path / "saved")
