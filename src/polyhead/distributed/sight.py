"""Finds which keys a rank's queries may see, by running the mask's plan on a coarse grid of tiles."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from polyhead.graph.evaluate import evaluate
from polyhead.graph.nodes import Graph, Node
from polyhead.graph.program import Program
from polyhead.plan import plan
from polyhead.shape import Shape

_KEY_TILES, _LEAST_CUTS = 128, 4  # Tiles along all the keys, and the fewest along one chunk.


class Seen(NamedTuple):
    keys: range  # The others of the chunk are surely hidden.
    full: bool  # Whether all of these are surely visible to every query.


def sight(
    program: Program, shape: Shape, queries: Sequence[range], keys: Sequence[range]
) -> list[list[Seen]]:
    """For each chunk of queries, what it sees of each chunk of keys."""
    if 0 in shape or program.graph.mask is None:
        live = 0 not in shape
        return [[Seen(chunk if live and rows else chunk[:0], True) for chunk in keys] for rows in queries]
    graph = program.graph
    if any(graph.nodes[at].op in ("load", "call") for at in graph.needed(graph.mask)):
        device = program.tensors[0].device if program.tensors else torch.device("cpu")
        return _planned(program, shape, tuple(queries), tuple(keys), device)
    numbers = Program(program.text, (), tuple(program.integers), tuple(program.reals), 1.0, 1.0)
    return _remembered(numbers, shape, tuple(queries), tuple(keys), torch.device("cpu"))


@torch.no_grad()
def _planned(
    program: Program, shape: Shape, queries: tuple[range, ...], keys: tuple[range, ...], device: torch.device
) -> list[list[Seen]]:
    cuts = max(_KEY_TILES // len(keys), _LEAST_CUTS)
    rows, columns = (_tiles(chunks, cuts, device) for chunks in (queries, keys))
    some, every = (
        x.expand(shape.batch, 1, len(rows), len(columns)).reshape(-1, len(queries), cuts, len(keys), cuts)
        for x in _verdicts(program, shape, rows, columns)
    )
    shown, full = some.any(dim=(0, 2)).tolist(), every.all(dim=(0, 2)).tolist()
    return [
        [_hull(chunk if own else chunk[:0], shown[i][j], full[i][j]) for j, chunk in enumerate(keys)]
        for i, own in enumerate(queries)
    ]


_remembered = functools.lru_cache(maxsize=64)(_planned)


def _tiles(chunks: Sequence[range], cuts: int, device: torch.device) -> Tensor:
    """The positions in each tile, (tiles, width). Past the end of a chunk they repeat its last."""
    sizes = [-(-len(chunk) // cuts) for chunk in chunks]
    starts, lasts, steps = (
        torch.tensor(x, device=device).view(-1, 1, 1)
        for x in ([chunk.start for chunk in chunks], [max(chunk.stop - 1, 0) for chunk in chunks], sizes)
    )
    tile, inside = torch.arange(cuts, device=device).view(-1, 1), torch.arange(max(*sizes, 1), device=device)
    return (starts + tile * steps + inside.minimum((steps - 1).clamp(min=0))).minimum(lasts).flatten(0, 1)


def _verdicts(program: Program, shape: Shape, rows: Tensor, columns: Tensor) -> list[Tensor]:
    """Whether each tile may have a visible score, and whether it surely has no other."""
    graph, extremes, outputs = _with_extremes_given(program.graph)
    b, h = (torch.arange(size, device=rows.device) for size in shape[:2])
    elements = {"b": b.view(-1, 1, 1, 1), "h": h.view(1, -1, 1, 1), "q": rows, "k": columns}
    bounds = {"b": elements["b"], "h_lo": h[0], "h_hi": h[-1]}
    bounds |= {"q_lo": rows[:, :1], "q_hi": rows[:, -1:], "k_lo": columns[:, 0], "k_hi": columns[:, -1]}
    for name, (op, of) in extremes.items():
        values = evaluate(graph, of, program, elements)
        values = values.view((1,) * (4 - values.dim()) + values.shape)
        values = (torch.amin if op == "least" else torch.amax)(values, dim=(1, 3), keepdim=True)
        bounds[name] = values.mT if "k" in graph.inputs[of] else values
    quiet = torch.tensor(False, device=rows.device)  # Bounds may lie outside a table that no element does.
    return [evaluate(graph, output, program, bounds, live=quiet) for output in outputs]


@functools.lru_cache(maxsize=256)
def _with_extremes_given(masked: Graph) -> tuple[Graph, dict[str, tuple[str, int]], tuple[int, int]]:
    """The plan with an input for each extreme over a tile, what each stands for, and its two results."""
    graph, some, every = plan(masked)
    nodes, extremes = list(graph.nodes), {}
    for at in graph.needed(some, every):
        op, kind, args, _ = nodes[at]
        if op in ("least", "most"):
            nodes[at], extremes[f"{op}{at}"] = Node("input", kind, (), f"{op}{at}"), (op, args[0])
    return dataclasses.replace(graph, nodes=tuple(nodes)), extremes, (some, every)


def _hull(chunk: range, some: list[bool], every: list[bool]) -> Seen:
    if True not in some:
        return Seen(chunk[:0], False)
    first, stop, size = some.index(True), len(some) - some[::-1].index(True), -(-len(chunk) // len(some))
    return Seen(chunk[first * size : stop * size], all(every[first:stop]))
