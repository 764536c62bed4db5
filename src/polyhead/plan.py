"""Settles whole tiles by interval arithmetic on the mask, without visiting their elements.

The plan is more nodes of the graph, over the inputs `b` and the inclusive ranges `h_lo`, `h_hi`, `q_lo`,
`q_hi`, `k_lo` and `k_hi`. Kernels run it as they reach a tile, so no table of tiles is built or stored.
A tile that it leaves open is evaluated element by element, and may still turn out empty or full.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch

from polyhead.graph.expr import Expr, Extension
from polyhead.graph.functions import maximum, minimum, where
from polyhead.graph.nodes import Graph

_LIMIT = 2**31  # Known bounds lie below it: int32 values have not wrapped, and products fit in int64.
_BOX_SIDE = 4  # A tile is looked up in a table if it spans at most so many entries each way.


class Plan(NamedTuple):
    graph: Graph
    some: int  # False only if the tile is empty.
    every: int  # True only if the tile is full.


class _Range(NamedTuple):
    """Where an integer lies over a tile. Unless `known`, the bounds mean nothing."""

    lo: Expr
    hi: Expr
    known: Expr


class _Truth(NamedTuple):
    """Whether a bool holds over a tile: surely everywhere, and maybe somewhere."""

    every: Expr
    some: Expr


def _hull(corners: list[Expr], known: Expr) -> _Range:
    return _Range(functools.reduce(minimum, corners), functools.reduce(maximum, corners), known)


def _floordiv(a: _Range, b: _Range) -> _Range:
    divisors = [maximum(b.lo, 1), maximum(b.hi, 1)]
    return _hull([x // y for x in (a.lo, a.hi) for y in divisors], a.known & b.known & (b.lo > 0))


def _mod(a: _Range, b: _Range) -> _Range:
    n = maximum(b.hi, 1)
    one_period = a.known & (b.lo == b.hi) & (a.lo // n == a.hi // n)
    return _Range(where(one_period, a.lo % n, 0), where(one_period, a.hi % n, n - 1), b.known & (b.lo > 0))


def _shift_right(a: _Range, b: _Range) -> _Range:
    return _hull([x >> y for x in (a.lo, a.hi) for y in (b.lo, b.hi)], a.known & b.known & (b.lo >= 0))


def _select(c: _Truth, a: _Range, b: _Range) -> _Range:
    def pick(x: Expr, y: Expr, either: Expr) -> Expr:
        return where(c.every, x, where(c.some, either, y))

    lo, hi = pick(a.lo, b.lo, minimum(a.lo, b.lo)), pick(a.hi, b.hi, maximum(a.hi, b.hi))
    return _Range(lo, hi, pick(a.known, b.known, a.known & b.known))


def _compared(a: _Range, b: _Range, every: Expr, some: Expr) -> _Truth:
    known = a.known & b.known
    return _Truth(known & every, ~known | some)


def _equal(a: _Range, b: _Range) -> _Truth:
    return _compared(a, b, (a.hi <= b.lo) & (b.hi <= a.lo), (a.lo <= b.hi) & (b.lo <= a.hi))


def _not(a: _Truth) -> _Truth:
    return _Truth(~a.some, ~a.every)


def _choose(c: _Truth, a: _Truth, b: _Truth) -> _Truth:
    return _Truth((~c.some | a.every) & (c.every | b.every), (c.some & a.some) | (~c.every & b.some))


# Rules by operation, for those whose last argument is an integer and those whose last is a bool.
_ON_INTEGERS: dict[str, Callable[..., _Range | _Truth]] = {
    "add": lambda a, b: _Range(a.lo + b.lo, a.hi + b.hi, a.known & b.known),
    "sub": lambda a, b: _Range(a.lo - b.hi, a.hi - b.lo, a.known & b.known),
    "mul": lambda a, b: _hull([x * y for x in (a.lo, a.hi) for y in (b.lo, b.hi)], a.known & b.known),
    "neg": lambda a: _Range(-a.hi, -a.lo, a.known),
    "abs": lambda a: _Range(maximum(maximum(a.lo, -a.hi), 0), maximum(-a.lo, a.hi), a.known),
    "min": lambda a, b: _Range(minimum(a.lo, b.lo), minimum(a.hi, b.hi), a.known & b.known),
    "max": lambda a, b: _Range(maximum(a.lo, b.lo), maximum(a.hi, b.hi), a.known & b.known),
    "floordiv": _floordiv,
    "mod": _mod,
    "shr": _shift_right,
    "where": _select,
    "lt": lambda a, b: _compared(a, b, a.hi < b.lo, a.lo < b.hi),
    "le": lambda a, b: _compared(a, b, a.hi <= b.lo, a.lo <= b.hi),
    "eq": _equal,
    "ne": lambda a, b: _not(_equal(a, b)),
}
_ON_BOOLS: dict[str, Callable[..., _Truth]] = {
    "and": lambda a, b: _Truth(a.every & b.every, a.some & b.some),
    "or": lambda a, b: _Truth(a.every | b.every, a.some | b.some),
    "xor": lambda a, b: _choose(a, _not(b), b),
    "not": _not,
    "where": _choose,
}


class _Planner:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.tape = graph, Extension(graph)
        self.true, self.false = self.tape.const(True, torch.bool), self.tape.const(False, torch.bool)
        self.zero = self.tape.const(0, torch.int64)
        self.bounds: dict[int, _Range | _Truth] = {}

    def visit(self, index: int) -> None:
        """Bound a node, unless it is a float. What is made from floats is spanned or left unknown."""
        kind = self.graph.nodes[index].kind
        if kind.startswith("float"):
            return
        bound = self._bound(index)
        if kind == "bool" and isinstance(bound, _Range):
            bound = _not(_equal(bound, _Range(self.zero, self.zero, self.true)))
        elif kind != "bool" and isinstance(bound, _Truth):
            bound = _Range(bound.every.cast(torch.int64), bound.some.cast(torch.int64), self.true)
        if isinstance(bound, _Range):
            bound = bound._replace(known=bound.known & (bound.lo > -_LIMIT) & (bound.hi < _LIMIT))
        self.bounds[index] = bound

    def _bound(self, index: int) -> _Range | _Truth:
        (op, _, args, value), inputs, tape = self.graph.nodes[index], self.graph.inputs[index], self.tape
        if inputs <= {"b"}:
            wide = tape[index].cast(torch.int64)
            return _Range(wide, wide, self.true)
        if op == "input":
            return _Range(tape.input(f"{value}_lo"), tape.input(f"{value}_hi"), self.true)
        bounded = all(arg in self.bounds for arg in args)
        if bounded:
            bounds = [self.bounds[arg] for arg in args]
            rules = _ON_BOOLS if isinstance(bounds[-1], _Truth) else _ON_INTEGERS
            if op in ("cast", "detach"):
                return bounds[0]
            if op in rules:
                return rules[op](*bounds)
        if "k" not in inputs or inputs <= {"b", "k"}:  # It varies along one side of the tile alone.
            wide = tape[index].cast(torch.int64)
            return _Range(
                tape.emit("least", torch.int64, [wide]), tape.emit("most", torch.int64, [wide]), self.true
            )
        if op == "load":
            return self._load_from_box(index)
        return _Range(self.zero, self.zero, self.false)

    def _load_from_box(self, index: int) -> _Range:
        """A load is known where its indices stay in a small box over the tile, as in a block layout."""
        graph, node = self.graph, self.graph.nodes[index]
        indices = [bound for arg in node.args if isinstance(bound := self.bounds[arg], _Range)]
        coarse = [
            graph.nodes[arg].op != "input" and not graph.inputs[arg].isdisjoint("qk") for arg in node.args
        ]
        side = _BOX_SIDE if sum(coarse) <= 2 and "k" not in graph.indexed_by(index) else 1
        sides = [side if moves else 1 for moves in coarse]
        small = functools.reduce(
            Expr.__and__, [x.known & (x.hi - x.lo < n) for x, n in zip(indices, sides, strict=True)]
        )
        points = [
            [where(small, minimum(x.lo + step, x.hi), 0) for step in range(n)]
            for x, n in zip(indices, sides, strict=True)
        ]
        dtype = self.tape[index].dtype
        loads = [self.tape.emit("load", dtype, at, node.value) for at in itertools.product(*points)]
        return _hull([x.cast(torch.int64) for x in loads], small)


@functools.lru_cache(maxsize=1024)
def plan(graph: Graph) -> Plan:
    """The plan for a graph that has a mask."""
    assert graph.mask is not None
    planner = _Planner(graph)
    for index in graph.needed(graph.mask):
        planner.visit(index)
    truth = planner.bounds[graph.mask]
    assert isinstance(truth, _Truth)
    return Plan(planner.tape.graph(), truth.some.index, truth.every.index)
