"""Keeps NaN in a token that a mask hides out of a layer's results, where `0 * NaN` would spread it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from polyhead import masks, modes


def known_finite(x: Tensor) -> bool:
    """Whether even the sum of squares is finite, so that neither `x` nor its projection can give a NaN."""
    return modes.readable(x) and not modes.observed() and math.isfinite(torch.linalg.vector_norm(x.detach()))


def harmless(x: Tensor, mask: Any, lengths: Any = None, own: bool = False) -> bool:
    """Whether no gradient can pick up NaN from a hidden token of `x`. `own` is for self-attention."""
    hides = lengths is not None or not (mask is None or (own and mask is masks.causal()))
    return not (hides and torch.is_grad_enabled()) or known_finite(x)


def cleaned(x: Tensor, finite: bool) -> tuple[Tensor, Tensor | None]:
    """`x` with zeros for tokens that are not finite and, unless all are `finite`, which are sound."""
    if finite:
        return x, None
    sound = x.isfinite().all(dim=-1, keepdim=True)
    return x.where(sound, 0), sound


def spoiled(heads: Tensor, sound: Tensor | None) -> Tensor:
    """Keys or values of `cleaned` tokens, with the NaN put back for any query that does see it."""
    return heads if sound is None else heads.where(sound.unsqueeze(1), math.nan)


def projected(projection: Callable[[Tensor], Tensor], x: Tensor, finite: bool) -> Tensor:
    """`projection(x)`. A token that is not finite goes around it and comes out as NaN, so that if a mask
    hides the token, it does not reach the gradient of the projection's weights either."""
    x, sound = cleaned(x, finite)
    return projection(x) if sound is None else projection(x).where(sound, math.nan)


def shielded(x: Tensor, seen: Tensor | None) -> Tensor:
    """(..., keys, width), with zeros for the keys that no query sees, whose NaN would otherwise spread."""
    return x if seen is None else x.where(seen.any(dim=-2).unsqueeze(-1), 0)
