"""Images for a model: read from files, or generated here with a description of each."""

from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import cycle, islice
from typing import Any

import numpy as np

from mlxq.storage.formats.images import read_image
from mlxq.storage.formats.media import MediaFile

LONGEST_SIDE = 512
_PROMPT = "Describe this picture."
_COLOURS = {
    "red": (205, 40, 35),
    "green": (45, 150, 60),
    "blue": (35, 75, 200),
    "yellow": (240, 210, 45),
    "orange": (240, 135, 30),
    "purple": (130, 55, 165),
    "black": (15, 15, 15),
    "white": (245, 245, 245),
}
_SHAPES = {"circle": 48, "square": 4, "triangle": 3, "hexagon": 6}
_WORDS = [
    "north",
    "river",
    "market",
    "open",
    "station",
    "garden",
    "winter",
    "total",
    "coffee",
    "bridge",
    "letter",
    "seven",
    "harbour",
    "ticket",
    "window",
    "museum",
    "silver",
    "monday",
    "exit",
    "price",
]


@dataclass(frozen=True)
class ImageExample:
    """An image with a prompt. `answer` is empty if it is not known."""

    image: Any
    prompt: str = _PROMPT
    answer: str = ""


def open_image(file: MediaFile) -> ImageExample:
    """Open an image upright, in RGB over white, and no larger than `LONGEST_SIDE`."""
    from PIL import Image

    image = read_image(file.path)
    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    paper = Image.new("RGBA", image.size, "white")
    return ImageExample(Image.alpha_composite(paper, image).convert("RGB"), file.prompt or _PROMPT)


def _texture(generator: np.random.Generator, slope: float) -> np.ndarray:
    """Make noise whose power falls with frequency, as a photograph's does."""
    frequencies = np.hypot(*np.meshgrid(*[np.fft.fftfreq(LONGEST_SIDE)] * 2))
    spectrum = np.fft.fft2(generator.normal(size=frequencies.shape))
    values = np.fft.ifft2(spectrum / np.maximum(frequencies, 1 / LONGEST_SIDE) ** slope).real
    return (values - values.mean()) / values.std()


def _shapes(draw: Any, generator: np.random.Generator) -> tuple[str, str]:
    draw.rectangle((0, 0, LONGEST_SIDE, LONGEST_SIDE), tuple(generator.integers(110, 190, 3)))
    named = []
    for x, colour in zip((135, 375), generator.permutation([*_COLOURS]), strict=False):
        shape = generator.choice([*_SHAPES])
        radius = int(generator.integers(70, 115))
        centre = (x, int(generator.integers(150, 360)), radius)
        draw.regular_polygon(centre, _SHAPES[shape], fill=_COLOURS[colour])
        named.append(f"{colour} {shape}")
    answer = f"The picture shows a {named[0]} on the left and a {named[1]} on the right."
    return _PROMPT, answer.replace("a orange", "an orange")


def _page(draw: Any, generator: np.random.Generator) -> tuple[str, str]:
    draw.rectangle((0, 0, LONGEST_SIDE, LONGEST_SIDE), (238, 235, 226))
    lines = [f"{' '.join(generator.choice(_WORDS, 2))} {generator.integers(99)}" for _ in range(5)]
    size = int(generator.integers(34, 46))
    draw.multiline_text((30, 50), "\n".join(lines), (20, 20, 30), spacing=36, font_size=size)
    return "Read the text in this picture.", "\n".join(lines)


def _chart(draw: Any, generator: np.random.Generator) -> tuple[str, str]:
    draw.rectangle((0, 0, LONGEST_SIDE, LONGEST_SIDE), "white")
    draw.line([(30, 30), (30, 440), (490, 440)], "black", 3)
    names = generator.permutation(_WORDS)[:4]
    values = generator.permutation(np.arange(10, 95))[:4]
    colours = generator.permutation([*_COLOURS][:6])
    for x, name, value, colour in zip(range(50, 490, 110), names, values, colours, strict=False):
        draw.rectangle((x, 440 - 4 * value, x + 80, 440), _COLOURS[colour])
        draw.text((x + 20, 405 - 4 * value), str(value), "black", font_size=28)
        draw.text((x, 450), name, "black", font_size=24)
    listed = ", ".join(f"{name} {value}" for name, value in zip(names, values, strict=True))
    return "What does this chart show?", f"It is a bar chart with these values: {listed}."


def _landscape(draw: Any, generator: np.random.Generator) -> tuple[str, str]:
    for y in range(LONGEST_SIDE):
        draw.line([(0, y), (LONGEST_SIDE, y)], (70 + y // 3, 130 + y // 4, 225))
    draw.circle(tuple(generator.integers((60, 50), (450, 120))), 38, (255, 240, 150))
    for level, colour in ((230, (105, 110, 130)), (330, (55, 105, 55)), (410, (95, 140, 55))):
        ridge = level + np.cumsum(generator.normal(0, 3000 / level, 33))
        draw.polygon([(0, 512), *zip(range(0, 513, 16), ridge, strict=True), (512, 512)], colour)
    for x, y, radius in generator.integers((20, 390, 16), (490, 460, 36), (7, 3)).tolist():
        draw.rectangle((x - 4, y, x + 4, y + radius + 20), (80, 55, 35))
        draw.circle((x, y), radius, (25, 60 + radius, 30))
    return (
        _PROMPT,
        "It is a landscape with trees, green hills, grey mountains and the sun in a blue sky.",
    )


def _clutter(draw: Any, generator: np.random.Generator) -> tuple[str, str]:
    """Draw overlapping discs of all sizes, whose edges resemble those of a photograph."""
    tint = generator.uniform(60, 190, 3)
    for radius in np.sort(np.minimum(7 / generator.random(900) ** 0.55, 400))[::-1]:
        colour = np.clip(tint + generator.normal(0, 55) + generator.normal(0, 22, 3), 0, 255)
        draw.circle(tuple(generator.integers(0, 512, 2)), radius, tuple(colour.astype(int)))
    return _PROMPT, "It is an abstract pattern of many overlapping circles of different sizes."


@lru_cache(maxsize=4)
def _drawn(count: int, seed: int) -> list[ImageExample]:
    from PIL import Image, ImageDraw, ImageFilter

    generator = np.random.default_rng(seed)
    examples = []
    for scene in islice(cycle((_shapes, _page, _landscape, _chart, _clutter)), count):
        image = Image.new("RGB", (LONGEST_SIDE, LONGEST_SIDE), "grey")
        prompt, answer = scene(ImageDraw.Draw(image), generator)
        light = 1 + 0.07 * _texture(generator, 2) + 0.06 * _texture(generator, 1)
        pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(0.7))) * light[..., None]
        examples.append(
            ImageExample(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), prompt, answer)
        )
    return examples


def drawn_images(count: int, seed: int) -> list[ImageExample]:
    """Generate images. Calibration and scoring use different seeds, so they share no images."""
    # Return copies, because a model's processor may change an image in place.
    return [replace(example, image=example.image.copy()) for example in _drawn(count, seed)]
