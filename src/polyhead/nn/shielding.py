"""Keeps NaN in a token that a mask hides out of a layer's results, where `0 * NaN` would spread it."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from polyhead import modes


def known_finite(x: Tensor) -> bool:
    """Whether even the sum of squares is finite, so that neither `x` nor its projection can give a NaN."""
    return modes.readable(x) and math.isfinite(torch.linalg.vector_norm(x.detach()))


def projected(projection: Callable[[Tensor], Tensor], x: Tensor, finite: bool) -> Tensor:
    """`projection(x)`. A token that is not finite goes around it and comes out as NaN, so that if a mask
    hides the token, it does not reach the gradient of the projection's weights either."""
    if finite:
        return projection(x)
    sound = x.isfinite().all(dim=-1, keepdim=True)
    return projection(x.where(sound, 0)).where(sound, math.nan)


def shielded(x: Tensor, seen: Tensor | None) -> Tensor:
    """(..., keys, width), with zeros for the keys that no query sees, whose NaN would otherwise spread."""
    return x if seen is None else x.where(seen.any(dim=-2).unsqueeze(-1), 0)
