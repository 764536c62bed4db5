"""Between a layer's tokens, (batch, length, width), and attention's heads, (batch, heads, length, dim)."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor


def split_heads(x: Tensor, head_dim: int, *counts: int) -> list[Tensor]:
    """Views of a projection that holds groups of this many heads side by side, such as Q's, K's and V's."""
    heads = x.view(*x.shape[:2], sum(counts), head_dim)
    groups = heads.split_with_sizes(counts, dim=2) if len(counts) > 1 else [heads]
    return [group.transpose(1, 2) for group in groups]


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def check_shape(name: str, x: Any, *forms: Mapping[str, int | None]) -> None:
    """Checks that `x` is a tensor of one of these forms. A form gives each axis a size, or None for any."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}, expected a tensor of shape {_described(forms)}")
    shape = x.shape
    for form in forms:
        if len(form) == len(shape):
            for size, expected in zip(shape, form.values(), strict=True):
                if expected is not None and size != expected:
                    break
            else:
                return
    raise ValueError(f"{name} has shape {tuple(shape)}, expected {_described(forms)}")


def _described(forms: Sequence[Mapping[str, int | None]]) -> str:
    axes = [[axis if size is None else f"{axis}={size}" for axis, size in form.items()] for form in forms]
    return " or ".join([f"({', '.join(names)})" for names in axes])
