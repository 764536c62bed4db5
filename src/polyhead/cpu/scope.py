"""Evaluates nodes of a graph over a tile, each as seldom as its inputs allow."""

import functools
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from polyhead.cpu import captured, lowering
from polyhead.cpu.arguments import CHUNK, DIVISION_BY_ZERO, TILE_ROWS
from polyhead.cpu.bindings import Bindings
from polyhead.cpu.captured import Place, Ramp, Strided
from polyhead.cpu.values import BOOL, F32, F64, I8, I64, Pointer, Value
from polyhead.graph.nodes import DIVISIONS, Graph

PER_KEY = frozenset({"k", "score", "grad"})  # The inputs that are vectors.


class Scope:
    """Nodes computed so far. Names of inputs, too, are keys of `known`.

    A fault, such as an index out of range, only counts at an element that is live, so faults are collected
    with the values and reported by the innermost scope.
    """

    def __init__(self, graph: Graph, bindings: Bindings, values: Value, status: Pointer) -> None:
        self.graph, self.bindings, self.code, self.status = graph, bindings, values.code, status
        words = values.pointer(I64)
        self.scale = words[0].view(F64).to(F32)
        self.tensors = {
            slot: Strided(words + at, bindings.ranks[slot]) for slot, at in bindings.tensors.items()
        }
        self.gradients = {
            slot: Strided(words + at, bindings.ranks[slot]) for slot, at in bindings.gradients.items()
        }
        self.known: dict[Any, Value] = {}
        self.faults: list[tuple[Value, Any]] = []
        self._ramps: dict[Any, Ramp] = {}
        for index, (op, kind, _, value) in enumerate(graph.nodes):
            if op == "number" and kind == "float32":
                self.known[index] = words[bindings.reals + value].view(F64).to(F32)
            elif op == "number":
                self.known[index] = lowering.cast(words[bindings.integers + value], kind)

    @contextmanager
    def inner(self, **inputs: Value) -> Iterator[None]:
        """For the body of a loop: what is computed in it is forgotten after it. `k` is the first key."""
        outer = self.known, self.faults, self._ramps
        self.known, self.faults, self._ramps = {**self.known, **inputs}, list(self.faults), dict(self._ramps)
        if "k" in inputs:
            self.known["k"], self._ramps["k"] = inputs["k"] + self.code.iota(CHUNK), Ramp(inputs["k"], 1)
        yield
        self.known, self.faults, self._ramps = outer

    def __getitem__(self, output: int) -> Value:
        for index in self.graph.needed(output, given=self.known):
            self.known[index] = self._compute(index)
        return self.known[output]

    def compute_within(self, inputs: set[str], outputs: Sequence[int]) -> None:
        """Computes all that `outputs` need and that depends on these inputs alone."""
        for index in self.graph.needed(*outputs, given=self.known):
            if self.graph.inputs[index] <= inputs:
                self[index]

    def _compute(self, index: int) -> Value:
        op, kind, arguments, value = self.graph.nodes[index]
        args = [self.known[arg] for arg in arguments]
        if op == "input":
            if value in self._ramps:
                self._ramps[index] = self._ramps[value]
            return self.known[value]
        if op == "const":
            return self.code.value(value, lowering.TYPES[kind])
        if op == "cast":
            return lowering.cast(args[0], kind)
        if op == "narrow":
            return lowering.rounded_to(args[0], value)
        if op == "load":
            tensor = self.tensors[value[0]]
            found, outside = captured.read(tensor, value[1], *self.locate(index, tensor))
            self.faults.append((outside, value[0] + 1))
            return found
        if op in DIVISIONS:
            self.faults.append((args[1] == 0, DIVISION_BY_ZERO))
        if op in ("add", "sub") and kind == "int64":
            self._follow_ramp(index, op, arguments)
        return lowering.OPERATIONS[op](*args)

    def _follow_ramp(self, index: int, op: str, arguments: Sequence[int]) -> None:
        for side, (moving, still) in enumerate((arguments, arguments[::-1])):
            if moving in self._ramps and self.known[still].lanes is None:
                first, step = self._ramps[moving]
                operands = (self.known[still], first) if side else (first, self.known[still])
                self._ramps[index] = Ramp(
                    lowering.OPERATIONS[op](*operands), -step if side and op == "sub" else step
                )

    def start(self, load: int, tensor: Strided) -> Place:
        """Where the indices of a load lead that are the same for all keys."""
        if (load, tensor, 0) not in self.known:
            args = enumerate(self.graph.nodes[load].args)
            place = tensor.place(
                {dim: self[arg] for dim, arg in args if not self.graph.inputs[arg] & PER_KEY}
            )
            self.known[load, tensor, 0], self.known[load, tensor, 1] = place
        return Place(self.known[load, tensor, 0], self.known[load, tensor, 1])

    def locate(self, load: int, tensor: Strided) -> tuple[Place, dict[int, Value], Ramp | None]:
        moving = {
            dim: arg
            for dim, arg in enumerate(self.graph.nodes[load].args)
            if self.graph.inputs[arg] & PER_KEY
        }
        indices = {dim: self[arg].splat(CHUNK) for dim, arg in moving.items()}
        ramp = self._ramps.get(next(iter(moving.values()))) if len(moving) == 1 else None
        return self.start(load, tensor), indices, ramp

    def faulted(self, live: Value) -> Value:
        return functools.reduce(
            operator.or_, [(live & wrong).any() for wrong, _ in self.faults], self.code.value(False)
        )

    def report(self, live: Value) -> None:
        for wrong, status in self.faults:
            with self.code.when(wrong.any(), likely=False), self.code.when((live & wrong).any()):
                self.status.release(status)


class RowTable:
    """What the outputs need that is the same for all keys of a row, computed once for each row."""

    def __init__(
        self,
        scope: Scope,
        outputs: Sequence[int],
        added_to: Sequence[int],
        rows: Value,
        heads: Pointer,
        queries: Pointer,
    ) -> None:
        """`added_to` are the loads whose gradients will be located."""
        self.scope, code, graph, most = scope, scope.code, scope.graph, max(TILE_ROWS.values())
        scope.compute_within({"b"}, outputs)
        before, earlier_faults = set(scope.known), len(scope.faults)
        with code.loop(0, rows) as row, scope.inner(h=heads[row], q=queries[row]):
            scope.compute_within({"b", "h", "q"}, outputs)
            read = [i for i in graph.needed(*outputs, given=scope.known) if graph.nodes[i].op == "load"]
            for loads, tensors in ((read, scope.tensors), (added_to, scope.gradients)):
                for load in loads:
                    scope.start(load, tensors[graph.nodes[load].value[0]])
            status = code.value(0)
            for wrong, its_status in scope.faults[earlier_faults:]:
                status = code.select(wrong, its_status, status)
            self._may_fault = len(scope.faults) > earlier_faults
            found = {key: x for key, x in scope.known.items() if key not in before} | {"status": status}
            self._columns = {
                key: code.array(I8 if x.element == BOOL else x.element, most) for key, x in found.items()
            }
            for key, x in found.items():
                self._columns[key][row] = x.to(self._columns[key].element)

    @contextmanager
    def at(self, row: Value, **inputs: Value) -> Iterator[None]:
        scope = self.scope
        with scope.inner(**inputs):
            for key, column in self._columns.items():
                scope.known[key] = column[row] != 0 if column.element == I8 else column[row]
            if self._may_fault:
                scope.faults.append((scope.known["status"] != 0, scope.known["status"]))
            yield
