"""The default method's single pass over the source.

A layer's statistics are complete as soon as the lockstep run reaches it. Its weight is therefore
read only once, for the calibration batches, the smoke check's batches and the solver.
"""

from collections import Counter
from collections.abc import Collection, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.calibration.cache import digest
from mlxq.calibration.feed import LayerFeed, ReadyLayers
from mlxq.calibration.grids import Grids
from mlxq.calibration.head import Head
from mlxq.calibration.statistics import InputObserver, Role, Statistics, calibration_passes
from mlxq.model.engine.blocks import BlockTrace, can_skip, modules_at
from mlxq.model.engine.head import Recording, at_head
from mlxq.model.engine.hooks import LayerCall, hooked
from mlxq.model.engine.in_place import snapshot
from mlxq.model.engine.layer_forward import run_layer
from mlxq.model.engine.lockstep import Lockstep, lockstep, with_role
from mlxq.model.engine.model import LazyModel
from mlxq.runtime import Progress
from mlxq.runtime.memory import usable_memory
from mlxq.runtime.streams import evaluated
from mlxq.storage.output.files import load_state, save_state
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.shared import held, held_bytes

VERSION = 1
_OUTPUT = "output/"
_IMPORTANCE = "importance/"


@dataclass(frozen=True)
class Milestone:
    """The state of a float pass after one of its blocks, from which it can resume.

    Attributes:
        batches: A digest of the pass's batches.
        block: The path of the block.
        outputs: The block's output for each batch.
        importance: The importance of every layer so far. The report weights the layers' errors by
            it.
    """

    batches: str
    block: str
    outputs: list[mx.array]
    importance: dict[str, mx.array]

    def save(self, file: Path) -> None:
        arrays = {f"{_OUTPUT}{lane}": output for lane, output in enumerate(self.outputs)}
        arrays |= {_IMPORTANCE + path: array for path, array in self.importance.items()}
        save_state(file, VERSION, arrays, batches=self.batches, block=self.block)

    @classmethod
    def load(cls, file: Path) -> "Milestone":
        arrays, facts = load_state(file, VERSION)
        importance = {
            name.removeprefix(_IMPORTANCE): array
            for name, array in arrays.items()
            if name.startswith(_IMPORTANCE)
        }
        outputs = [arrays[f"{_OUTPUT}{lane}"] for lane in range(len(arrays) - len(importance))]
        return cls(facts["batches"], facts["block"], outputs, importance)


# Small layers are grouped up to this size, so that the solver has work for every core. A group is
# never more than a small share of the model.
_BYTES_AT_ONCE = 1 << 25
_SHARE_AT_ONCE = 1 / 16
# A weight is kept in memory for its solver if it is below this size, or this share of the model.
_ALWAYS_HELD_BYTES = 1 << 28
_HELD_SHARE = 1 / 128


def _most_held_bytes(model_bytes: int) -> float:
    return min(max(_ALWAYS_HELD_BYTES, _HELD_SHARE * model_bytes), usable_memory() / 4)


