"""Storing Hessians on disk, for layers whose inputs are never all in memory at once."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlxq.methods.gptq.collecting import ONE_MATRIX, hessians_of, runs_of_matrices
from mlxq.model.engine.hooks import LayerCall
from mlxq.model.engine.layer_forward import run_layer
from mlxq.model.engine.lockstep import lockstep
from mlxq.model.engine.model import LazyModel
from mlxq.runtime import Progress
from mlxq.runtime.streams import evaluated
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.observers.hessian import Hessian


def _keys(owner: str, run: slice | None) -> list[tuple[str, int]]:
    return [(owner, matrix) for matrix in (range(run.start, run.stop) if run else [0])]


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

    def add_to(self, hessian: Hessian, path: str, run: slice | None) -> Hessian:
        """Add what is on disk for this matrix or run of matrices to `hessian`, and return it."""
        keys = _keys(self._owners[path], run)
        if keys[0] in self._files:
            stored = []
            for key in keys:
                with np.load(self._files[key]) as strips:
                    stored.append(list(strips.values()))
            by_strip = zip(hessian.strips, *stored, strict=True)
            arrays = [mx.array(np.reshape(theirs, ours.shape)) for ours, *theirs in by_strip]
            counts = [self._counts[key] for key in keys]
            hessian.add_strips(arrays, np.array(counts)[:, None] if run else counts[0])
        return hessian

    def _store(self, hessian: Hessian, path: str, run: slice | None) -> None:
        strips = [np.asarray(x).reshape(-1, *x.shape[-2:]) for x in evaluated(hessian.strips)]
        counts = np.ravel(hessian.count).tolist()
        for key, count, *own in zip(_keys(path, run), counts, *strips, strict=True):
            np.savez(self._files.setdefault(key, self._folder / f"{len(self._files)}.npz"), *own)
            self._counts[key] = count

    def _add(self, calls: list[LayerCall], weight: LazyTensor) -> None:
        path = calls[0].path
        runs = runs_of_matrices(weight)
        hessians = hessians_of(calls, (), weight.width, runs)
        for run, hessian in zip(runs or ONE_MATRIX, hessians, strict=True):
            self._store(self.add_to(hessian, path, run), path, run)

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
                    self._add(calls, weight)
                    unseen -= inputs
                if not unseen:
                    return
                run_layer(calls, weight)
                progress.advance()
