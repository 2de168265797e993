"""Synthetic audio: a voice that babbles, with the pitch, formants and rhythm of speech."""

from functools import lru_cache

import numpy as np

# The first three formants of some vowels and of a nasal, in Hz.
_FORMANTS = (
    *((270, 2290, 3010), (390, 1990, 2550), (530, 1840, 2480), (660, 1720, 2410)),
    *((730, 1090, 2440), (570, 840, 2410), (300, 870, 2240), (490, 1350, 1690), (250, 1200, 2300)),
)
_STEPS_A_SECOND = 200


def _syllables(generator: np.random.Generator, steps: int) -> np.ndarray:
    """Return [steps, 6]: three formants, the voice and hiss loudness, and the hiss pitch."""
    rows: list[tuple[float, ...]] = []
    while len(rows) < steps:
        vowel = _FORMANTS[generator.integers(len(_FORMANTS))]
        hiss = generator.uniform(0.15, 0.8)
        rows += [(*vowel, 0, 0, hiss)] * generator.choice([2, 8, 70], p=[0.5, 0.42, 0.08])
        rows += [(*vowel, 0, generator.uniform(0, 0.3), hiss)] * generator.integers(2, 18)
        rows += [(*vowel, generator.uniform(0.4, 1), 0, hiss)] * generator.integers(14, 36)
    return np.array(rows[:steps])


def _babble(seconds: float, rate: int, generator: np.random.Generator) -> np.ndarray:
    steps = int(seconds * _STEPS_A_SECOND)
    times = np.arange(int(seconds * rate)) / rate

    def gliding(values: np.ndarray, width: int) -> np.ndarray:
        smooth = np.convolve(np.pad(values, width // 2, "edge"), np.ones(width) / width, "valid")
        return np.interp(times, np.arange(steps) / _STEPS_A_SECOND, smooth)

    plan = _syllables(generator, steps)
    mean_pitch = generator.uniform(95, 220)
    pitch = mean_pitch * np.exp(gliding(generator.normal(0, 0.8, steps), 61))
    phase = 2 * np.pi * np.cumsum(pitch) / rate
    voice = np.zeros(len(times))
    formants = [gliding(plan[:, i], 11) * (mean_pitch / 120) ** 0.25 for i in range(3)]
    for harmonic in range(1, int(4500 / mean_pitch)):
        gain = sum(1 / (1 + ((harmonic * pitch - f) / (50 + 0.03 * f)) ** 2) for f in formants)
        voice += (gain + 0.02) / harmonic**0.7 * np.sin(harmonic * phase)
    noise = np.convolve(generator.normal(size=len(times)), np.ones(10) / 3, "same")
    hiss = noise * np.cos(np.pi * np.cumsum(gliding(plan[:, 5], 3)))
    samples = voice / voice.std() * gliding(plan[:, 3], 5) + hiss * gliding(plan[:, 4], 3)
    samples += generator.uniform(0.002, 0.03) * generator.normal(size=len(times))
    return (generator.uniform(0.03, 0.15) * samples).astype(np.float32)


@lru_cache(maxsize=4)
def babble_clips(count: int, seed: int, rate: int) -> tuple[np.ndarray, ...]:
    """Make clips of 8 to 25 seconds.

    They are cached, because this is slow relative to a small model.
    """
    generator = np.random.default_rng(seed)
    return tuple(_babble(generator.uniform(8, 25), rate, generator) for _ in range(count))