class FloatPass(LayerFeed):
    """The last calibration pass, which runs while the layers are being solved.

    Args:
        batches: The calibration set. Batches that do not fit in one pass are run immediately.
            Without any, the pass only runs for the smoke check.
        head: The output head, if its Hessian is wanted.
        checked: Batches whose outputs the smoke check will ask for.
    """

    def __init__(
        self,
        model: LazyModel,
        batches: Sequence[Any],
        head: Head | None,
        checked: Sequence[Any],
        grids: Grids,
        progress: Progress,
    ) -> None:
        super().__init__(Statistics(grids=grids))
        self._model = model
        self._observer = InputObserver(model, find_peak=False, head=head)
        self.is_single_pass = model.is_remote
        *earlier, last = calibration_passes(model, batches) if batches else [[]]
        if batches:
            progress.stage("Calibrating", len(earlier) + 1)
        for numbers in earlier:
            self._observer.run([batches[number] for number in numbers], progress)
        self._head = head.path if head else None
        self._lanes = {
            Role.CALIBRATION: [batches[number] for number in last],
            Role.HEAD: head.batches if head else (),
            Role.CHECK: checked,
        }
        self._batches = [batch for group in self._lanes.values() for batch in group]
        self._scheduled = self._lanes[Role.CALIBRATION] or checked
        self._schedule = model.schedule(self._scheduled)
        if batches:
            progress.advance()

        self._blocks: list[str] = []
        if model.is_remote and not earlier:
            with model.holding(self._schedule):
                self._blocks = BlockTrace.of(model, self._batches[0]).main_stack
        self._resumed: Milestone | None = None
        self._skipped: list[str] = []
        # For each lane: the last block that it has finished, and that block's output.
        self._reached: dict[int, tuple[str, mx.array]] = {}
        self._importance: dict[str, mx.array] = {}
        self._final_states: dict[int, mx.array] = {}
        self._saved_block: str | None = None

    def _layers_in(self, blocks: Sequence[str]) -> set[str]:
        prefixes = tuple(f"{block}." for block in blocks)
        return {path for path in self._model.layers if path.startswith(prefixes)}

    def resume(self, file: Path, unsolved: Collection[str], progress: Progress) -> None:
        milestone = Milestone.load(file)
        if self._skip_to(milestone, unsolved):
            progress.note(f"The calibration resumes after {milestone.block}.")
        else:
            progress.note("The calibration starts again, and reads the finished layers too.")

    def _skip_to(self, milestone: Milestone, unsolved: Collection[str]) -> bool:
        """Skip the blocks up to a milestone, if that cannot change the result.

        Return whether it did.
        """
        if milestone.block not in self._blocks or milestone.batches != digest(self._batches):
            return False
        blocks = self._blocks[: self._blocks.index(milestone.block) + 1]
        if self._layers_in(blocks).intersection(unsolved):
            return False
        # A layer that several blocks call would miss the inputs from the skipped blocks.
        if any(self._schedule.inputs[path] > len(self._scheduled) for path in unsolved):
            return False
        if not can_skip(self._model, self._schedule, blocks, self._batches[0]):
            return False
        self._resumed = milestone
        self._skipped = blocks
        self._importance = dict(milestone.importance)
        return True

    def resume_point(self) -> Milestone | None:
        """Return the pass's state, if all the lanes have just finished the same new block."""
        blocks = {block for block, _ in self._reached.values()}
        if (
            len(self._reached) < len(self._batches)
            or len(blocks) > 1
            or self._saved_block in blocks
        ):
            return None
        outputs = [self._reached[lane][1] for lane in range(len(self._batches))]
        block = self._saved_block = blocks.pop()
        passed = self._layers_in(self._blocks[: self._blocks.index(block) + 1])
        self._importance |= self._observer.statistics(passed - self._importance.keys()).importance
        return Milestone(digest(self._batches), block, outputs, dict(self._importance))

    def _run_block(self, call: LayerCall, run: Lockstep) -> mx.array:
        lane = run.lanes.index(run.current_lane)
        if self._resumed and call.path in self._skipped:
            return snapshot(self._resumed.outputs[lane])
        output = call.run()
        self._reached[lane] = call.path, snapshot(output)
        return output

    def _ready(self, weights: dict[str, LazyTensor]) -> ReadyLayers:
        statistics = replace(self._observer.statistics(weights), grids=self.statistics.grids)
        return ReadyLayers(weights, weights, statistics)

    def _walk(self, run: Lockstep, waiting: set[str]) -> Iterator[ReadyLayers]:
        unseen = Counter(self._schedule.inputs if self._lanes[Role.CALIBRATION] else ())
        for path in self._layers_in(self._skipped):
            del unseen[path]
        if self._head:
            unseen[self._head] += len(self._lanes[Role.HEAD])
        model_bytes = sum(map(held_bytes, self._model.tensors.values()))
        most_bytes = _most_held_bytes(model_bytes)
        bytes_at_once = min(_BYTES_AT_ONCE, _SHARE_AT_ONCE * model_bytes, self._block_bytes)
        weights: dict[str, LazyTensor] = {}
        for calls in run:
            path = calls[0].path
            # Each role runs separately, so that its arithmetic does not depend on the others.
            calibrating, for_head, checking = (with_role(calls, role) for role in Role)
            unseen[path] -= self._observer.observe(calibrating, self._schedule)
            going_on = self._observer.end_at_head(for_head, run)
            unseen[path] -= len(for_head) - len(going_on)
            for call in at_head(checking, self._head):
                self._final_states[call.lane.batch] = call.x
            if unseen.total() <= 0:  # The statistics do not need the last layer's output.
                for call in calibrating:
                    run.end(call)
                calibrating = []
            groups = list(filter(None, (calibrating, going_on, checking)))

            weight = self._model.weight(path)
            if unseen[path] <= 0 and path in waiting:
                waiting.remove(path)
                if groups and held_bytes(weight) <= most_bytes:
                    weight = held(weight)
                weights[path] = weight
            for group in groups:
                run_layer(group, weight)
            del weight
            if sum(map(held_bytes, weights.values())) >= bytes_at_once:
                yield self._ready(weights)
                weights.clear()
        # The remaining layers include any tower that no batch reaches.
        rest = {path: self._model.weight(path) for path in self._model.layers if path in waiting}
        yield self._ready(weights | rest)

    @property
    def _block_bytes(self) -> float:
        """The size of one block.

        Groups are no larger, so that each block is followed by a milestone.
        """
        layers = self._layers_in(self._blocks[:1])
        return sum(held_bytes(self._model.weight(path)) for path in layers) or float("inf")

    def layers(self, paths: Collection[str]) -> Generator[ReadyLayers, None, None]:
        """Run the pass, and yield each of these layers once, a few at a time.

        Raises:
            FloatingPointError: The activations are not finite.
        """
        yield self._ready({})  # The caller does the work that needs no statistics first.
        blocks = modules_at(self._model, self._blocks)
        with (
            lockstep(self._model, self._lanes, self._schedule) as run,
            hooked(blocks, lambda call: self._run_block(call, run)),
        ):
            yield from self._walk(run, set(paths))
            outputs = evaluated(run.outputs(Role.CHECK))
        self._reached.clear()
        importance = self._importance | dict(self._observer.statistics().importance)
        self.statistics = replace(self.statistics, importance=importance)
        self.recording = Recording(self._lanes[Role.CHECK], outputs, self._final_states)
