"""A tiny Whisper model."""

from mlx_audio.stt.models import whisper
from tokenizers import Tokenizer

from tests.support.published import varied, write

CONFIG = {
    "model_type": "whisper",
    "d_model": 64,
    "num_mel_bins": 80,
    "max_source_positions": 50,  # A clip is then one second.
    "max_target_positions": 24,
    **{
        f"{part}_{key}": 2
        for part in ("encoder", "decoder")
        for key in ("layers", "attention_heads")
    },
}
SPECIAL = [f"<|{name}|>" for name in ("startoftranscript", "en", "transcribe", "notimestamps")]


def write_whisper(folder, vocabulary=320):
    config = CONFIG | {"vocab_size": vocabulary}
    write(folder, config, varied(whisper.Model(whisper.ModelConfig.from_dict(config))))
    (tokenizer := Tokenizer.from_file(str(folder / "tokenizer.json"))).add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
