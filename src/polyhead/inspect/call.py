"""One recorded call of attention."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from polyhead import modes, reference, validate
from polyhead.graph.program import Program
from polyhead.inspect.history import History
from polyhead.inspect.statistics import Statistics, statistics
from polyhead.maps import Map, Rows, Slots
from polyhead.shape import Shape


@dataclass(frozen=True, eq=False)
class Call:
    """The queries and keys of a call, from which any of its weights are computed when asked for."""

    name: str  # That of `module` in the model.
    module: nn.Module
    q: Tensor  # (batch, heads, queries, dim), after any norm and rotation.
    _keys: History
    _values: History | None
    _index: int
    _program: Program
    _sinks: Tensor | None
    _slots: Slots
    _offsets: list[int]  # For each batch row, the position of its first query among the keys.

    @property
    def shape(self) -> Shape:
        """That of all the weights: (batch, heads, queries, keys)."""
        return Shape(*self.q.shape[:3], self._slots.positions)  # type: ignore[call-arg]

    @property
    def scale(self) -> float:
        return self._program.scale

    @property
    def k(self) -> Tensor:
        """(batch, kv_heads, keys, dim)."""
        return self._slots.spread(self._keys[self._index].mT).mT

    @property
    def v(self) -> Tensor:
        """(batch, kv_heads, keys, v_dim)."""
        if self._values is None:
            raise ValueError("the values were not recorded: use record(model, values=True)")
        return self._slots.spread(self._values[self._index].mT).mT

    @property
    def map(self) -> Map:
        return Map(self.q, self._keys[self._index], self._program, self._sinks, self._slots)

    @torch.no_grad()
    def weights(self, rows: Rows = None, *, heads: Rows = None, scale: float | None = None) -> Tensor:
        """(batch, heads, rows, keys), before dropout, in float32 or float64.

        `rows` and `heads` are each an index, a slice or a list. With `scale`, they are the weights that these
        queries and keys would give at that scale.
        """
        whole = self.map
        if scale is not None:
            whole = whole._replace(program=self._program._replace(scale=validate.scale(scale)))
        return whole.weights(rows, torch.promote_types(self.q.dtype, torch.float32), heads)

    def outputs(self, rows: Rows = None) -> Tensor:
        """What each head gives these queries, before the heads are joined: (batch, heads, rows, v_dim)."""
        with modes.without_autocast(self.q):
            return reference.weighted(self.weights(rows), reference.widened(self.v))

    def statistics(self, mask: Tensor | Sequence[Sequence[int]] | None = None) -> Statistics:
        """Each head's means over the queries, or over those that the (batch, queries) `mask` marks."""
        return statistics(self.map, self._offsets, mask)

    def __repr__(self) -> str:
        return f"Call({self.name!r}, {self.shape})"
