"""The masks of `torch.nn.MultiheadAttention`, where True means hidden, in the terms of `attention`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from polyhead.masks import both
from polyhead.nn.shapes import check_shape
from polyhead.shape import Shape


def per_score(attn_mask: Tensor, shape: Shape) -> Tensor:
    """`attn_mask`, checked, with the four axes of the scores."""
    batch, heads, queries, keys = shape
    plane = {"queries": queries, "keys": keys}
    check_shape("attn_mask", attn_mask, plane, {"batch * num_heads": batch * heads, **plane})
    _check_dtype("attn_mask", attn_mask)
    return attn_mask[None, None] if attn_mask.dim() == 2 else attn_mask.unflatten(0, (batch, heads))


def per_key(key_padding_mask: Tensor, shape: Shape, batched: bool) -> Tensor:
    """`key_padding_mask`, checked, with the four axes of the scores."""
    form = {"batch": shape.batch} if batched else {}
    check_shape("key_padding_mask", key_padding_mask, {**form, "keys": shape.keys})
    _check_dtype("key_padding_mask", key_padding_mask)
    return key_padding_mask.reshape(shape.batch, 1, 1, shape.keys)


def future(shape: Shape, device: torch.device) -> Tensor:
    """What `is_causal` hides, with the four axes of the scores."""
    return torch.ones(1, 1, shape.queries, shape.keys, dtype=torch.bool, device=device).triu(1)


def merged(given: list[Tensor], added_keys: int) -> tuple[Tensor | None, Tensor | None]:
    """One `mask` for the boolean ones and one `bias` for the rest. Both leave the added keys alone."""
    seen = bias = None
    for mask in given:
        mask = F.pad(mask, (0, added_keys)) if added_keys else mask
        if mask.dtype == torch.bool:
            seen = both(seen, mask.logical_not())
        else:
            bias = mask if bias is None else bias + mask
    return seen, bias


def _check_dtype(name: str, mask: Tensor) -> None:
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"{name} has dtype {mask.dtype}, expected torch.bool (True = hidden) or a float")
