"""A Whisper config together with mlx-audio's code for it."""

import warnings
from functools import partial
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn

from mlxq.model.arch.architecture import Architecture
from mlxq.model.arch.config import Config
from mlxq.model.arch.library import mlx_audio
from mlxq.model.arch.opening import Opened, open_whisper
from mlxq.runtime import SourceError, cause_text, is_machine_failure
from mlxq.runtime.streams import evaluated

SAMPLE_RATE = 16_000


def read_audio(file: Path, seconds: float) -> mx.array:
    """Read the beginning of a recording, in one channel at `SAMPLE_RATE`."""
    try:
        return mlx_audio().utils.load_audio(str(file), SAMPLE_RATE, duration=seconds)
    except Exception as error:  # Each decoder has errors of its own.
        if is_machine_failure(error):
            raise
        raise SourceError(f"cannot read {file} as audio: {cause_text(error)}") from None


def _without_scores(attention: nn.Module, *arrays: mx.array) -> tuple[mx.array, None]:
    """Run attention and discard the scores. The encoder ignores them, at 9 MB per head and clip."""
    return type(attention).qkv_attention(attention, *arrays)[0], None


class WhisperArchitecture(Architecture):
    library = "mlx-audio"
    always_float16 = True

    def __init__(self, config: Config) -> None:
        self._package = mlx_audio().models.whisper
        super().__init__(config, self._package.Model, None, repair=False)
        self.dimensions = self._package.ModelConfig.from_dict(self.config)

    def _build(self) -> nn.Module:
        module = self._package.Model(self.dimensions)
        for block in module.encoder.blocks:
            vars(block.attn)["qkv_attention"] = partial(_without_scores, block.attn)
        return module

    def load_stock(self, folder: Path, strict: bool) -> nn.Module:
        # The loader warns about the missing processor, which does not affect the weights.
        with warnings.catch_warnings(action="ignore"):
            return mlx_audio().utils.load_model(folder, True, strict, model_type="whisper")

    def open_as_user(self, folder: Path, trusted: bool) -> Opened:
        return open_whisper(folder, trusted)

    def lost_towers(self, module: nn.Module) -> list[str]:
        return []

    @property
    def clip_samples(self) -> int:
        return 2 * self.dimensions.n_audio_ctx * self._package.audio.HOP_LENGTH

    def spectrogram(self, samples: mx.array) -> mx.array:
        """Return the log-mel spectrogram of a clip, padded with silence."""
        audio = self._package.audio
        padded = audio.pad_or_trim(samples, self.clip_samples)
        return evaluated(audio.log_mel_spectrogram(padded, self.dimensions.n_mels)[None])
