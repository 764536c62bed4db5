"""Moves a program, traced once for the whole call, to some of its heads, queries and keys."""

import functools
from collections.abc import Mapping

import torch

from polyhead.graph.expr import Expr, Tape
from polyhead.graph.nodes import KINDS, Graph
from polyhead.graph.plain import PLAIN, causal_offset
from polyhead.graph.program import Program

Index = tuple[slice, ...]


def moved(
    program: Program, place: Mapping[str, range], pages: tuple[int, int] | None = None
) -> tuple[Program, list[Index]]:
    """The program for tensors that hold just these ranges of the axes "h", "q" and "k", and the part of each
    of the program's tensors that it reads.

    With `pages`, a size and a stride, the keys come in pages of that size whose starts are a stride apart.
    """
    graph, parts = program.graph, [[slice(None)] * x.dim() for x in program.tensors]
    place = {axis: span for axis, span in place.items() if axis in _axes(graph)}
    offset = causal_offset(program)
    if place and offset is not None and pages is None:  # Back ends know this graph, so it stays as it is.
        offset += place["q"].start - place["k"].start
        program = program._replace(integers=[offset] * len(program.integers))
    elif place:
        # A tensor that an index runs straight along is cut, so that kernels still see a bias as a bias.
        cut = set()
        for slot, dim, axis in _straight(graph):
            span = None if pages and axis == "k" else place.get(axis)
            if span is not None and span.stop <= program.tensors[slot].shape[dim]:
                parts[slot][dim] = slice(span.start, span.stop)
                cut.add((slot, dim))
        program = program._replace(
            text=_rewritten(graph, len(program.integers), tuple(place), frozenset(cut), pages),
            tensors=[x[tuple(part)] for x, part in zip(program.tensors, parts, strict=True)],
            integers=[*program.integers, *[span.start for span in place.values()]],
        )
    return program, [tuple(part) for part in parts]


def unmasked(program: Program) -> Program:
    """The program where its mask hides nothing. If no feature is left, it is the plain one."""
    if program.graph.score is not None or program.graph.keep is not None:
        return program
    return Program(PLAIN, (), (), (), program.scale, 1.0)


@functools.lru_cache(maxsize=256)
def _axes(graph: Graph) -> frozenset[str]:
    outputs = [x for x in (graph.mask, graph.score, graph.keep) if x is not None]
    return frozenset().union(*[graph.inputs[x] for x in outputs])


@functools.lru_cache(maxsize=256)
def _straight(graph: Graph) -> list[tuple[int, int, str]]:
    """The slot, dimension and axis wherever an input indexes a tensor unchanged."""
    return [
        (node.value[0], dim, graph.nodes[arg].value)
        for node in graph.nodes
        if node.op == "load"
        for dim, arg in enumerate(node.args)
        if graph.nodes[arg].op == "input"
    ]


@functools.lru_cache(maxsize=256)
def _rewritten(
    graph: Graph,
    integers: int,
    axes: tuple[str, ...],
    cut: frozenset[tuple[int, int]],
    pages: tuple[int, int] | None,
) -> str:
    """The graph with a new integer added to each of these inputs, except where they index a cut tensor."""
    tape = Tape()
    tape.integers += [0] * integers
    starts = {axis: tape.number(0, torch.int64) for axis in axes}
    local: list[Expr] = []
    whole: list[Expr] = []
    for op, kind, args, value in graph.nodes:
        given = [
            (local if op == "load" and (value[0], dim) in cut else whole)[x] for dim, x in enumerate(args)
        ]
        local.append(node := tape.emit(op, KINDS[kind], given, value))
        if op == "input" and value == "k" and pages:
            size, gap = (tape.const(n, torch.int64) for n in (pages[0], pages[1] - pages[0]))
            node = node + node // size * gap
        whole.append(node + starts[value] if op == "input" and value in starts else node)
    return tape.text(*[None if x is None else whole[x] for x in (graph.mask, graph.score, graph.keep)])
