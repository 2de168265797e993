"""The state of a distillation, and the file from which an interrupted one resumes."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten

from mlxq.methods.distill.parameters import Arrays
from mlxq.storage.output.files import load_state, save_state

VERSION = 1


@dataclass(frozen=True)
class Distillation:
    """The result of a distillation.

    Attributes:
        kl_before: The mean of KL(teacher ‖ student) on the held-out batches, at the start.
        kl_after: The same KL for the student that was kept.
        steps: How many steps were taken.
        best_step: The step whose student was kept. It is 0 if none improved on the start.
    """

    kl_before: float
    kl_after: float
    steps: int
    best_step: int

    @property
    def improved(self) -> bool:
        return self.best_step > 0


@dataclass(frozen=True)
class State:
    """A distillation after `result.steps` steps. `optimizer` is Adam's state, flattened."""

    result: Distillation
    variables: Arrays
    best: Arrays
    optimizer: list[tuple[str, mx.array]]

    def save(self, file: Path) -> None:
        # A tree would treat the dots in names as nesting.
        tree: dict[str, Any] = {
            "variables": [*self.variables.values()],
            "best": [*self.best.values()],
        }
        arrays = dict(tree_flatten(tree | {"optimizer": dict(self.optimizer)}))
        save_state(file, VERSION, arrays, names=list(self.variables), result=asdict(self.result))

    @classmethod
    def load(cls, file: Path) -> "State":
        arrays, facts = load_state(file, VERSION)
        tree = tree_unflatten(arrays)
        variables = dict(zip(facts["names"], tree["variables"], strict=True))
        best = dict(zip(facts["names"], tree["best"], strict=True))
        return cls(
            Distillation(**facts["result"]), variables, best, tree_flatten(tree["optimizer"])
        )
