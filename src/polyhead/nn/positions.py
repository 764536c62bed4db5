"""Rotary and sinusoidal positions."""

import math
import numbers

import torch
from torch import Tensor, nn

from polyhead.nn.shapes import check_shape
from polyhead.validate import positive


class RotaryEmbedding(nn.Module):
    """Rotary positions (Su et al., 2021): turns a head's i-th pair of features by the angle
    `position * base ** (-2 * i / dim)`, so that scores depend on distances alone.

    Angles are worked out in float64 by each call. There is no table to outgrow, and none for
    `.to(torch.bfloat16)` to round.

    Args:
        dim: How many of a head's features turn. If the head has more, the rest pass unchanged.
        interleaved: Pairs features 2i and 2i + 1, as GPT-J does. Otherwise i and i + dim / 2, as Llama and
            GPT-NeoX do.
    """

    def __init__(self, dim: int, base: float = 10_000.0, *, interleaved: bool = False) -> None:
        super().__init__()
        _check_spectrum(dim, base)
        self.dim, self.base, self.interleaved = dim, base, interleaved

    def frequencies(self, device: torch.device) -> Tensor:
        """Each pair's radians a position, in float64. Override it to stretch a trained context."""
        return _frequencies(self.dim, self.base, device)

    def forward(self, q: Tensor, k: Tensor, positions: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """q and k, both (batch, heads, length, head_dim), turned to their `positions`: (length,) or
        (batch, length), by default 0, 1, 2 and so on."""
        check_shape("q", q, {"batch": None, "heads": None, "length": None, "head_dim": None})
        batch, _, length, size = q.shape
        check_shape("k", k, {"batch": batch, "kv_heads": None, "length": length, "head_dim": size})
        if size < self.dim:
            raise ValueError(f"q has head size {size}, expected at least the {self.dim} features that turn")
        if positions is None:
            positions = torch.arange(length, device=q.device)
        rows = [{"batch": count, "length": length} for count in (batch, 1)]
        check_shape("positions", positions, {"length": length}, *rows)

        positions = _in_float64(positions)
        angles = (positions.unsqueeze(-1) * self.frequencies(positions.device)).unsqueeze(-3)
        wide = torch.promote_types(q.dtype, torch.float32)
        cos, sin = angles.cos().to(q.device, wide), angles.sin().to(q.device, wide)
        return self._turned(q, cos, sin), self._turned(k, cos, sin)

    def _turned(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        whole = x.shape[-1] == self.dim
        pairs, axis = ((self.dim // 2, 2), -1) if self.interleaved else ((2, self.dim // 2), -2)
        a, b = (x if whole else x[..., : self.dim]).unflatten(-1, pairs).to(cos.dtype).unbind(axis)
        turned = torch.stack([a * cos - b * sin, a * sin + b * cos], dim=axis).flatten(-2).to(x.dtype)
        return turned if whole else torch.cat([turned, x[..., self.dim :]], dim=-1)

    def extra_repr(self) -> str:
        return f"{self.dim}, base={self.base}, interleaved={self.interleaved}"


def sinusoidal_positions(
    positions: int | Tensor,
    dim: int,
    base: float = 10_000.0,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The encoding of Vaswani et al. (2017), to be added to embeddings: features 2i and 2i + 1 are the sine
    and cosine of `position * base ** (-2 * i / dim)`.

    `positions` is a tensor of any shape, or a count n for 0 to n - 1. The result has one more axis, `dim`.
    """
    _check_spectrum(dim, base)
    if dtype is not None and not dtype.is_floating_point:
        raise TypeError(f"dtype is {dtype}, expected a float")
    if not isinstance(positions, Tensor):
        positions = torch.arange(positive("positions", positions, least=0), device=device)
    exact = _in_float64(positions)
    angles = exact.unsqueeze(-1) * _frequencies(dim, base, exact.device)
    table = torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)
    return table.to(positions.device if device is None else device, dtype or torch.get_default_dtype())


def _check_spectrum(dim: int, base: float) -> None:
    if positive("dim", dim) % 2:
        raise ValueError(f"dim is {dim}, expected an even number: features come in pairs")
    if not isinstance(base, (float, int, numbers.Real)) or not 0 < base < math.inf:
        raise ValueError(f"base is {base!r}, expected a positive number")


def _frequencies(dim: int, base: float, device: torch.device) -> Tensor:
    return base ** (torch.arange(0, dim, 2, device=device, dtype=torch.float64) / -dim)


def _in_float64(positions: Tensor) -> Tensor:
    if positions.dtype in (torch.bool, torch.bfloat16, torch.float16) or positions.is_complex():
        raise TypeError(f"positions has dtype {positions.dtype}, expected integers, float32 or float64")
    return (positions.cpu() if positions.device.type == "mps" else positions).double()  # MPS has no float64.
