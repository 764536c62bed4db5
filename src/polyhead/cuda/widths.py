"""Bounds the graph's integers, so that indices, which it declares as int64, can be computed in 32 bits.

A card emulates 64-bit arithmetic, at twice the registers and up to many times the instructions.
"""

from collections.abc import Callable

import torch

from polyhead.graph.nodes import Graph

SHORT = 2**27  # In a short call, every length and every captured integer is smaller than this in size.

Bounds = tuple[int, int]
_WHOLE: dict[str, Bounds] = {"bool": (0, 1), "int32": (-(2**31), 2**31 - 1), "int64": (-(2**63), 2**63 - 1)}


def _hull(*values: int) -> Bounds:
    return min(values), max(values)


def _size(a: Bounds) -> int:
    return max(-a[0], a[1])


_RULES: dict[str, Callable[..., Bounds]] = {
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "sub": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "mul": lambda a, b: _hull(*(x * y for x in a for y in b)),
    "neg": lambda a: (-a[1], -a[0]),
    "abs": lambda a: (0, _size(a)),
    "min": lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    "max": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    "floordiv": lambda a, b: (-_size(a), _size(a)),
    "mod": lambda a, b: (-_size(b), _size(b)),
    "shr": lambda a, b: _hull(*a, 0),
    "where": lambda condition, a, b: _hull(*a, *b),
    **dict.fromkeys(("cast", "detach", "least", "most"), lambda a: a),
}


def bounds(graph: Graph, short: bool) -> dict[int, Bounds]:
    """The least and the greatest value of each node that is not a float."""
    found: dict[int, Bounds] = {}
    for index, (op, kind, args, value) in enumerate(graph.nodes):
        if kind not in _WHOLE:
            continue
        known = whole = _WHOLE[kind]
        if op == "input":
            known = (0, 2 * SHORT if short else 2**31 - 1)  # A tile may reach past the end.
        elif op == "const":
            known = (int(value), int(value))
        elif op == "number" and short:
            known = (-SHORT, SHORT)
        elif op == "load" and kind != "bool":
            limits = torch.iinfo(getattr(torch, value[1]))
            known = (limits.min, limits.max)
        elif op in _RULES and all(arg in found for arg in args):
            known = _RULES[op](*(found[arg] for arg in args))
        found[index] = known if whole[0] <= known[0] and known[1] <= whole[1] else whole  # Or it may wrap.
    return found


def fits_32_bits(known: Bounds) -> bool:
    return _WHOLE["int32"][0] <= known[0] and known[1] <= _WHOLE["int32"][1]
