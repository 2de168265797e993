"""Preparing an image or audio for an mlx-vlm model, as its own generation does."""

from collections.abc import Callable, Generator
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.model.arch.architecture import Architecture
from mlxq.model.arch.library import mlx_vlm
from mlxq.model.arch.origin import Origin
from mlxq.model.arch.private import without_positions
from mlxq.model.arch.tokenizer import small_files, with_fixed_date
from mlxq.runtime import SourceError, blaming
from mlxq.runtime.streams import evaluated

# The processor's arrays, and `scored`: how many positions at the end predict the answer.
ImageInputs = dict[str, Any]


class Processor:
    """Turns an image or audio, with text, into a model's inputs."""

    def __init__(self, origin: Origin, architecture: Architecture, module: nn.Module) -> None:
        utils = mlx_vlm().utils
        self._config = module.config
        with small_files(origin, architecture, "image processor") as folder:
            self._stock = utils.load_processor(folder, False, trust_remote_code=origin.trusted)
            image_processor = utils.load_image_processor(folder, trust_remote_code=False)
            if image_processor:
                self._stock.image_processor = image_processor
        self.tokenizer = getattr(self._stock, "tokenizer", self._stock)
        with_fixed_date(self._stock)
        with_fixed_date(self.tokenizer)
        if self.tokenizer is self._stock and not image_processor:
            raise SourceError(f"{origin.source.folder} has no image processor")
        # Tiles of an enlarged image are many times more expensive, and add no new information.
        if getattr(getattr(self._stock, "image_processor", None), "do_image_splitting", False):
            self._stock.image_processor.do_image_splitting = False

    def _inputs(self, text: str, **media: list[Any]) -> ImageInputs:
        utils = mlx_vlm().utils
        config = self._config
        return utils.prepare_inputs(
            self._stock,
            **media,
            prompts=text,
            image_token_index=getattr(config, "image_token_index", None),
            add_special_tokens=utils.should_add_special_tokens(config.model_type, self._stock),
        )

    def image_inputs(self, image: Any, prompt: str, answer: str = "") -> ImageInputs:
        with blaming(SourceError, "the model's processor rejects an image with its prompt"):
            text = mlx_vlm().apply_chat_template(self._stock, self._config, prompt, num_images=1)
            asked = self._inputs(text, images=[image])
            inputs = self._inputs(text + answer, images=[image]) if answer else asked
        added = inputs["input_ids"].shape[1] - asked["input_ids"].shape[1]
        return evaluated({**inputs, "scored": 1 + max(added, 0)})

    def audio_inputs(self, make_audio: Callable[[int], Any], prompt: str) -> ImageInputs:
        """Return the inputs for audio. `make_audio` produces it at the model's sampling rate."""
        rate = getattr(getattr(self._stock, "feature_extractor", None), "sampling_rate", 16_000)
        with blaming(SourceError, "the model's processor rejects audio with its prompt"):
            text = mlx_vlm().apply_chat_template(self._stock, self._config, prompt, num_audios=1)
            inputs = self._inputs(text, audio=[make_audio(rate)])
        return evaluated({**inputs, "scored": 1})


def _prefill(module: nn.Module, inputs: ImageInputs, cache: Any) -> Any:
    rest = {key: value for key, value in inputs.items() if key != "scored"}
    tokens = rest.pop("input_ids", None)
    pixels = rest.pop("pixel_values", None)
    mask = rest.pop("attention_mask", None)
    features = vars(module.get_input_embeddings(tokens, pixels, mask=mask, **rest))
    rest |= {key: value for key, value in features.items() if value is not None}
    return module.language_model(tokens, cache=cache, **rest)


def answer_logits(architecture: Architecture, module: nn.Module, inputs: ImageInputs) -> mx.array:
    output = _prefill(without_positions(module), inputs, architecture.make_cache(module))
    return output.logits[:, -inputs["scored"] :]


def answer_steps(
    architecture: Architecture, module: nn.Module, inputs: ImageInputs
) -> Generator[mx.array, mx.array, None]:
    module, cache = without_positions(module), architecture.make_cache(module)
    output = _prefill(module, inputs, cache)
    while True:
        token = yield output.logits[:, -1]
        keys = ("cross_attention_states", "encoder_outputs")
        kept = {key: getattr(output, key) for key in keys if getattr(output, key, None) is not None}
        output = module.language_model(token, cache=cache, **kept)
