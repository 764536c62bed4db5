"""Recognises calls that use no feature, or only the causal mask."""

import functools

from polyhead.graph.expr import Tape
from polyhead.graph.nodes import Graph
from polyhead.graph.program import Program

PLAIN = Tape().text(None, None, None)


@functools.lru_cache(maxsize=1024)
def _offset_slot(graph: Graph) -> int | None:
    """If the graph is just the mask `k <= q + n`, which of the call's integers n is."""
    if graph.mask is None or graph.score is not None or graph.keep is not None:
        return None
    if any(node.op == "load" for node in graph.nodes):  # An unused tensor may still want its gradient.
        return None
    mask = graph.nodes[graph.mask]
    if mask.op != "le":
        return None
    key, position = (graph.nodes[arg] for arg in mask.args)
    if (key.op, key.value, position.op) != ("input", "k", "add"):
        return None
    row, offset = (graph.nodes[arg] for arg in position.args)
    return offset.value if (row.op, row.value, offset.op) == ("input", "q", "number") else None


def causal_offset(program: Program) -> int | None:
    """The last key that the first query sees, if the program is the causal mask and nothing else."""
    slot = _offset_slot(program.graph)
    return None if slot is None else program.integers[slot]


def simplified(program: Program, keys: int) -> Program:
    """The program without a causal mask that hides nothing, as when one token is decoded."""
    offset = causal_offset(program)
    if offset is not None and keys - 1 <= offset < 2**62:
        return program._replace(text=PLAIN, tensors=(), integers=(), reals=())
    return program
