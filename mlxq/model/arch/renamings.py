"""Undoing the renamings that transformers applies to a release's tensors when it loads them.

A trainer may save a model with the renamed tensors. transformers' renaming table cannot be imported
without PyTorch, so its file is run here with stub classes that only record their arguments.
"""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.views import taking_rows, unstacked

# A tensor, and the names of the source's tensors that it is made from.
Traced = tuple[LazyTensor, set[str]]
_IN_A_TOWER = re.compile(r"_tower\.|visual\.")
_GROUP = re.compile(r"\((?!\?)[^()]*\)")
_LOOKAROUND = re.compile(r"\(\?[<!=][^()]*\)")


class _Recorded:
    """A stub for any class of transformers' `core_model_loading`, which records its arguments."""

    def __init__(self, kind: str, *arguments: Any, **keywords: Any) -> None:
        self.kind = kind
        names = "source_patterns", "target_patterns", "operations"
        given = dict(zip(names, arguments, strict=False)) | keywords
        self.dim = given.get("dim", arguments[0] if arguments else 0)
        self.offset = given.get("offset", 0)
        self.operations: list[_Recorded] = given.get("operations") or []
        self.source_patterns = _listed(given.get("source_patterns"))
        self.target_patterns = _listed(given.get("target_patterns"))
        # The table reads these attributes when it derives one step from another.
        self._original_source_patterns = self.source_patterns
        self._original_target_patterns = self.target_patterns


def _listed(patterns: Any) -> list[str]:
    return patterns if isinstance(patterns, list) else [patterns]


@cache
def renaming_table() -> dict[str, list[_Recorded]]:
    """Return the renaming steps for each model type, in transformers' order."""
    spec = find_spec("transformers")
    assert spec and spec.origin
    file = Path(spec.origin).with_name("conversion_mapping.py")
    tree = ast.parse(file.read_text("utf-8"))
    relative = [node for node in tree.body if isinstance(node, ast.ImportFrom) and node.level]
    scope: dict[str, Any] = {
        x.name: partial(_Recorded, x.name) for node in relative for x in node.names
    }
    tree.body = [node for node in tree.body if node not in relative]
    exec(compile(tree, str(file), "exec"), scope)
    return scope["_build_checkpoint_conversion_mapping"]()


@dataclass(frozen=True)
class _Inverse:
    """A reversed step: a pattern that matches a renamed tensor, and its original name."""

    pattern: str
    replacement: str

    @classmethod
    def of(cls, source: str, target: str) -> "_Inverse":
        pattern = target
        replacement = _LOOKAROUND.sub("", source).strip("^$")
        for number, group in enumerate(_GROUP.findall(replacement), 1):
            pattern = pattern.replace(f"\\{number}", group)
            replacement = replacement.replace(group, f"\\g<{number}>", 1)
        anchor = "^" if source.startswith("^") and not pattern.startswith("^") else ""
        return cls(anchor + pattern, replacement.replace("\\.", "."))

    def __call__(self, name: str, offset: int = 0) -> str:
        """Restore the original name. The step added `offset` to the number in its first group."""

        def replaced(match: re.Match[str]) -> str:
            number = str(int(match[1]) - offset) if offset else r"\g<1>"
            return match.expand(self.replacement.replace(r"\g<1>", number))

        return re.sub(self.pattern, replaced, name, count=1)


def _cut(tensor: LazyTensor, axis: int, count: int) -> list[LazyTensor]:
    """Cut a tensor into equal parts along its first axis, or along its rows."""
    if axis == len(tensor.shape) - 2:
        parts = np.split(np.arange(tensor.shape[axis]), count)
        return [taking_rows(tensor, rows) for rows in parts]
    if axis:
        raise ValueError("only rows can be cut")
    size = tensor.shape[0] // count
    shape = (size, *tensor.shape[1:])
    reads = (partial(lambda n: tensor.read()[n * size : (n + 1) * size], n) for n in range(count))
    return [LazyTensor.computed(shape, tensor.dtype, read) for read in reads]


def _undo_conversion(step: _Recorded, name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
    """Return the tensors that a step combined into this one, or none if it cannot be undone."""
    parts = [tensor]
    is_stacked = False
    for operation in reversed(step.operations):
        if operation.kind == "Concatenate":
            parts = _cut(parts[0], operation.dim, len(step.source_patterns))
        elif operation.kind == "Interleave" and operation.dim == len(tensor.shape) - 2:
            halves = np.arange(tensor.shape[-2]).reshape(2, -1)
            parts = [taking_rows(parts[0], halves.T.ravel())]
        elif operation.kind == "MergeModulelist":
            is_stacked = True
        else:
            return {}
    undone: dict[str, LazyTensor] = {}
    for source, part in zip(step.source_patterns, parts, strict=True):
        original = _Inverse.of(source, step.target_patterns[0])(name)
        if is_stacked:
            undone |= {original.replace("*", str(n)): x for n, x in enumerate(unstacked(part))}
        else:
            undone[original] = part
    return undone


def _undo(steps: list[_Recorded], name: str, tensor: LazyTensor) -> dict[str, LazyTensor]:
    tensors = {name: tensor}
    for step in steps:
        if step.kind != "WeightConverter" or len(step.target_patterns) > 1:
            continue
        finds = _Inverse.of(step.source_patterns[0], step.target_patterns[0]).pattern
        if re.search(rf"{finds}(\.\w+)?$", name):
            tensors = _undo_conversion(step, name, tensor) or tensors
            break
    for step in reversed(steps):
        if step.kind == "WeightRenaming" or step.offset:
            inverse = _Inverse.of(step.source_patterns[0], step.target_patterns[0])
            tensors = {inverse(key, step.offset): part for key, part in tensors.items()}
    return tensors


def as_released(model_types: Sequence[str], held: dict[str, Traced]) -> dict[str, Traced]:
    """Restore the names and the layout that a model was released with.

    The result is empty if that fails. Binding shows whether a result is correct.

    Args:
        model_types: The type of the whole model, followed by that of its language model, if any.
    """
    try:
        of_whole, *of_parts = (renaming_table().get(kind, []) for kind in model_types)
        # Tensors that the whole model's steps rename are not renamed again by its language model's.
        taken = [step.source_patterns for step in of_whole]
        of_text = [x for steps in of_parts for x in steps if x.source_patterns not in taken]
        released: dict[str, Traced] = {}
        for name, (tensor, origins) in held.items():
            steps = of_whole if _IN_A_TOWER.search(name) else of_whole + of_text
            released |= {key: (x, origins) for key, x in _undo(steps, name, tensor).items()}
        return released
    except (OSError, LookupError, AttributeError, TypeError, ValueError, NameError, re.error):
        return {}
