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
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or not all(size == 1 or size == full for size, full in sizes):
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, expected one that broadcasts to "
            f"(batch, heads, queries, keys) = {tuple(shape)}"
        )
