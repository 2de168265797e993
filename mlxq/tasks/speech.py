"""Whisper, which transcribes speech."""

import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.calibration.audio import babble_clips
from mlxq.calibration.disk_batches import DiskBatches
from mlxq.calibration.sets import CalibrationRequest, CalibrationSet
from mlxq.calibration.windows import built_in_texts, evaluation_text, spread
from mlxq.model.arch.library import INSTALL_AUDIO, mlx_audio
from mlxq.model.arch.origin import Origin
from mlxq.model.arch.tokenizer import load_stock_tokenizer, small_files
from mlxq.model.arch.whisper import SAMPLE_RATE, WhisperArchitecture, read_audio
from mlxq.model.engine.lockstep import run_streamed
from mlxq.model.engine.model import LazyModel
from mlxq.quality.answers import answer_divergences, greedy_answers
from mlxq.quality.divergence import DAMAGED_KL, kl_fisher_probe, spread_windows
from mlxq.quality.metrics import Metrics
from mlxq.runtime import OptionError, Progress, SourceError
from mlxq.runtime.streams import evaluated
from mlxq.storage.formats.media import RECORDINGS, MediaFile, read_media
from mlxq.tasks.task import EvaluationRequest, Task
from mlxq.tensor.scheme import Scheme

# A spectrogram, and the tokens that the decoder is given.
Clip = tuple[mx.array, mx.array]

_BUILT_IN_CLIPS = 8
_CHECKED_CLIPS = 2
_SCORED_CLIPS = 16
_BUILT_IN_TOKENS = 64
_TRANSCRIPT_TOKENS = 96
_CLIPS_AT_ONCE = 8
_SHORTEST_CLIP = SAMPLE_RATE // 10

_USAGE = """\
from mlx_audio.stt.utils import load_model

MODEL = ""
model = load_model(MODEL)
recordings = []  # Paths of audio files.
for recording in recordings:
    print(model.generate(recording).text)"""


class _Recordings(CalibrationSet):
    """The user's recordings with the source's own transcripts, or else built-in babble."""

    def __init__(self, task: "Speech", request: CalibrationRequest) -> None:
        self._task = task
        self._request = request
        self._recorded: Sequence[mx.array] = []
        if request.data is not None and request.path is None:
            raise OptionError("a speech model is calibrated on recordings; give their folder")
        if path := request.path:
            self.given, self._recorded = task.read_clips(path, request.file_count, request.progress)

    @cached_property
    def _clips(self) -> Sequence[Clip]:
        task = self._task
        progress = self._request.progress
        if self._recorded:
            return task.transcribed(self._request.fresh_model(), self._recorded, progress)
        progress.note(
            "Calibrating on built-in babble; --calibration FOLDER with real speech gives a better "
            "result."
        )
        return task.built_in_clips(" ".join(built_in_texts()), _BUILT_IN_CLIPS, seed=0)

    def short(self) -> Sequence[Clip]:
        return self._clips

    def for_sensitivity(self) -> Sequence[Clip]:
        return self._clips[:4]


