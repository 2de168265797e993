"""PEFT's LoRA on fused experts (`target_parameters`), merged into experts of any layout.

For E experts and rank r, A is [E * r, inputs] and B is [outputs, r * E]. Along their shared axis,
the expert index varies slowest in A and fastest in B.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import mlx.core as mx

from mlxq.runtime import SourceError
from mlxq.storage.formats.adapters.updates import plus_product
from mlxq.tensor.lazy import LazyTensor

Tensors = dict[str, LazyTensor]
# PEFT wraps a module once more for each additional parameter that it targets.
EXPERT_FACTOR = re.compile(
    r"(?P<path>.+\.experts)(?P<depth>(\.base_layer)*)\.lora_(?P<factor>[AB])\.weight"
)
_STORED = re.compile(
    r"(?P<block>.*?\.(?P<number>\d+)\.)(?:\w+\.)*?(?:experts|switch_mlp)\.(?:(?P<expert>\d+)\.)?"
    r"(?P<part>(?:gate_up|gate|up|down)_proj|w[123])(?:\.weight)?"
)
_PARTS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


@dataclass(frozen=True)
class _Update:
    """An update as `left @ right`: [experts, outputs, rank] and [experts, rank, inputs]."""

    left: mx.array
    right: mx.array

    @property
    def shape(self) -> tuple[int, int]:
        return self.left.shape[1], self.right.shape[2]

    @property
    def transposed(self) -> "_Update":
        return _Update(self.right.swapaxes(1, 2), self.left.swapaxes(1, 2))

    def rows(self, half: int) -> "_Update":
        return _Update(mx.split(self.left, 2, axis=1)[half], self.right)


class _Block:
    """The stored experts of one block."""

    def __init__(self, path: str, tensors: Mapping[str, LazyTensor]) -> None:
        number = re.search(r"\.(\d+)\.", path)
        matches = (_STORED.fullmatch(name) for name in tensors if "mtp" not in name)
        self.stored = [x for x in matches if x and number and x["number"] == number[1]]
        shapes = {self.part(x): tensors[x[0]].shape for x in self.stored}
        if len({x["block"] for x in self.stored}) != 1 or "down_proj" not in shapes:
            raise SourceError(
                f"the adapter changes {path}, which the model lacks; is it the adapter's base?"
            )
        down = shapes["down_proj"]
        self.count = down[0] if len(down) == 3 else len({x["expert"] for x in self.stored})
        # One of the two fused stacks may be square, but only one orientation fits both.
        fused = shapes.get("gate_up_proj")
        self.inputs_first = fused is not None and fused[-2:] != (2 * down[-1], down[-2])
        width, hidden = down[:-3:-1] if self.inputs_first else down[-2:]
        is_gated = fused is not None or "gate_proj" in shapes
        first = {"gate_up_proj": (2 * hidden, width)} if is_gated else {"up_proj": (hidden, width)}
        # As [outputs, inputs], in the order in which PEFT wraps them.
        self.shapes = first | {"down_proj": (width, hidden)}

    @staticmethod
    def part(match: re.Match[str]) -> str:
        return _PARTS.get(match["part"], match["part"])


def _updates(
    path: str,
    block: _Block,
    factors: Sequence[tuple[mx.array, mx.array]],
    targets: Sequence[str],
    may_be_transposed: bool,
) -> dict[str, _Update]:
    """Return each parameter's update as [outputs, inputs]. `factors` starts with the innermost."""
    names = [name for name in block.shapes if any(x.endswith(f".{name}") for x in targets)]
    if len(names) != len(factors):
        raise SourceError(f"the adapter's target_parameters do not say what it changes in {path}")
    updates = {}
    for name, (a, b) in zip(names, factors, strict=True):
        left = b.reshape(len(b), -1, block.count).transpose(2, 0, 1)
        updates[name] = _Update(left, a.reshape(block.count, -1, a.shape[-1]))
    as_saved = all(x.shape == block.shapes[name] for name, x in updates.items())
    turned = all(x.transposed.shape == block.shapes[name] for name, x in updates.items())
    if not (as_saved or turned):
        raise SourceError(f"the adapter's factors do not fit the experts of {path}")
    if turned and (not as_saved or (may_be_transposed and not block.inputs_first)):
        return {name: update.transposed for name, update in updates.items()}
    return updates


def with_trained_experts(
    tensors: Mapping[str, LazyTensor],
    path: str,
    factors: Sequence[tuple[mx.array, mx.array]],
    targets: Sequence[str],
    scale: Callable[[str, int], float],
    may_be_transposed: bool,
) -> Tensors:
    """Return the tensors of one block's experts that the adapter changes.

    Args:
        factors: A and B of each parameter, starting with the innermost wrapper.
        targets: The adapter's `target_parameters`.
        scale: Returns the scale for a parameter's name and rank.
        may_be_transposed: The adapter may be from a PEFT version that treated each expert's first
            axis as its inputs.
    """
    block = _Block(path, tensors)
    updates = {}
    for name, update in _updates(path, block, factors, targets, may_be_transposed).items():
        factor = scale(f"{path}.{name}", update.left.shape[-1])
        updates[name] = _Update(factor * update.left, update.right)
    if fused := updates.get("gate_up_proj"):
        updates |= {"gate_proj": fused.rows(0), "up_proj": fused.rows(1)}

    trained = {}
    for match in block.stored:
        if block.part(match) not in updates:
            continue
        update = updates[block.part(match)]
        if block.inputs_first:
            update = update.transposed
        experts = int(match["expert"]) if match["expert"] else slice(None)
        name = match[0]
        trained[name] = plus_product(
            name, tensors[name], update.left[experts], update.right[experts]
        )
    return trained
