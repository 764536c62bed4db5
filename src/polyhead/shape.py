"""The sizes of a call's scores."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Shape(NamedTuple):
    batch: int
    heads: int
    queries: int
    keys: int


def check_broadcasts(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    sizes = tensor.shape
    axis = len(shape) - len(sizes)
    for size in sizes:
        if axis < 0 or (size != 1 and size != shape[axis]):
            raise ValueError(
                f"{name} has shape {tuple(sizes)}, expected one that broadcasts to "
                f"(batch, heads, queries, keys) = {tuple(shape)}"
            )
        axis += 1  # A plain loop is three times as quick.
