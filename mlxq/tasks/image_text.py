"""Models that generate text about images. An audio tower is only run for the float16 test."""

import copy
import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxq.calibration.audio import babble_clips
from mlxq.calibration.disk_batches import DiskBatches
from mlxq.calibration.images import ImageExample, drawn_images, open_image
from mlxq.calibration.sets import CalibrationRequest, CalibrationSet
from mlxq.model.arch.advice import take_inventory, tower_layers
from mlxq.model.arch.origin import Origin
from mlxq.model.arch.vision import ImageInputs, Processor, answer_logits, answer_steps
from mlxq.model.engine.model import LazyModel
from mlxq.nn.module_tree import weighted_layers
from mlxq.plan.request import Inventory
from mlxq.quality.answers import answer_divergences, greedy_answers
from mlxq.quality.divergence import DAMAGED_KL
from mlxq.quality.metrics import Metrics
from mlxq.runtime import OptionError, Progress, SourceError, blaming
from mlxq.storage.formats.media import IMAGES, is_media, read_media
from mlxq.tasks.generation import Generation
from mlxq.tasks.sampled_text import SampledText
from mlxq.tasks.task import EvaluationRequest, Task

# The number of built-in images, and their seed.
_FOR_CALIBRATION = (10, 0)
_FOR_SCORING = (5, 1)
_FOR_THE_CHECK = (2, 1)
_SCORED_FILES = 16
_ANSWER_TOKENS = 32
_TRIAL_PIXELS = (224, 224)
_AUDIO_SECONDS = 3

_USAGE = """\
from mlx_vlm import apply_chat_template, generate, load

MODEL = ""
model, processor = load(MODEL)
images = []  # Paths or URLs.
question = "Describe this picture." if images else "Why is the sky blue?"
prompt = apply_chat_template(processor, model.config, question, num_images=len(images))
print(generate(model, processor, prompt, images or None, max_tokens=32).text)"""


class _TextAndImages(SampledText):
    """Text for the language model, plus images if the user gives them or a tower needs them."""

    task: "ImageText"

    def __init__(self, task: "ImageText", request: CalibrationRequest) -> None:
        folder = request.path if request.path and is_media(request.path, IMAGES) else None
        super().__init__(task, replace(request, data=None) if folder else request)
        self._images: Sequence[ImageInputs] = []
        if folder:
            self.given = files = read_media(folder, IMAGES, request.file_count, request.progress)
            self._images = DiskBatches(task.image_inputs(open_image(file)) for file in files)

    def reaching(self, paths: Collection[str]) -> CalibrationSet:
        if self._images or not self.task.needs_images(paths):
            return self
        if not self.task.takes_images:
            if self.request.calibrates:
                self.request.progress.warn(
                    f"Its tower is not calibrated: {self.task.why_no_images}."
                )
            return self
        with_images = copy.copy(self)
        with_images._images = self.task.image_batches(drawn_images(*_FOR_CALIBRATION))
        return with_images

    def short(self) -> Sequence[Any]:
        if not self._images:
            return super().short()
        return DiskBatches(chain(super().short(), self._images))

    def full(self) -> Sequence[Any]:
        return [*super().full(), *self._images]

    def for_sensitivity(self) -> Sequence[Any]:
        return [*super().for_sensitivity(), *self._images[:2]]

    def shaped_like_full(self) -> Sequence[Any]:
        return self.full() if self.documents else [*super().shaped_like_full(), *self._images]


def _pooled(text: Metrics, images: Metrics) -> Metrics:
    """Combine the metrics on text and on images, with equal weight."""
    both = {key: (text[key] + images[key]) / 2 for key in ("kl", "top1")}
    if text.get("kl_stderr"):
        both["kl_stderr"] = math.hypot(text["kl_stderr"], images["kl_stderr"]) / 2
    if "kl_p99" in text:
        both["kl_p99"] = max(text["kl_p99"], images["kl_p99"])
    apart = {"text_kl": text["kl"], "image_kl": images["kl"], "pictures": images["windows"]}
    return text | both | apart


