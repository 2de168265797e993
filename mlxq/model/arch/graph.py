"""Inspecting MLX's lazy graph as a graph of `Node`s, without evaluating anything.

MLX exposes its graph in two ways, and neither is enough alone. `mx.export_to_dot` takes any arrays
and shows which are evaluated, but has no shapes. `mx.export_function` has shapes, but only takes a
function that evaluates nothing and uses only operations that it knows.
"""

import io
import re
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

Arrays = dict[str, mx.array]

# The export of a function recurses through the whole depth of the graph.
_STACK_BYTES = 1 << 29
# The width up to which `mx.eval` searches breadth first.
_WIDEST_SEARCH = 20


@dataclass(eq=False)
class Node:
    """An array, and the operation that produces it. Arguments and evaluated arrays have none.

    Attributes:
        shape, itemsize: Known only in the graph of a function.
        arguments: The positions of the function arguments that it depends on.
    """

    operation: str = ""
    inputs: Sequence["Node"] = ()
    shape: tuple[int, ...] = ()
    itemsize: int = 0
    arguments: frozenset[int] = frozenset()


def _nodes_of_arrays(arrays: Sequence[mx.array]) -> tuple[list[Node], set[str]]:
    """Return each array's node, and the names of all the operations that produce them."""
    # The export accepts only a few names, but it lists the inputs of one named root in order.
    dot = io.StringIO()
    mx.export_to_dot(dot, _root=mx.depends(mx.array(0), list(arrays)))
    operations = dict(re.findall(r'(\d+) \[label ="([^"]*)"', dot.getvalue()))
    parents = defaultdict(list)
    for parent, child in re.findall(r'"?(\w+)"? -> "?(\w+)', dot.getvalue()):
        parents[child].append(parent)
    # In the text, an array's one parent is its operation, whose parents are the input arrays.
    nodes: dict[str, Node] = defaultdict(Node)
    for name, [operation, *_] in list(parents.items()):
        if name not in operations:
            nodes[name].operation = operations[operation]
            nodes[name].inputs = [nodes[operand] for operand in parents[operation]]
    return list(nodes["_root"].inputs[1:]), set(operations.values())


def operation_counts(array: mx.array) -> Counter[str]:
    """Count the operations of each kind that an array is made by."""
    dot = io.StringIO()
    mx.export_to_dot(dot, array)
    return Counter(re.findall(r'\d+ \[label ="([^"]*)"', dot.getvalue()))


def _export(function: Callable[..., Any], shapes: Sequence[tuple[int, ...]]) -> list[Any]:
    events: list[Any] = []
    with mx.stream(mx.cpu):
        mx.export_function(events.append, function, *(mx.zeros(x, mx.int32) for x in shapes))
    return events


def trace(function: Callable[..., list[mx.array]], *shapes: tuple[int, ...]) -> list[Node]:
    """Return the nodes of a function's outputs, for integer arguments of these shapes.

    The function runs on a separate thread, on the CPU stream.
    """
    with ThreadPoolExecutor(1) as thread:
        earlier_size = threading.stack_size(_STACK_BYTES)
        try:
            exported = thread.submit(_export, function, shapes)
        finally:
            threading.stack_size(earlier_size)
    nodes: dict[str, Node] = {}
    by_type = defaultdict(list)
    for event in exported.result():
        by_type[event["type"]].append(event)
    for number, (name, shape, dtype) in enumerate(by_type["inputs"][0]["inputs"]):
        nodes[name] = Node("", (), shape, dtype.size, frozenset([number]))
    for event in by_type["primitive"]:
        inputs = [
            nodes.get(x) or Node("", (), shape, dtype.size) for x, shape, dtype in event["inputs"]
        ]
        arguments = frozenset().union(*(node.arguments for node in inputs))
        for name, shape, dtype in event["outputs"]:
            nodes[name] = Node(event["name"], inputs, shape, dtype.size, arguments)
    return [nodes[name] for name, *_ in by_type["outputs"][0]["outputs"] if name in nodes]


def evaluation_order(outputs: Sequence[Node], is_due: Callable[[Node], bool]) -> list[Node]:
    """Return the unevaluated nodes, in the order in which `mx.eval` would run them.

    MLX searches back from the outputs, breadth first up to a width, and runs that in reverse.
    """
    root = Node(inputs=outputs)
    readers: Counter[Node] = Counter()
    unvisited = [root]
    while unvisited:
        for node in filter(is_due, unvisited.pop().inputs):
            readers[node] += 1
            if readers[node] == 1:
                unvisited.append(node)

    order = [root]
    searched = 0
    put_off: list[tuple[Node, int]] = []
    while searched < len(order) or put_off:
        reader, first = (order[searched], 0) if searched < len(order) else put_off.pop()
        searched = min(searched + 1, len(order))
        for place, node in enumerate(reader.inputs[first:], first):
            if node not in readers:
                continue
            if len(order) - searched >= _WIDEST_SEARCH:
                put_off.append((reader, place))
                break
            readers[node] -= 1
            if readers[node] == 0:
                order.append(node)
    return order[:0:-1]


class Graph:
    """The operations that lead from named input arrays to named output arrays.

    Arrays are identified by their nodes. After `x += 1`, the Python object is the same but its node
    is different.
    """

    def __init__(self, inputs: Arrays, outputs: Arrays) -> None:
        nodes, self._operations = _nodes_of_arrays([*inputs.values(), *outputs.values()])
        self._inputs = dict(zip(nodes[: len(inputs)], inputs, strict=True))
        self._outputs = dict(zip(outputs, nodes[len(inputs) :], strict=True))

    @property
    def decodes_fp8(self) -> bool:
        return any("FP8" in operation for operation in self._operations)

    def evaluated_inputs(self) -> set[str]:
        return {name for node, name in self._inputs.items() if not node.operation}

    def sources(self, output: str) -> set[str]:
        """Return the inputs that an output is made from."""
        seen = set()
        unvisited = [self._outputs[output]]
        while unvisited:
            node = unvisited.pop()
            if node not in seen and node not in self._inputs:
                unvisited += node.inputs
            seen.add(node)
        return {self._inputs[node] for node in seen if node in self._inputs}

    def made_by(self, output: str, operations: Collection[str]) -> str | None:
        """Return the input that gives the output through only these operations, if any."""
        node = self._outputs[output]
        while node not in self._inputs:
            if node.operation not in operations or len(node.inputs) != 1:
                return None
            [node] = node.inputs
        return self._inputs[node]

    def stacked(self, output: str) -> list[str]:
        """Return the inputs in order, if the output is simply a stack of them."""
        node = self._outputs[output]
        parts = node.inputs if node.operation == "Concatenate" else ()
        if all(part.operation == "ExpandDims" and part.inputs[0] in self._inputs for part in parts):
            return [self._inputs[part.inputs[0]] for part in parts]
        return []
