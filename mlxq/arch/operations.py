"""A function's operations and their shapes, from `mx.export_function`, as `mx.eval` runs them."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from mlxq.runtime.patching import replaced

# The export recurses through the whole depth of the graph.
_STACK_BYTES = 1 << 29
_WIDEST_SEARCH = 20
# For what the export refuses. They give the same shapes and types.
_STAND_INS: dict[str, Callable[..., Any]] = {
    "contiguous": lambda x, *_, **__: mx.negative(x),
    "to_fp8": lambda x, **_: x.astype(mx.uint8),
    "from_fp8": lambda x, dtype=mx.bfloat16, **_: x.astype(dtype),
    "eval": lambda *_: None,
    "async_eval": lambda *_: None,
}


@dataclass(eq=False)
class Node:
    """An array, and the operation that makes it. An argument or a constant has none."""

    shape: tuple[int, ...]
    itemsize: int
    operation: str = ""
    inputs: Sequence["Node"] = ()
    arguments: frozenset[int] = field(default_factory=frozenset)


@contextmanager
def _uncompiled() -> Iterator[None]:
    """MLX does not say whether it compiles, but then it calls a function only once."""
    calls: list[mx.array] = []
    probe = mx.compile(calls.append)
    for _ in range(2):
        probe(mx.array(0))
    mx.disable_compile()
    try:
        yield
    finally:
        if len(calls) == 1:
            mx.enable_compile()


def _on_this_thread(own: Callable[..., Any], usual: Callable[..., Any]) -> Callable[..., Any]:
    thread = threading.get_ident()
    return lambda *a, **k: (own if threading.get_ident() == thread else usual)(*a, **k)


def _export(function: Callable[..., Any], shapes: Sequence[tuple[int, ...]]) -> list[Any]:
    events: list[Any] = []
    with _uncompiled(), mx.stream(mx.cpu), ExitStack() as stack:
        for name, own in _STAND_INS.items():
            stack.enter_context(replaced(mx, name, _on_this_thread(own, getattr(mx, name))))
        mx.export_function(events.append, function, *(mx.zeros(s, mx.int32) for s in shapes))
    return events


def trace(function: Callable[..., list[mx.array]], *shapes: tuple[int, ...]) -> list[Node]:
    """The outputs for integer arguments of these shapes. It runs on a thread of its own."""
    with ThreadPoolExecutor(1) as thread:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            exported = thread.submit(_export, function, shapes)
        finally:
            threading.stack_size(usual)
    events, nodes = exported.result(), {}
    listed = {x["type"]: x[x["type"]] for x in events if x["type"] in ("inputs", "outputs")}
    for number, (name, shape, dtype) in enumerate(listed["inputs"]):
        nodes[name] = Node(shape, dtype.size, arguments=frozenset([number]))
    for event in (event for event in events if event["type"] == "primitive"):
        inputs = [nodes.get(name) or Node(shape, t.size) for name, shape, t in event["inputs"]]
        arguments = frozenset().union(*(node.arguments for node in inputs))
        for name, shape, dtype in event["outputs"]:
            nodes[name] = Node(shape, dtype.size, event["name"], inputs, arguments)
    return [nodes[name] for name, *_ in listed["outputs"] if name in nodes]


def in_order(outputs: Sequence[Node], is_due: Callable[[Node], bool]) -> list[Node]:
    """MLX searches back from the outputs, breadth first up to a width, and runs that in reverse."""
    readers: Counter[Node] = Counter()
    waiting = [root := Node((), 0, inputs=outputs)]
    while waiting:
        for node in filter(is_due, waiting.pop().inputs):
            readers[node] += 1
            waiting += [node] * (readers[node] == 1)
    found, searched, put_off = [root], 0, list[tuple[Node, int]]()
    while searched < len(found) or put_off:
        reader, first = (found[searched], 0) if searched < len(found) else put_off.pop()
        searched = min(searched + 1, len(found))
        for place, node in enumerate(reader.inputs[first:], first):
            if node not in readers:
                continue
            if len(found) - searched >= _WIDEST_SEARCH:
                put_off.append((reader, place))
                break
            readers[node] -= 1
            found += [node] * (readers[node] == 0)
    return found[:0:-1]