class Speech(Task):
    """A speech recognizer, scored by the KL of its predictions of a transcript."""

    name = "automatic-speech-recognition"
    precedence = 10
    usage = _USAGE
    architecture: WhisperArchitecture
    fisher_probe = staticmethod(kl_fisher_probe)

    @classmethod
    def claim(cls, origin: Origin) -> Task | None:
        if origin.has_custom_code or origin.source.config["model_type"] != "whisper":
            return None
        if not mlx_audio():
            raise SourceError(f"Whisper needs mlx-audio; run {INSTALL_AUDIO}")
        return cls(origin, WhisperArchitecture(origin.source.config))

    def check_scheme(self, scheme: Scheme) -> None:
        if not scheme.is_integer:
            raise OptionError(f"mlx-audio cannot load a Whisper in {scheme}; use --mode affine")

    def make_ready(self, module: nn.Module) -> None:
        """Attach the processor that `generate` needs, as mlx-audio's loader does."""
        with small_files(self.origin, self.architecture, "processor") as folder:
            self.architecture.model_class.post_load_hook(module, folder)  # type: ignore[attr-defined]

    def forward(self, module: nn.Module, batch: Clip) -> mx.array:
        return module(*batch)

    def example(self, length: int = 2) -> Clip:
        return self.architecture.spectrogram(mx.zeros(1)), mx.zeros((1, 2), mx.int32)

    @cached_property
    def _tokenizer(self) -> Any:
        return load_stock_tokenizer(self.origin, self.architecture)

    @cached_property
    def _opening(self) -> list[int]:
        """The decoder's prompt.

        In a multilingual model, its second token specifies the language.
        """
        names = ["startoftranscript", "en", "transcribe", "notimestamps"]
        names = names if self.architecture.build().is_multilingual else names[::3]
        return self._tokenizer.convert_tokens_to_ids([f"<|{name}|>" for name in names])

    def _most_tokens(self, asked: int) -> int:
        return min(asked, self.architecture.dimensions.n_text_ctx - len(self._opening) - 1)

    def _spectrograms(self, files: list[MediaFile], clips_each: int) -> Iterator[mx.array]:
        size = self.architecture.clip_samples
        for file in files:
            audio = read_audio(file.path, clips_each * size / SAMPLE_RATE)
            if len(audio) < _SHORTEST_CLIP or not mx.isfinite(audio).all():
                raise SourceError(f"{file.path} holds no usable audio; remove it")
            for start in range(0, len(audio) - _SHORTEST_CLIP + 1, size):
                yield self.architecture.spectrogram(audio[start : start + size])

    def read_clips(
        self, path: Path, most: int, progress: Progress
    ) -> tuple[list[MediaFile], Sequence[mx.array]]:
        """Return the files, and the spectrograms of at most `most` clips cut from them."""
        files = read_media(path, RECORDINGS, most, progress, prompted=False)
        clips = DiskBatches(self._spectrograms(files, math.ceil(most / len(files))))
        return files, DiskBatches(clips[number] for number in spread(range(len(clips)), most))

    def _steps(self, module: nn.Module, features: mx.array) -> Generator[mx.array, mx.array, None]:
        """Yield each step's logits. The model first predicts the language, and then transcribes."""
        opening = [mx.full((len(features), 1), token) for token in self._opening]
        cache = None
        forced = opening[2:]
        waiting = opening[:1] if forced else opening
        while True:
            for tokens in waiting:  # With a cache, the decoder takes one token at a time.
                logits, cache, _ = module.decoder(tokens, features, cache)
            chosen = yield logits[:, -1]
            waiting = [chosen, *forced]
            forced = []

    def transcribed(
        self,
        model: LazyModel,
        spectrograms: Sequence[mx.array],
        progress: Progress,
        most: int | None = None,
    ) -> Sequence[Clip]:
        """Pair each spectrogram with the model's own transcript of it."""
        encoder = replace(model, forward=lambda module, spectrogram: module.encoder(spectrogram))
        stops = {self._tokenizer.eos_token_id}
        most = self._most_tokens(most or _TRANSCRIPT_TOKENS)
        written = []
        for start in range(0, len(spectrograms), _CLIPS_AT_ONCE):
            features = mx.concatenate(
                run_streamed(encoder, spectrograms[start : start + _CLIPS_AT_ONCE])
            )
            written += greedy_answers(
                model, [evaluated(features)], self._steps, stops, most, progress
            )
        forced = self._opening[2:]
        opening = self._opening[:1] if forced else self._opening
        texts = [[*opening, *tokens[:1], *forced, *tokens[1:]] for tokens in written]
        return DiskBatches(
            (spectrogram, mx.array([text]))
            for spectrogram, text in zip(spectrograms, texts, strict=True)
        )

    def built_in_clips(self, text: str, count: int, seed: int) -> list[Clip]:
        """Pair babble for the encoder with ordinary text for the decoder."""
        tokens = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        windows = spread_windows(tokens, count, self._most_tokens(_BUILT_IN_TOKENS)).tolist()
        return [
            (self.architecture.spectrogram(mx.array(audio)), mx.array([self._opening + window]))
            for audio, window in zip(babble_clips(count, seed, SAMPLE_RATE), windows, strict=True)
        ]

    def trial_batches(self) -> list[Any]:
        [(spectrogram, tokens)] = self.built_in_clips(" ".join(built_in_texts()), 1, seed=0)
        # mlx-audio's `generate` passes it as float16.
        return [(spectrogram.astype(mx.float16), tokens)]

    def calibration_set(self, request: CalibrationRequest) -> CalibrationSet:
        return _Recordings(self, request)

    def evaluate(
        self, source: LazyModel, others: list[LazyModel], asked: EvaluationRequest
    ) -> list[Metrics]:
        if asked.data:
            _, spectrograms = self.read_clips(
                asked.data, asked.windows or _SCORED_CLIPS, asked.progress
            )
            clips = self.transcribed(source, spectrograms, asked.progress, asked.length)
        else:
            asked.progress.note(
                "Scoring on built-in babble; --data FOLDER with real speech gives more meaningful "
                "scores."
            )
            clips = self.built_in_clips(evaluation_text(), asked.windows or _BUILT_IN_CLIPS, seed=1)
        results = answer_divergences(source, others, clips, asked.progress)
        return [metrics | {"clips": len(clips)} for metrics in results]

    def smoke_check(
        self, source: LazyModel, results: list[LazyModel], progress: Progress
    ) -> list[Metrics]:
        clips = self.built_in_clips(evaluation_text(), _CHECKED_CLIPS, seed=1)
        counts = {"tokens": sum(tokens.size for _, tokens in clips), "clips": len(clips)}
        return [
            {"kl": x["kl"], "top1": x["top1"], **counts, "damaged": not x["kl"] < DAMAGED_KL}
            for x in answer_divergences(source, results, clips, progress)
        ]


TASK = Speech
