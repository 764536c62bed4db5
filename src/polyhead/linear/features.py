"""Feature maps for q and k. They are never negative, so linear attention's weights can be normalized."""

import math

import torch
from torch import Tensor, nn

from polyhead import modes, validate
from polyhead.reference import widened


def elu_plus_one(x: Tensor) -> Tensor:
    """`elu(x) + 1` (Katharopoulos et al., 2020), without rounding small features to zero."""
    return x.relu() + x.masked_fill(x > 0, 0).exp()  # A clamp's gradient at 0 depends on PyTorch's release.


def dpfp(x: Tensor, nu: int = 1) -> Tensor:
    """The deterministic parameter-free projection (Schlag et al., 2021): `2 * dim * nu` sparse features.

    With `r = relu([x, -x])`, they are the products of r with itself rolled by 1 to `nu` places.
    """
    if validate.positive("nu", nu) >= 2 * x.shape[-1]:
        raise ValueError(f"nu is {nu}, expected less than twice the head size, {2 * x.shape[-1]}")
    halves = torch.cat([x, -x], dim=-1).relu()
    return torch.cat([halves * halves.roll(shift, dims=-1) for shift in range(1, nu + 1)], dim=-1)


class RandomFeatures(nn.Module):
    """Performer's positive orthogonal random features (Choromanski et al., 2021).

    With `y = x * sqrt(scale)` they are `exp(projection @ y - |y|**2 / 2) / sqrt(features)`, so that the dot
    product of two is an unbiased estimate of softmax's weight, `exp(scale * q @ k)`. Nothing is shifted by
    a maximum over the tokens, which would differ between the calls that share a state.

    Args:
        scale: By default `dim ** -0.5`.
    """

    projection: Tensor

    def __init__(
        self,
        dim: int,
        features: int,
        *,
        scale: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.features = validate.positive("dim", dim), validate.positive("features", features)
        self.scale = dim**-0.5 if scale is None else validate.scale(scale)
        if self.scale < 0:
            raise ValueError(f"scale is {scale}, expected at least 0")
        self.register_buffer("projection", torch.empty(features, dim, device=device, dtype=dtype))
        self.redraw()

    def redraw(self) -> None:
        """Draws a new projection: normal rows, orthogonal in blocks of `dim`. Older states no longer fit."""
        blocks, triangles = torch.linalg.qr(torch.randn(-(-self.features // self.dim), self.dim, self.dim))
        blocks = blocks * triangles.diagonal(dim1=1, dim2=2).sign().unsqueeze(1)  # QR's own signs are biased.
        lengths = torch.randn(self.features, self.dim).norm(dim=1, keepdim=True)
        self.projection = (blocks.flatten(0, 1)[: self.features] * lengths).to(self.projection)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != (self.dim,):
            raise ValueError(f"x has shape {tuple(x.shape)}, expected a last dimension of {self.dim}")
        y = widened(x) * self.scale**0.5
        with modes.without_autocast(x):  # The exponential would magnify its rounding.
            logs = y @ self.projection.to(y.dtype).T - y.square().sum(dim=-1, keepdim=True) / 2
        return (logs - math.log(self.features) / 2).exp().to(x.dtype)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, features={self.features}"
