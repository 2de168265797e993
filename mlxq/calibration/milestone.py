"""The file from which an interrupted float pass goes on, without its earlier blocks' weights."""

from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx

from mlxq.output.state_files import load_state, save_state

VERSION = 1
_OUTPUT = "output/"
_IMPORTANCE = "importance/"


@dataclass(frozen=True)
class Milestone:
    """A float pass after one of its blocks.

    Attributes:
        batches: A digest of what the pass runs.
        block: The path of the block.
        outputs: The block's output for each batch.
        importance: Of every layer so far, by which the report weighs their errors.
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
