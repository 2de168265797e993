"""The float model and the partly quantized model, run side by side on the same batches.

A layer is fitted to give the float run's outputs from the quantized run's inputs. The method owns
the loop: at each stop it solves the layer, accepts the result, and advances both runs.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any

import mlx.core as mx

from mlxq.methods.gptq.layer_solver import LayerSolver
from mlxq.methods.gptq.residuals import ResidualStreams, find_residual_projections
from mlxq.methods.method import Problem, QuantizedRows
from mlxq.model.engine.hooks import LayerCall
from mlxq.model.engine.layer_forward import run_layer
from mlxq.model.engine.lockstep import BatchesByRole, lockstep, with_role
from mlxq.model.engine.model import Schedule
from mlxq.model.engine.passes import is_tokens
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.quantized import QuantizedTensor
from mlxq.tensor.scheme import Scheme
from mlxq.tensor.solvers.search import weighted_search


class Role(Enum):
    """Which model a lane runs, and whether layers are fitted to its batch."""

    FLOAT = auto()
    FLOAT_HELD_OUT = auto()
    QUANTIZED = auto()
    QUANTIZED_HELD_OUT = auto()


FITTED = Role.FLOAT, Role.QUANTIZED
HELD_OUT = Role.FLOAT_HELD_OUT, Role.QUANTIZED_HELD_OUT
_FLOAT_MODEL = Role.FLOAT, Role.FLOAT_HELD_OUT
QUANTIZED_MODEL = Role.QUANTIZED, Role.QUANTIZED_HELD_OUT


def call_pairs(
    calls: Sequence[LayerCall], roles: tuple[Role, Role]
) -> dict[int, tuple[LayerCall, LayerCall]]:
    """Return the float call and the quantized call of each batch that made both, by its index.

    Args:
        roles: `FITTED` or `HELD_OUT`.
    """
    exact, rounded = ({x.lane.batch: x for x in with_role(calls, role)} for role in roles)
    return {batch: (exact[batch], rounded[batch]) for batch in exact if batch in rounded}


def _searched_as_read(weight: LazyTensor, scheme: Scheme) -> LazyTensor:
    """Approximate a table that is only looked up, by quantizing just the rows that are read."""
    return weight.map(lambda rows, _: weighted_search(rows, scheme).dequantize())


class PairedRun:
    """The state of both runs, and of the layers solved so far.

    Attributes:
        unsolved: The layers that are still to be solved.
        batches: The batches that layers are fitted to.
        held_out: Batches that only run.
    """

    def __init__(
        self,
        problem: Problem,
        paths: set[str],
        schedule: Schedule,
        solver: LayerSolver,
        batches: Sequence[Any],
        held_out: Sequence[Any],
    ) -> None:
        self.problem = problem
        self.unsolved = set(paths)
        self.schedule = schedule
        self.solver = solver
        self.batches = batches
        self.held_out = held_out
        # Layers that were solved together with a sibling, and that the run has not reached yet.
        self._solved_early: dict[str, QuantizedTensor] = {}
        # The weights of the quantized run, for as long as it may still need them.
        self._quantized = dict(problem.finished)
        for path, scheme in problem.schemes.items():
            if path not in paths and path not in problem.tied_heads:
                self._quantized[path] = _searched_as_read(problem.weights[path], scheme)

    def _special_tokens(self, call: LayerCall, batch: Any) -> mx.array | None:
        """Mark the special tokens at the layer that cancels their error, or at its block."""
        correction = self.problem.correction
        if not (correction and f"{correction.path}.".startswith(f"{call.path}.")):
            return None
        is_aligned = is_tokens(batch) and call.x.shape[:-1] == batch.shape
        return correction.are_special(batch) if is_aligned else None

    @contextmanager
    def walk(self, blocks: Sequence[str] = ()) -> Iterator[Iterator[list[LayerCall]]]:
        """Give an iterator over the calls at each layer, and after each of these blocks."""
        problem = self.problem
        model = problem.model
        values = sum(problem.weights[path].size for path in problem.schemes)
        problem.context.progress.stage("Quantizing", values)
        if not self.unsolved:
            yield iter(())
            return
        lanes: BatchesByRole = {
            role: self.batches if role in FITTED else self.held_out for role in Role
        }
        residuals = ResidualStreams(find_residual_projections(model, self.batches[0]))

        def with_residuals(calls: list[LayerCall]) -> list[LayerCall]:
            for call in calls:
                call.residual = residuals.take(call.path, call.lane)
                call.special = self._special_tokens(call, lanes[call.lane.role][call.lane.batch])
            return calls

        with lockstep(model, lanes, blocks=blocks) as run, residuals.watching(model, run):
            yield map(with_residuals, run)

    def _solved_together(self, path: str) -> dict[str, LazyTensor]:
        """Return the weights that have the same input and scheme as this layer.

        Finished layers are included, so that a resumed run does the same arithmetic as a full one.
        """
        problem = self.problem
        schemes = {name: x.encoding and x.encoding.scheme for name, x in problem.finished.items()}
        schemes |= problem.schemes

        def kind(name: str) -> object:
            weight = problem.weights[name]
            return schemes[name], weight.dtype, weight.shape[:-2]

        siblings = self.schedule.alike(path, schemes.keys() - problem.tied_heads, kind)
        return {name: problem.weights[name] for name in siblings}

    def solve(self, calls: list[LayerCall]) -> QuantizedTensor:
        """Solve the layer at which these calls wait."""
        path = calls[0].path
        if path not in self._solved_early:
            inputs = with_role(calls, Role.QUANTIZED) or with_role(calls, Role.FLOAT)
            if self.schedule.uses[path] > 1:  # Its Hessian is on disk already.
                inputs = [call for call in inputs if call.is_lookup]
            float_calls = {rounded: exact for exact, rounded in call_pairs(calls, FITTED).values()}
            float_inputs = [float_calls.get(call) for call in inputs]
            weights = self._solved_together(path)
            scheme = self.problem.schemes[path]
            self._solved_early |= self.solver.solve(path, weights, scheme, inputs, float_inputs)
        return self._solved_early.pop(path)

    def as_weight(self, path: str, rows: QuantizedTensor) -> LazyTensor:
        weight = self.problem.weights[path]
        return LazyTensor.of_rows(rows, weight.shape, weight.dtype)

    def accept(self, path: str, rows: QuantizedTensor) -> QuantizedRows:
        """Use these rows as the layer's weight in the quantized run."""
        self._quantized[path] = self.as_weight(path, rows)
        self.unsolved.remove(path)
        return QuantizedRows(path, 0, rows)

    def advance(self, calls: list[LayerCall]) -> LazyTensor:
        """Run the layer in both models, and return the weight that the quantized model used."""
        path = calls[0].path
        exact = self.problem.model.weight(path)
        rounded = self._quantized.get(path, exact)
        for roles, weight in ((_FLOAT_MODEL, exact), (QUANTIZED_MODEL, rounded)):
            if group := with_role(calls, *roles):
                run_layer(group, weight)
        if self.schedule.uses[path] == 1:
            self._quantized.pop(path, None)
            self._solved_early.pop(path, None)
        return rounded

    def solve_unreached(self) -> Iterator[QuantizedRows]:
        """Solve the layers that only the batches of a later pass reached, from stored Hessians."""
        for path in sorted(self.unsolved):
            weights = {path: self.problem.weights[path]}
            solved = self.solver.solve(path, weights, self.problem.schemes[path], [], [])
            yield QuantizedRows(path, 0, solved[path])