class ImageText(Generation):
    """A language model with a vision tower, scored on text and on its answers about images."""

    name = "image-text-to-text"
    precedence = 30
    usage = _USAGE

    @classmethod
    def claim(cls, origin: Origin) -> Task | None:
        if origin.text_only or (origin.mlx_lm and not origin.has_tower) or not origin.mlx_vlm:
            return None
        task = cls(origin, origin.mlx_vlm)
        return task if task.needs_images(weighted_layers(origin.vlm_module)) else None

    def needs_images(self, paths: Collection[str]) -> bool:
        return bool(tower_layers(self.origin.vlm_module, paths))

    @cached_property
    def _processor(self) -> Processor:
        return Processor(self.origin, self.architecture, self.origin.vlm_module)

    def image_inputs(self, example: ImageExample) -> ImageInputs:
        return self._processor.image_inputs(example.image, example.prompt, example.answer)

    def image_batches(self, images: Sequence[ImageExample]) -> list[ImageInputs]:
        return [self.image_inputs(example) for example in images]

    @cached_property
    def _example_image(self) -> list[ImageInputs]:
        return self.image_batches(drawn_images(1, 0))

    def _trace(self, batches: Sequence[ImageInputs]) -> None:
        """Run the model's code on shapes alone."""
        module = self.architecture.build()
        module.apply(mx.zeros_like)
        LazyModel(module, {}, weighted_layers(module), self.forward).schedule(batches)

    @cached_property
    def why_no_images(self) -> str:
        """Why the model cannot be shown an image, or "" if it can."""
        try:
            with blaming(SourceError, "it does not run on an image"):
                self._trace(self._example_image)
        except SourceError as error:
            return str(error)
        return ""

    @cached_property
    def _example_audio(self) -> list[ImageInputs]:
        """A batch with audio.

        It is empty if the model takes no audio, or none can be prepared for it.
        """

        def babble(rate: int) -> Any:
            return babble_clips(1, 0, rate)[0][: _AUDIO_SECONDS * rate]

        if not any("audio" in path for path in weighted_layers(self.origin.vlm_module)):
            return []
        with suppress(SourceError), blaming(SourceError, "it does not run on audio"):
            batches = [self._processor.audio_inputs(babble, "What is said here?")]
            self._trace(batches)
            return batches
        return []

    @property
    def takes_images(self) -> bool:
        return not self.why_no_images

    def forward(self, module: nn.Module, batch: Any) -> mx.array:
        if isinstance(batch, dict):
            return answer_logits(self.architecture, module, batch)
        return super().forward(module, batch)

    def examples(self, metrics: Metrics) -> list[Any]:
        return super().examples(metrics) + (self._example_image if "pictures" in metrics else [])

    def trial_batches(self) -> list[Any]:
        batches = super().trial_batches()
        if self.takes_images:
            [example] = drawn_images(1, 0)
            batches += self.image_batches(
                [replace(example, image=example.image.resize(_TRIAL_PIXELS))]
            )
        return batches + self._example_audio

    def inventory(self, model: LazyModel) -> Inventory:
        """Also trace an image, because only that shows which tower weights are read directly."""
        with suppress(SourceError), blaming(SourceError, "the model does not run"):
            return take_inventory(model, [self.example(), *self._example_image])
        return super().inventory(model)

    def calibration_set(self, request: CalibrationRequest) -> CalibrationSet:
        return _TextAndImages(self, request)

    def _with_answers(
        self, source: LazyModel, images: list[ImageExample], asked: EvaluationRequest
    ) -> list[ImageInputs]:
        tokenizer = self._processor.tokenizer
        stated = self.architecture.stop_tokens()
        stops = {tokenizer.eos_token_id, *(stated if isinstance(stated, list) else [stated])}
        steps = partial(answer_steps, self.architecture)
        most = asked.length or _ANSWER_TOKENS
        written = greedy_answers(
            source, self.image_batches(images), steps, stops, most, asked.progress
        )
        texts = tokenizer.batch_decode(written, skip_special_tokens=True)
        return self.image_batches(
            [replace(x, answer=a) for x, a in zip(images, texts, strict=True)]
        )

    def shared_with(self, other: Task) -> Task | None:
        if isinstance(other, ImageText):
            return self
        return Generation(self.origin, self.architecture).shared_with(other)

    def evaluate(
        self, source: LazyModel, others: list[LazyModel], asked: EvaluationRequest
    ) -> list[Metrics]:
        """Score on the given images or text. Without either, use built-in data of both kinds."""
        progress = asked.progress
        if asked.data and is_media(asked.data, IMAGES):
            if asked.kv_bits:
                raise OptionError("--kv-bits scores on text alone, and not on images")
            files = read_media(asked.data, IMAGES, asked.windows or _SCORED_FILES, progress)
            batches = self._with_answers(source, [open_image(file) for file in files], asked)
            on_images = answer_divergences(source, others, batches, progress)
            return [metrics | {"pictures": len(files)} for metrics in on_images]
        on_text = super().evaluate(source, others, asked)
        if asked.data or asked.kv_bits or not self.takes_images:
            return on_text
        batches = self.image_batches(drawn_images(*_FOR_SCORING))
        on_images = answer_divergences(source, others, batches, progress)
        return list(map(_pooled, on_text, on_images))

    def smoke_check(
        self, source: LazyModel, results: list[LazyModel], progress: Progress
    ) -> list[Metrics]:
        checks = super().smoke_check(source, results, progress)
        quantized = [[path for path in x.layers if x.weight(path).encoding] for x in results]
        with_tower = [number for number, paths in enumerate(quantized) if self.needs_images(paths)]
        if not (with_tower and self.takes_images):
            return checks
        batches = self.image_batches(drawn_images(*_FOR_THE_CHECK))
        on_images = answer_divergences(source, [results[n] for n in with_tower], batches, progress)
        for number, metrics in zip(with_tower, on_images, strict=True):
            damaged = checks[number]["damaged"] or not metrics["kl"] < DAMAGED_KL
            checks[number] = _pooled(checks[number], metrics) | {"damaged": damaged}
        return checks


TASK = ImageText
