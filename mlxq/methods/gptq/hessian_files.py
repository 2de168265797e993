"""Storing Hessians on disk, for layers whose inputs are never all in memory at once."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.methods.gptq.collecting import hessians_of
from mlxq.model.engine.layer_forward import run_layer
from mlxq.model.engine.lockstep import lockstep
from mlxq.model.engine.model import LazyModel
from mlxq.runtime import Progress
from mlxq.runtime.streams import evaluated
from mlxq.tensor.observers.hessian import Hessian


class HessianFiles:
    """One file for each matrix that has a distinct input.

    Args:
        owners: For each layer, the layer with the same input under whose name the Hessian is
            stored.
    """

    def __init__(self, folder: Path, owners: Mapping[str, str]) -> None:
        self._folder = folder
        self._owners = owners
        # Both are keyed by the owner's path and the matrix's index in its stack.
        self._files: dict[tuple[str, int], Path] = {}
        self._counts: dict[tuple[str, int], int] = {}

    def __contains__(self, path: str) -> bool:
        return (self._owners[path], 0) in self._files

    def add_to(self, hessian: Hessian, path: str, matrix: int) -> Hessian:
        """Add what is on disk for this matrix to `hessian`, and return it."""
        key = self._owners[path], matrix
        if key in self._files:
            with np.load(self._files[key]) as strips:
                hessian.add_strips([mx.array(x) for x in strips.values()], self._counts[key])
        return hessian

    def _store(self, hessian: Hessian, path: str, matrix: int) -> None:
        file = self._files.setdefault((path, matrix), self._folder / f"{len(self._files)}.npz")
        np.savez(file, *map(np.asarray, evaluated(hessian.strips)))
        self._counts[path, matrix] = hessian.count

    def observe(
        self, model: LazyModel, batches: Sequence[Any], paths: Collection[str], progress: Progress
    ) -> None:
        """Run the float model on the batches, and add the inputs of these layers."""
        owners = {self._owners[path] for path in paths}
        with lockstep(model, batches) as run:
            unseen = sum(run.schedule.inputs[path] for path in owners)
            progress.stage("Observing inputs", len(run.schedule.order))
            if not unseen:
                return
            for calls in run:
                path = calls[0].path
                weight = model.weight(path)
                inputs = sum(call.multiplies_rows for call in calls)
                if path in owners and inputs:
                    for matrix, hessian in enumerate(hessians_of(calls, (), weight.shape)):
                        self._store(self.add_to(hessian, path, matrix), path, matrix)
                    unseen -= inputs
                if not unseen:
                    return
                run_layer(calls, weight)
                progress.advance()
