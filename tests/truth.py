"""Independent truth for the tests, and the project's one accuracy rule."""

import math

import torch

FUSED_DTYPES = [torch.float32, torch.bfloat16, torch.float16]
_FLOOR = 4  # Units of rounding.


def formula(q, k, v, *, seen=None, bias=None, score_mod=None, scale=None, sinks=None, kept=None, q_offset=0):
    """Attention and its log-sum-exp as the textbook writes them, in the dtype of q. It shares no code with
    the product. `seen` is a boolean tensor; `kept` multiplies the weights, as dropout does."""
    batch, heads, queries, dim = q.shape
    k, v = (x.repeat_interleave(heads // x.shape[1], dim=1) for x in (k, v))
    scores = q @ k.mT * (dim**-0.5 if scale is None else scale)
    if score_mod is not None:
        changed = score_mod(scores, *grid(batch, heads, queries, k.shape[2], q_offset, q.device))
        scores = changed.to(q.dtype).expand(scores.shape)
    if bias is not None:
        scores = scores + bias.to(q.dtype)
    if seen is not None:
        scores = scores.where(seen, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(q.dtype).view(-1, 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
    blind = (scores == -math.inf).all(dim=-1, keepdim=True)
    scores = scores.masked_fill(blind, 0)
    weights = scores.softmax(dim=-1).masked_fill(blind, 0)[..., : k.shape[2]]
    if kept is not None:
        weights = weights * kept.to(q.dtype)
    # Beside a peak as large as finfo.min, the gradient of PyTorch's logsumexp is wrong.
    peak = scores.detach().amax(dim=-1, keepdim=True) if scores.shape[-1] else 0
    lse = (scores - peak).logsumexp(dim=-1, keepdim=True) + peak
    return weights @ v, lse.masked_fill(blind, -math.inf)[..., 0]


def grid(batch, heads, queries, keys, q_offset=0, device="cpu"):
    """The four index arguments of a mask function, broadcast against each other."""
    b, h, i, j = (
        torch.arange(size, device=device).view([-1 if dim == axis else 1 for dim in range(4)])
        for axis, size in enumerate((batch, heads, queries, keys))
    )
    return b, h, i + torch.as_tensor(q_offset, device=device).view(-1, 1, 1, 1), j


def assert_accurate(got, exact, plain, *, gradient=False, what="result"):
    """The accuracy rule. Against `exact`, computed in float64, the largest error of `got` is at most twice
    (for a gradient, three times) that of `plain`, PyTorch's own result in the working dtype, plus a few
    units of rounding. Inputs are of order one, so a unit is taken at one or at the largest exact value."""
    assert got.shape == exact.shape, f"{what}: shape {tuple(got.shape)}, expected {tuple(exact.shape)}"
    unit = torch.finfo(plain.dtype).eps / 2
    got, exact, plain = (x.detach().double().cpu() for x in (got, exact, plain))
    finite = exact.isfinite()
    torch.testing.assert_close(got[~finite], exact[~finite], rtol=0, atol=0, equal_nan=True, msg=what)
    if not finite.any():
        return
    error = (got - exact)[finite].abs().max()
    plain_error = (plain - exact)[finite].abs().nan_to_num(0, 0).max()
    allowed = (3 if gradient else 2) * plain_error + _FLOOR * unit * exact[finite].abs().max().clamp(min=1)
    assert error <= allowed, (
        f"{what}: error {error:.3g}, allowed {allowed:.3g} (plain formula {plain_error:.3g})"
    )
