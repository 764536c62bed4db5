"""The part of a transformer block that works on each token alone."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from polyhead import validate


class FeedForward(nn.Module):
    """`down(activation(up(x)))`, through `hidden_dim` features: by default four times `dim`.

    With `gated`, it is `down(activation(gate(x)) * up(x))` (Shazeer, 2020); `F.silu` makes that SwiGLU.
    `dropout` applies to the hidden features, in training only.
    """

    def __init__(
        self,
        dim: int,
        hidden_dim: int | None = None,
        *,
        activation: Callable[[Tensor], Tensor] = F.gelu,
        gated: bool = False,
        bias: bool = True,
        dropout: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        dim = validate.positive("dim", dim)
        hidden_dim = 4 * dim if hidden_dim is None else validate.positive("hidden_dim", hidden_dim)
        if not callable(activation) or isinstance(activation, type):
            raise TypeError(f"activation is {activation!r}, expected a function or a module, such as F.relu")
        options: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        self.up = nn.Linear(dim, hidden_dim, **options)
        self.gate = nn.Linear(dim, hidden_dim, **options) if gated else None
        self.activation = activation
        self.dropout = nn.Dropout(validate.dropout(dropout))
        self.down = nn.Linear(hidden_dim, dim, **options)

    def forward(self, x: Tensor) -> Tensor:
        up = self.up(x)
        hidden = self.activation(up) if self.gate is None else self.activation(self.gate(x)) * up
        return self.down(self.dropout(hidden))
