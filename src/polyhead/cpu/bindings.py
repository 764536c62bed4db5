"""Where a program's numbers and tensors lie in the bytes that its routines are handed."""

import ctypes
import struct
from collections.abc import Sequence

from polyhead.graph.nodes import Graph
from polyhead.graph.program import Program

_NOTHING = ctypes.create_string_buffer(8)  # What an empty tensor, which has no address, points at.

# A load by all of these reads each element once, so its gradient needs no sums and keeps the tensor's dtype.
ALL_AXES = frozenset("bhqk")


class Bindings:
    """The scale, the reals, the integers, then each tensor's address, sizes and strides. Last, described
    likewise, come the gradients of the tensors in `slots`."""

    def __init__(self, graph: Graph, slots: tuple[int, ...] = ()) -> None:
        numbers = [node for node in graph.nodes if node.op == "number"]
        reals = sum(node.kind.startswith("float") for node in numbers)
        self.ranks = {node.value[0]: len(node.args) for node in graph.nodes if node.op == "load"}
        self.reals, self.integers = 1, 1 + reals
        self.tensors: dict[int, int] = {}
        self.gradients: dict[int, int] = {}
        at = 1 + len(numbers)
        for starts, described in ((self.tensors, sorted(self.ranks)), (self.gradients, slots)):
            for slot in described:
                starts[slot], at = at, at + 1 + 2 * self.ranks[slot]
        self._pack = struct.Struct(f"{1 + reals}d{at - 1 - reals}q").pack

    def pack(self, program: Program, gradients: Sequence[int] = ()) -> bytes:
        words: list[int] = []
        for x in program.tensors:
            words += (x.data_ptr() if x.numel() else ctypes.addressof(_NOTHING), *x.shape, *x.stride())
        return self._pack(program.scale, *program.reals, *program.integers, *words, *gradients)


def owns_rows(graph: Graph, load: int) -> bool:
    """Whether different queries read different elements in this load, as they do in a bias.

    Its gradient is then summed in place, in float32. That of any other load is a table that every job may
    add to: each thread sums into a float64 copy of its own, and its address is an offset into that copy.
    """
    return "q" in graph.indexed_by(load)
