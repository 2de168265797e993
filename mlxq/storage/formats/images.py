"""Reading an image of any bit depth as 8-bit pixels."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from mlxq.runtime import SourceError

# High-bit-depth files do not state their white level. These are the levels that programs use.
_FLOAT_WHITES = (1, 255, 4095, 65_535)
_INTEGER_WHITES = (255, 4095, 65_535, 2**31 - 1, 2**32 - 1)
# If the brightest pixel is below this share of the nearest white level, the scale is unknown.
_LEAST_BRIGHTNESS = 1 / 16
# The TIFF tag that distinguishes signed from unsigned samples, and its value for unsigned.
_SAMPLE_FORMAT = 339
_UNSIGNED = (1,)


def _as_eight_bits(pixels: np.ndarray) -> np.ndarray:
    """Scale floats, or integers of 16 or 32 bits. Raises ValueError if their scale is unclear."""
    is_float = pixels.dtype.kind == "f"
    darkest = pixels.min().item()
    brightest = pixels.max().item()
    whites = _FLOAT_WHITES if is_float else _INTEGER_WHITES
    white = next((white for white in whites if brightest <= white), None)
    if white is None or darkest < 0 or 0 < brightest < _LEAST_BRIGHTNESS * white:
        raise ValueError(
            f"its values run from {darkest:g} to {brightest:g}, so its black and white levels are "
            "unclear; save it with 8 bits"
        )
    if is_float:
        return np.rint(pixels * (255 / white)).astype(np.uint8)
    return (pixels // ((white + 1) // 256)).astype(np.uint8)


def read_image(path: Path) -> Any:
    """Return the file as a Pillow RGBA image, rotated upright."""
    from PIL import Image, ImageOps

    try:
        within_limit = warnings.catch_warnings(
            action="error", category=Image.DecompressionBombWarning
        )
        with within_limit, Image.open(path) as stored:
            sample_format = getattr(stored, "tag_v2", {}).get(_SAMPLE_FORMAT, _UNSIGNED)
            image = ImageOps.exif_transpose(stored)
        # Pillow's own conversion would clip high-bit-depth pixels to 255.
        if image.mode.startswith(("I", "F")):
            pixels = np.asarray(image)
            if image.mode == "I" and sample_format == _UNSIGNED:
                pixels = pixels.view(np.uint32)
            image = Image.fromarray(_as_eight_bits(pixels))
        return image.convert("RGBA")
    except (OSError, ValueError, SyntaxError, Warning, Image.DecompressionBombError) as error:
        raise SourceError(f"cannot read {path} as an image: {error}") from None
