"""Self-attention whose weights depend on positions alone."""

from typing import Any

import torch
from torch import Tensor, nn

from polyhead import maps, masks, validate
from polyhead.functional import attention
from polyhead.masks import MaskLike, both
from polyhead.nn.lengths import Lengths, checked_lengths
from polyhead.nn.shapes import check_shape, merge_heads, split_heads
from polyhead.nn.shielding import known_finite, projected
from polyhead.reference import widened

_FIRST_STD = 0.01  # Of the scores, so that a new layer is close to an average.


class PositionalAttention(nn.Module):
    """`softmax(R / sqrt(dim / heads)) @ value(x)`, where R is a learned matrix, (max_length, max_length).

    Luo, He, Zhang and Xu (2024), "Learning Positional Attention for Sequential Recommendation",
    arXiv 2407.02793. As there, no projection follows. A shorter input uses the top left corner of R.

    Args:
        heads: Each has an R of its own, and its share of the values' features.
        rank: Without it, R is the parameter `scores` (PARec). With it, R is `left @ right.mT`, each of which
            is (max_length, rank) for a head (FPARec), and memory is linear in the length.
        bias: Whether the projection `value` has a bias.
        dropout: The probability of dropping a weight, in training only.
    """

    def __init__(
        self,
        dim: int,
        max_length: int,
        heads: int = 1,
        *,
        rank: int | None = None,
        bias: bool = True,
        dropout: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.heads = validate.positive("dim", dim), validate.positive("heads", heads)
        self.head_dim, self.max_length = self.dim // self.heads, validate.positive("max_length", max_length)
        self.rank = None if rank is None else validate.positive("rank", rank)
        if dim % heads:
            raise ValueError(f"dim is {dim}, expected a multiple of heads = {heads}")
        for name, size in (("dim // heads", self.head_dim), ("rank", self.rank or 0)):
            if size > validate.MAX_HEAD_SIZE:
                raise ValueError(f"{name} is {size}, expected at most {validate.MAX_HEAD_SIZE}")
        self.dropout = validate.dropout(dropout)

        like: dict[str, Any] = {"device": device, "dtype": dtype}
        self.value = nn.Linear(dim, dim, bias, **like)
        if rank is None:
            self.scores = nn.Parameter(torch.empty(heads, max_length, max_length, **like))
        else:
            self.left = nn.Parameter(torch.empty(heads, max_length, rank, **like))
            self.right = nn.Parameter(torch.empty(heads, max_length, rank, **like))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for table in self.parameters(recurse=False):
            nn.init.normal_(
                table, std=_FIRST_STD if self.rank is None else (_FIRST_STD**2 / self.rank) ** 0.25
            )

    def forward(self, x: Tensor, *, mask: "MaskLike | None" = None, lengths: Lengths = None) -> Tensor:
        """(batch, length, dim) in and out. `mask` and `lengths` are those of `Attention`: no mask is implied,
        and the paper's is `masks.causal()`."""
        q, k, options = self._call(x, mask, lengths)
        finite = options["mask"] is None or known_finite(x)
        (v,) = split_heads(projected(self.value, x, finite), self.head_dim, self.heads)
        dropout = self.dropout if self.training else 0.0
        return merge_heads(attention(q, k, v, dropout=dropout, **options))

    def weights(self, x: Tensor, *, mask: "MaskLike | None" = None, lengths: Lengths = None) -> Tensor:
        """(batch, heads, length, length), before dropout. Of `x`, only the shape matters."""
        q, k, options = self._call(x, mask, lengths)
        return maps.weights(q, k, **options)

    def _call(self, x: Tensor, mask: Any, lengths: Lengths) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """The arguments for which `attention` has this layer's weights."""
        check_shape("x", x, {"batch": None, "length": None, "dim": self.dim})
        batch, length, _ = x.shape
        if length > self.max_length:
            raise ValueError(f"x has {length} tokens, expected at most max_length = {self.max_length}")
        if lengths is not None:
            mask = both(masks.padding(checked_lengths(lengths, batch, length)), mask)
        scale = self.head_dim**-0.5
        if self.rank is None:
            zeros = x.new_zeros(()).expand(batch, self.heads, length, 1)
            return zeros, zeros, {"mask": mask, "bias": widened(self.scores[:, :length, :length]) * scale}
        q, k = (factor[:, :length].expand(batch, -1, -1, -1) for factor in (self.left, self.right))
        return q, k, {"mask": mask, "scale": scale}

    def extra_repr(self) -> str:
        return f"max_length={self.max_length}, heads={self.heads}, rank={self.rank}, dropout={self.dropout}"
