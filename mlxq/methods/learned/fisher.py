"""Measuring how an error in each block's output affects the model's output.

To second order, an error e in a token's residual stream costs e F eᵀ / 2 in KL, where F is the
Fisher matrix, [width, width]. F is the covariance of the stream's gradient when the model's output
gets a random cotangent, as in `calibration/sensitivity.py`. A few backward passes give those
gradients for all blocks at once, so they are stored on disk until each block needs them.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.calibration.sensitivity import random_signs
from mlxq.calibration.windows import spread
from mlxq.model.engine.backward import Backward, GradientRequest
from mlxq.model.engine.head import find_head
from mlxq.model.engine.model import LazyModel
from mlxq.model.engine.passes import token_count
from mlxq.quality.divergence import kl_fisher_probe, map_positions
from mlxq.runtime import Progress
from mlxq.runtime.streams import evaluated, parallel_map
from mlxq.storage.output.files import write_arrays
from mlxq.tensor.checks import is_finite
from mlxq.tensor.observers.hessian import Hessian

FISHER_TOKENS = 4096
# This share of the diagonal is added, because directions that are cheap on one text may be
# expensive on another.
_DIAGONAL_SHARE = 0.3


class Fishers:
    """The gradients of the blocks' outputs, in a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, set[Path]] = defaultdict(set)

    def measure(
        self, model: LazyModel, blocks: Collection[str], batches: Sequence[Any], progress: Progress
    ) -> None:
        """Run the backward passes. A pass stops early at an operation that has no gradient."""
        tokens = sum(map(token_count, batches))
        batches = evaluated(spread(batches, max(1, round(len(batches) * FISHER_TOKENS / tokens))))
        head = find_head(model, model.schedule(batches[:1]))
        vocabulary = model.weight(head).rows if head else None
        backward = Backward(model, batches[-1], self._folder)

        def take_pass(number: int) -> dict[str, Path]:
            generator = np.random.default_rng(number)
            files: dict[str, Path] = {}

            def probe(rows: mx.array) -> mx.array:
                signs = random_signs(generator, rows.shape)
                if rows.shape[-1] == vocabulary:
                    return kl_fisher_probe(rows, signs)
                # For any other kind of output, use the squared error.
                return signs.astype(mx.float32)

            def store(block: str, gradient: mx.array) -> None:
                if block in blocks:
                    files[block] = self._folder / f"{number}-{len(files)}.safetensors"
                    write_arrays(files[block], {"gradient": gradient.astype(mx.bfloat16)})

            request = GradientRequest((), lambda _: None, {}, store)
            with suppress(ValueError):  # MLX's "[Primitive::vjp] Not implemented".
                backward(batches[number], lambda output: map_positions(probe, output), request)
            return files

        progress.stage("Measuring sensitivity", len(batches))
        for files in parallel_map(take_pass, range(len(batches))):
            for block, file in files.items():
                self._files[block].add(file)
            progress.advance()

    def take(self, block: str, width: int) -> mx.array | None:
        """Return a block's normalised Fisher matrix, or None if no gradient reached it."""
        sums = Hessian(width)
        for file in sorted(self._files.pop(block, ())):
            sums.update(mx.load(str(file))["gradient"].astype(mx.float32).reshape(-1, width))
            mx.eval(sums.strips)
            file.unlink()
        if not sums.count or not all(map(is_finite, sums.strips)):
            return None
        fisher, _, _ = sums.damped()
        return evaluated(fisher + _DIAGONAL_SHARE * mx.diag(mx.diagonal(fisher)))
