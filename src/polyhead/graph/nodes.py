"""The graph as back ends read it: a list of nodes, each after its arguments.

Arguments of an operation have one kind, the result's, except where this table says otherwise.

| Operations | Meaning |
|---|---|
| `input` | `value` names it: `score`, `b`, `h`, `q` (the row) or `k`; plans and gradients add others |
| `const` | the literal `value` |
| `number` | entry `value` of the call's `reals` if the kind is a float, else of its `integers` |
| `load` | `value = (slot, dtype)`: that tensor at the int64 indices `args`; negative ones wrap |
| `call` | function `value` of the call, which only the reference can run |
| `cast` | `args[0]`, of any kind, as PyTorch converts it |
| `narrow` | rounds a float to the 16-bit dtype `value` |
| `detach` | its argument, with no gradient |
| `where` | the first argument is a bool |
| `lt le eq ne` | give a bool; bools are never compared |
| `add sub mul neg abs min max pow` | as in PyTorch: integers wrap; `min` and `max` pass NaN on |
| `floordiv mod shl shr` | integers, with Python's signs; a shift outside the width moves all bits out |
| `and or xor not` | integers and bools |
| `div fmod` and `FLOAT_FUNCTIONS` | floats; `round` takes ties to even |
| `least most` | plans only: the int64 extremes over a tile of a node that spans one of its sides |
"""

import ast
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from polyhead import modes

KINDS = {
    "bool": torch.bool,
    "int32": torch.int32,
    "int64": torch.int64,
    "float32": torch.float32,
    "float64": torch.float64,
}
FLOAT_FUNCTIONS = (
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt"),
    *("tanh", "erf", "sin", "cos", "atan", "floor", "round"),
)
DIVISIONS = ("floordiv", "mod")  # They fail where their second argument is zero.
FALLIBLE = ("load", "call", *DIVISIONS)


class Node(NamedTuple):
    op: str
    kind: str
    args: tuple[int, ...]
    value: Any


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes, and which of them say whether a key is seen, what its score is and whether dropout keeps it."""

    nodes: tuple[Node, ...]
    mask: int | None
    score: int | None
    keep: int | None

    @functools.cached_property
    def inputs(self) -> tuple[frozenset[str], ...]:
        """For each node, the names of the inputs that it depends on. Extremes over a tile depend on where
        its side starts, not on a place in it."""
        found: list[frozenset[str]] = []
        for node in self.nodes:
            own = frozenset([node.value] if node.op == "input" else [])
            names = own.union(*(found[arg] for arg in node.args))
            if node.op in ("least", "most"):
                names = frozenset(name if name == "b" else f"{name}_lo" for name in names)
            found.append(names)
        return tuple(found)

    def needed(self, *outputs: int | None, given: Iterable[int] = ()) -> list[int]:
        """The nodes to compute for `outputs`, in order, when those in `given` are at hand."""
        known, wanted = set(given), {output for output in outputs if output is not None}
        for index in reversed(range(len(self.nodes))):
            if index in wanted and index not in known:
                wanted.update(self.nodes[index].args)
        return sorted(wanted - known)

    def indexed_by(self, load: int) -> frozenset[str]:
        """The inputs that are, unchanged, among the indices of a load."""
        indices = (self.nodes[arg] for arg in self.nodes[load].args)
        return frozenset(node.value for node in indices if node.op == "input")


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Graph:
    """The graph that `Tape.text` wrote. Equal texts give the same object, so it can key a cache."""
    nodes, outputs = _literal(text)
    return Graph(tuple(Node(*node) for node in nodes), *outputs)


@modes.constant_when_compiled
def _literal(text: str) -> Any:
    return ast.literal_eval(text)
