"""Checks of what goes into a cache, and of what comes out of one into a call."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from torch import Tensor

from polyhead import validate
from polyhead.cache.stored import Stored
from polyhead.shape import Shape
from polyhead.validate import MAX_HEAD_SIZE

Counts: TypeAlias = Sequence[int] | Tensor


def check_appended(k: Tensor, v: Tensor) -> None:
    validate.four_axes("k", k)
    validate.four_axes("v", v)
    if k.shape[:3] != v.shape[:3] or k.dtype != v.dtype or k.device != v.device:
        found = " and ".join(f"{x.dtype} of shape {tuple(x.shape)} on {x.device}" for x in (k, v))
        raise ValueError(f"k and v are {found}, expected them to differ only in their head size")
    if not (k.shape[1] and 0 < k.shape[3] <= MAX_HEAD_SIZE and 0 < v.shape[3] <= MAX_HEAD_SIZE):
        raise ValueError(
            f"k and v have shapes {tuple(k.shape)} and {tuple(v.shape)}, "
            f"expected heads of size 1 to {MAX_HEAD_SIZE}"
        )


def stored_shape(q: Tensor, k: Any, v: Any) -> Shape:
    """The shape of the scores if k and v come from a cache. It counts keys from position 0."""
    if not (isinstance(k, Stored) and isinstance(v, Stored) and k.contents is v.contents):
        raise TypeError(
            "only one of k and v comes from a cache, or they come from two calls; expected one pair"
        )
    k.contents.check_current()
    validate.four_axes("q", q)
    if q.shape[0] != k.shape[0]:
        raise ValueError(f"q has {q.shape[0]} batch rows, expected the cache's {k.shape[0]}")
    if q.dtype is not k.dtype or q.device != k.device:
        raise validate.unlike(q, k, v)
    batch, heads, queries, _ = validate.inputs(q, k, v)[3]  # type: ignore[arg-type]
    return Shape(batch, heads, queries, max(k.contents.ends, default=0))


def checked_counts(name: str, values: Counts, most: list[int]) -> list[int]:
    counts = validate.integers(name, values, dims=(1,)).tolist()
    if len(counts) != len(most) or not all(0 <= n <= top for n, top in zip(counts, most, strict=True)):
        raise ValueError(f"{name} is {counts}, expected one for each sequence, from 0 to {most}")
    return counts
