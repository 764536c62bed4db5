"""A graph's part in a kernel, as small functions of their own, so that a new mask recompiles no kernel.

Each takes `(values, b, rows, key, count, status, heads, queries, *arrays)`: the packed `Bindings`, the
batch row, a number of rows with the head and query of each, and `count` keys from `key` on.

| Routine | Arrays | Does |
|---|---|---|
| `seek` | | returns the first key of the first block that may not be empty |
| `mask` | bits | returns EMPTY or FULL, or fills in a bit for each element and returns PARTIAL |
| `keep` | bits | fills in the bits of the weights that dropout keeps |
| `score` | bits, products, scores | scales and modifies the products |
| `gradient` | bits, products, grads, tables | takes `grads` back through `score`, also to its tensors |
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from polyhead.cpu import captured, lanes
from polyhead.cpu.arguments import BLOCK, CHUNK, PITCH
from polyhead.cpu.bindings import ALL_AXES, Bindings, owns_rows
from polyhead.cpu.code import Code
from polyhead.cpu.scope import RowTable, Scope
from polyhead.cpu.values import BOOL, F32, F64, I16, I64, Value
from polyhead.graph.gradient import differentiate
from polyhead.graph.nodes import Graph, parse
from polyhead.plan import Plan, plan

PARTIAL, EMPTY, FULL = 0, 1, 2
WORDS = BLOCK // CHUNK  # Of bits, in a row.


def build(code: Code, text: str) -> None:
    """All routines that a graph has but `gradient`."""
    graph = parse(text)
    bindings = Bindings(graph)
    if graph.mask is not None:
        _seek(code, plan(graph), bindings)
        _mask(code, plan(graph), bindings)
    if graph.keep is not None:
        _keep(code, graph, bindings, graph.keep)
    if graph.score is not None:
        _score(code, graph, bindings, graph.score)


class _Call:
    """The arguments of a routine, and the loops over them."""

    def __init__(self, graph: Graph, bindings: Bindings, args: Sequence[Value]) -> None:
        values, b, self.rows, self.key, self.count, status, heads, queries, *self.arrays = args
        self.code, self.heads, self.queries = b.code, heads.pointer(I64), queries.pointer(I64)
        self.scope = Scope(graph, bindings, values, status.pointer(I64))
        self.scope.known["b"] = b

    def table(self, *outputs: int, loads: Sequence[int] = ()) -> RowTable:
        return RowTable(self.scope, outputs, loads, self.rows, self.heads, self.queries)

    @contextmanager
    def each_chunk(self, first: Any, count: Value) -> Iterator[tuple[Value, Value]]:
        """Each chunk's place among `count` keys from `first` on, and which of its keys exist."""
        with self.code.loop(0, count, CHUNK) as at, self.scope.inner(k=first + at):
            yield at, self.code.iota(CHUNK) < count - at

    @contextmanager
    def each_element(self, *outputs: int, loads: Sequence[int] = ()) -> Iterator[tuple[Value, Value]]:
        """For routines on bits and products: each chunk's offset in a tile, and its live lanes."""
        bits, products = self.arrays[0].pointer(I16), self.arrays[1].pointer(F32)
        table = self.table(*outputs, loads=loads)
        with self.each_chunk(self.key, self.count) as (at, _):
            self.scope.compute_within({"b", "k"}, outputs)
            with self.code.loop(0, self.rows) as row:
                offset, live = row * PITCH + at, bits[row * WORDS + at // CHUNK].view(BOOL)
                with table.at(row, score=products.load(offset, CHUNK) * self.scope.scale):
                    yield offset, live
                    self.scope.report(live)


@contextmanager
def _routine(code: Code, name: str, arrays: int, graph: Graph, bindings: Bindings) -> Iterator[_Call]:
    with code.function(name, 8 + arrays, I64) as args:
        yield _Call(graph, bindings, args)
        if not code.builder.block.is_terminated:
            code.give(PARTIAL)


class _Settler:
    """Runs a plan for the rows of a call, against any range of keys."""

    def __init__(self, call: _Call, tile_plan: Plan) -> None:
        self.call, self.plan, self.scope, graph = call, tile_plan, call.scope, tile_plan.graph
        spans = [
            i for i in graph.needed(tile_plan.some, tile_plan.every) if graph.nodes[i].op in ("least", "most")
        ]
        self._key_spans = [i for i in spans if "k_lo" in graph.inputs[i]]
        code, scope = call.code, call.scope
        extremes = _Extremes(scope, [i for i in spans if i not in self._key_spans], None)
        h_lo, h_hi = code.variable(call.heads[0]), code.variable(call.heads[0])
        with code.loop(0, call.rows) as row, scope.inner(h=call.heads[row], q=call.queries[row]):
            h_lo.set(code.min(h_lo.get(), call.heads[row]))
            h_hi.set(code.max(h_hi.get(), call.heads[row]))
            extremes.take(code.value(True))
        extremes.publish()
        scope.known.update(
            h_lo=h_lo.get(), h_hi=h_hi.get(), q_lo=call.queries[0], q_hi=call.queries[call.rows - 1]
        )

    def settle(self, first: Value, count: Value) -> Value:
        code, scope = self.call.code, self.scope
        with scope.inner(k_lo=first, k_hi=first + count - 1):
            extremes = _Extremes(scope, self._key_spans, CHUNK)
            if self._key_spans:
                with self.call.each_chunk(first, count) as (_, exists):
                    extremes.take(exists)
            extremes.publish()
            state = code.select(
                scope[self.plan.every], FULL, code.select(scope[self.plan.some], PARTIAL, EMPTY)
            )
            # Where the plan met a fault, the elements decide, and report it if it is theirs.
            return code.select(scope.faulted(code.value(True)), PARTIAL, state)


class _Extremes:
    """The running values of `least` and `most` nodes."""

    def __init__(self, scope: Scope, spans: Sequence[int], width: int | None) -> None:
        code, self.scope = scope.code, scope
        self._picks = {i: code.min if scope.graph.nodes[i].op == "least" else code.max for i in spans}
        starts = {i: 2**63 - 1 if scope.graph.nodes[i].op == "least" else -(2**63) for i in spans}
        self._running = {i: code.variable(code.value(start, I64, width)) for i, start in starts.items()}
        self._faulted = code.variable(False)

    def take(self, exists: Value) -> None:
        for index, running in self._running.items():
            x = self.scope[self.scope.graph.nodes[index].args[0]]
            running.set(self.scope.code.select(exists, self._picks[index](x, running.get()), running.get()))
        self._faulted.set(self._faulted.get() | self.scope.faulted(exists))

    def publish(self) -> None:
        for index, running in self._running.items():
            self.scope.known[index] = lanes.fold(running.get(), self._picks[index])
        self.scope.faults.append((self._faulted.get(), None))


def _seek(code: Code, tile_plan: Plan, bindings: Bindings) -> None:
    """Strides double while they land on nothing, so a long empty stretch costs its logarithm."""
    with _routine(code, "seek", 0, tile_plan.graph, bindings) as call:
        settler, stop = _Settler(call, tile_plan), call.key + call.count
        key, stride = code.variable(call.key), code.variable(BLOCK)
        with code.repeat(lambda: (key.get() < stop) & (stride.get() >= BLOCK)):
            empty = settler.settle(key.get(), code.min(stride.get(), stop - key.get())) == EMPTY
            key.set(key.get() + code.select(empty, stride.get(), 0))
            stride.set(code.select(empty, stride.get() * 2, stride.get() // 2))
        code.give(key.get())


def _mask(code: Code, tile_plan: Plan, bindings: Bindings) -> None:
    graph = tile_plan.graph
    assert graph.mask is not None
    with _routine(code, "mask", 1, graph, bindings) as call:
        scope, bits, output = call.scope, call.arrays[0].pointer(I16), graph.mask
        settled, states = code.variable(code.value(0, I16, WORDS)), code.array(I64, WORDS)
        with scope.inner():
            settler = _Settler(call, tile_plan)
            state = settler.settle(call.key, call.count)
            with code.when(state != PARTIAL):
                code.give(state)
            with code.loop(0, call.count, CHUNK) as at:
                exists = code.iota(CHUNK) < call.count - at
                states[at // CHUNK] = settler.settle(call.key + at, code.min(call.count - at, CHUNK))
                full = (code.iota(WORDS) == at // CHUNK) & (states[at // CHUNK] == FULL)
                settled.set(code.select(full, exists.view(I16), settled.get()))
        with code.loop(0, call.rows) as row:
            bits[row * WORDS] = settled.get()

        table = call.table(output)
        with call.each_chunk(call.key, call.count) as (at, exists), code.when(states[at // CHUNK] == PARTIAL):
            scope.compute_within({"b", "k"}, [output])
            with code.loop(0, call.rows) as row, table.at(row):
                bits[row * WORDS + at // CHUNK] = (exists & scope[output]).view(I16)
                scope.report(exists)


def _keep(code: Code, graph: Graph, bindings: Bindings, output: int) -> None:
    with _routine(code, "keep", 1, graph, bindings) as call:
        table, bits = call.table(output), call.arrays[0].pointer(I16)
        with call.each_chunk(call.key, call.count) as (at, _):
            call.scope.compute_within({"b", "k"}, [output])
            with code.loop(0, call.rows) as row, table.at(row):
                bits[row * WORDS + at // CHUNK] = call.scope[output].view(I16)


def _score(code: Code, graph: Graph, bindings: Bindings, output: int) -> None:
    with _routine(code, "score", 3, graph, bindings) as call, call.each_element(output) as (offset, _):
        call.arrays[2].pointer(F32)[offset] = call.scope[output].splat(CHUNK)


def build_gradient(code: Code, text: str, slots: tuple[int, ...]) -> None:
    graph, of_score, loads = differentiate(parse(text), slots)
    indices = [arg for load, _ in loads for arg in graph.nodes[load].args]
    with _routine(code, "gradient", 4, graph, Bindings(parse(text), slots)) as call:
        scope, grads, tables = call.scope, call.arrays[2].pointer(F32), call.arrays[3].pointer(F64)
        outputs = [of_score, *indices, *(part for _, part in loads)]
        with call.each_element(*outputs, loads=[load for load, _ in loads]) as (offset, live):
            scope.known["grad"] = grads.load(offset, CHUNK)
            grads[offset] = code.select(live, scope[of_score], 0.0)
            for load, part in loads:
                slot, dtype = graph.nodes[load].value
                tensor = scope.gradients[slot]
                if owns_rows(graph, load):
                    data = tensor.address.pointer(
                        lanes.STORED[dtype] if graph.indexed_by(load) == ALL_AXES else F32
                    )
                else:
                    data = tables + tensor.address
                captured.add(tensor, data, *scope.locate(load, tensor), scope[part], live)
