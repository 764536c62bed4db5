"""An encoder's outputs, made ready once for all the steps of a decoder."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from polyhead import masks, validate


@dataclasses.dataclass(eq=False)
class Source:
    """What a layer's `prepare` returns. It holds for as long as the layer's parameters stay the same."""

    layer: nn.Module = dataclasses.field(repr=False)
    values: Tensor  # The context, (batch, keys, context_dim), with no NaN in its padding.
    keys: Tensor  # What queries are scored against.
    lengths: Tensor | None
    real: Tensor | None  # (batch, 1, keys)
    finite: bool  # Whether the values are `known_finite`. If not, each call must zero those that it hides.
    window: masks.Mask | None  # The layer's own limit on the keys that a query sees.
    mask: masks.Mask | None = dataclasses.field(init=False)  # With the padding. Kept, so traced once.

    def __post_init__(self) -> None:
        self.mask = masks.both(None if self.lengths is None else masks.padding(self.lengths), self.window)

    def select(self, rows: Tensor | Sequence[int]) -> Self:
        """The source with these batch rows, in this order, as beam search needs. Rows may repeat."""
        index = validate.integers("rows", rows, dims=(1,)).to(self.values.device, torch.int64)
        values = self.values[index]
        keys = values if self.keys is self.values else self.keys[index]
        lengths, real = (None if x is None else x[index] for x in (self.lengths, self.real))
        return dataclasses.replace(self, values=values, keys=keys, lengths=lengths, real=real)
