"""Linear attention as a layer: projections and gates around `polyhead.linear_attention`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from polyhead.linear import elu_plus_one, linear_attention
from polyhead.nn.lengths import padding_of
from polyhead.nn.shapes import check_shape, head_sizes, merge_heads, split_heads
from polyhead.reference import widened

_MEMORY = 3.0, 7.0  # Logits of the heads' first decays, which fade by 1/e over about 20 to 1,100 tokens.
_EPSILON = 1e-6


class LinearAttention(nn.Module):
    """Causal linear attention on (batch, length, dim) tensors, with a state of constant size.

    By default it is that of Katharopoulos et al. (2020): the mean of the values so far, weighted by
    `feature_map(q) @ feature_map(k)`. One projection, `qkv`, has Q's heads, then K's, then V's as its rows.

    Args:
        kv_heads: Divides `heads`. Each has a state, and its own gates.
        head_dim: By default `dim // heads`.
        decay: Multiplies the state by `sigmoid(to_decay(x))` at each token.
        delta: Writes by the delta rule (Schlag et al., 2021) with `beta = sigmoid(to_beta(x))`, after
            scaling the features of q and k to unit length. With `decay` it is the gated delta rule.
        normalize: Whether a head's output is divided by the sum of its weights, which needs features that
            are never negative. If not, it goes through an RMS norm. By default true without `delta`.
        feature_map: Applied to the heads of q and k. By default `elu_plus_one` with `normalize`, else SiLU.
        bias: Whether `qkv` and `out` have biases.
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        kv_heads: int | None = None,
        *,
        head_dim: int | None = None,
        decay: bool = False,
        delta: bool = False,
        normalize: bool | None = None,
        feature_map: Callable[[Tensor], Tensor] | None = None,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.heads, self.kv_heads, self.head_dim = head_sizes(dim, heads, kv_heads, head_dim)
        self.normalize = not delta if normalize is None else normalize
        if delta and self.normalize:
            raise ValueError("normalize is given with delta, expected one of them")
        if feature_map is not None and (not callable(feature_map) or isinstance(feature_map, type)):
            raise TypeError(f"feature_map is {feature_map!r}, expected a module or a function")
        default: Callable[[Tensor], Tensor] = elu_plus_one if self.normalize else F.silu
        self.feature_map = default if feature_map is None else feature_map

        like: dict[str, Any] = {"device": device, "dtype": dtype}
        self.qkv = nn.Linear(dim, (self.heads + 2 * self.kv_heads) * self.head_dim, bias, **like)
        self.to_decay = _Decay(dim, self.kv_heads, **like) if decay else None
        self.to_beta = nn.Linear(dim, self.kv_heads, **like) if delta else None
        self.norm = None if self.normalize else nn.RMSNorm(self.head_dim, _EPSILON, **like)
        self.out = nn.Linear(self.heads * self.head_dim, dim, bias, **like)

    def forward(
        self, x: Tensor, state: Tensor | None = None, *, lengths: Tensor | Sequence[int] | None = None
    ) -> tuple[Tensor, Tensor]:
        """The output, (batch, length, dim), and the state to pass with the next tokens.

        Args:
            lengths: In a batch that is padded on the right, each row's number of real tokens. Padding
                leaves the state as it is.
        """
        check_shape("x", x, {"batch": None, "length": None, "dim": self.dim})
        real = padding_of(x, lengths)[1]  # (batch, 1, length)
        x = x if real is None else x.where(real.mT, 0)
        q, k, v = split_heads(self.qkv(x), self.head_dim, self.heads, self.kv_heads, self.kv_heads)
        q, k = self._features(q), self._features(k)
        log_decay = None if self.to_decay is None else F.logsigmoid(widened(self.to_decay(x))).mT
        beta = None if self.to_beta is None else widened(self.to_beta(x)).sigmoid().mT
        if real is not None:
            k = k.where(real.unsqueeze(-1), 0)
            log_decay = None if log_decay is None else log_decay.where(real, 0)
        out, state = linear_attention(
            q, k, v, log_decay=log_decay, beta=beta, normalize=self.normalize, scale=1.0, state=state
        )
        if self.norm is not None:
            out = self.norm(out.to(self.norm.weight.dtype))
        return self.out(merge_heads(out)), state

    def _features(self, heads: Tensor) -> Tensor:
        features = self.feature_map(heads)
        if self.to_beta is not None:
            wide = widened(features)
            features = wide * (wide.square().sum(dim=-1, keepdim=True) + _EPSILON).rsqrt()
        return features.to(heads.dtype)

    def extra_repr(self) -> str:
        sizes = f"heads={self.heads}, kv_heads={self.kv_heads}, head_dim={self.head_dim}"
        return f"{sizes}, normalize={self.normalize}"


class _Decay(nn.Linear):
    """Starts each head with a memory of another length. A bias near 0 would halve the state at each token."""

    def reset_parameters(self) -> None:
        super().reset_parameters()
        with torch.no_grad():
            self.bias.copy_(torch.linspace(*_MEMORY, self.out_features))
