"""A layer's `lengths`: each row's number of real tokens, in a batch that is padded on the right."""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from polyhead import modes, validate
from polyhead.nn.shapes import check_shape

Lengths: TypeAlias = Tensor | Sequence[int] | None


def checked_lengths(lengths: Tensor | Sequence[int], batch: int, keys: int) -> Tensor:
    counts = validate.integers("lengths", lengths, dims=(1,))
    check_shape("lengths", counts, {"batch": batch})
    if modes.readable(counts) and not all(0 <= count <= keys for count in counts.tolist()):
        raise ValueError(f"lengths is {counts.tolist()}, expected each from 0 to the {keys} tokens given")
    return counts


def padding_of(context: Tensor, lengths: Lengths) -> tuple[Tensor | None, Tensor | None]:
    """The checked lengths, and which keys they make real, as (batch, 1, keys)."""
    if lengths is None:
        return None, None
    counts = checked_lengths(lengths, *context.shape[:2]).to(context.device, torch.int64)
    return counts, torch.arange(context.shape[1], device=context.device) < counts.view(-1, 1, 1)
