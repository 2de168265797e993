"""What lazy arrays are made from, read out of the text of `mx.export_to_dot`."""

import io
import re
from collections import defaultdict
from collections.abc import Collection

import mlx.core as mx

Arrays = dict[str, mx.array]


class Graph:
    """The operations that lead from named inputs to named outputs.

    Arrays are told apart by their nodes: after `x += 1` the Python object is the same, and its
    node is another.
    """

    def __init__(self, inputs: Arrays, outputs: Arrays) -> None:
        arrays = [*inputs.values(), *outputs.values()]
        # The export takes few names, but lists in order what a single named root depends on.
        mx.export_to_dot(dot := io.StringIO(), _root=mx.depends(mx.array(0), arrays))
        self._operation = dict(re.findall(r'(\d+) \[label ="([^"]*)"', dot.getvalue()))
        self._parents = defaultdict(list)
        for parent, child in re.findall(r'"?(\w+)"? -> "?(\w+)', dot.getvalue()):
            self._parents[child].append(parent)
        nodes = self._operands("_root", "Depends")[1:]
        self._inputs = dict(zip(nodes[: len(inputs)], inputs, strict=True))
        self._outputs = dict(zip(outputs, nodes[len(inputs) :], strict=True))

    def _operands(self, node: str, operation: str) -> list[str]:
        made_by = self._parents[node]
        if [*map(self._operation.get, made_by)] != [operation]:
            return []
        return self._parents[made_by[0]]

    @property
    def decodes_fp8(self) -> bool:
        return any("FP8" in operation for operation in self._operation.values())

    def evaluated_inputs(self) -> set[str]:
        return {name for node, name in self._inputs.items() if not self._parents[node]}

    def sources(self, output: str) -> set[str]:
        seen, waiting = set(), [self._outputs[output]]
        while waiting:
            if (node := waiting.pop()) not in seen:
                seen.add(node)
                waiting += [] if node in self._inputs else self._parents[node]
        return {self._inputs[node] for node in seen if node in self._inputs}

    def made_by(self, output: str, operations: Collection[str]) -> str | None:
        """The input from which nothing but these operations make the output."""
        node = self._outputs[output]
        while node not in self._inputs:
            operands = [each for name in operations for each in self._operands(node, name)]
            if len(operands) != 1:
                return None
            [node] = operands
        return self._inputs[node]

    def stacked(self, output: str) -> list[str]:
        """The inputs, in order, if the output is nothing but a stack of them."""
        parts = self._operands(self._outputs[output], "Concatenate")
        nodes = [self._operands(part, "ExpandDims") for part in parts]
        if all(node and node[0] in self._inputs for node in nodes):
            return [self._inputs[node[0]] for node in nodes]
        return []
