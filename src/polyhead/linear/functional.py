"""The public function: check, choose a back end, run."""

import warnings

import torch
from torch import Tensor

from polyhead import dispatch, modes, validate
from polyhead.fallback import FallbackWarning
from polyhead.linear import chunked, fused, handover
from polyhead.linear.inputs import checked


def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    log_decay: Tensor | None = None,
    beta: Tensor | None = None,
    normalize: bool = False,
    scale: float | None = None,
    state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Causal linear attention (Katharopoulos et al., 2020), gated or with the delta rule (Schlag et al.,
    2021) or both. For each token in turn, with a state S of shape (dim, v_dim):

        S = exp(log_decay) * S
        S = S + outer(k, v)                       # Or, with beta: S + outer(k, beta * (v - k @ S))
        out = scale * q @ S

    No feature map is applied to q and k; `polyhead.linear` has some.

    Args:
        q: (batch, heads, length, dim).
        k: (batch, kv_heads, length, dim). `kv_heads` divides `heads`, and a group's heads read one state.
        v: (batch, kv_heads, length, v_dim). Or q and k have equally many heads and v a multiple of that,
            as in Qwen3-Next; then v's heads count as both `heads` and `kv_heads`.
        log_decay: (batch, kv_heads, length), or 1 for any of them. 0 keeps the state and -inf clears it.
        beta: Shaped likewise: how much of what k looks up is replaced. The state stays bounded if
            `beta * |k|**2` is from 0 to 2, so keys usually have unit length.
        normalize: Divides each output by the sum of its weights, or gives zeros if that is 0 or about to
            underflow. The state then has one more column, the decayed sum of the keys. Not with `beta`.
        scale: By default `dim ** -0.5`.
        state: What the call on the tokens before these gave. By default zeros. It is not changed.

    Returns:
        The output, (batch, heads, length, v_dim), and the state after the last token, (batch, kv_heads,
        dim, v_dim), which is float32 or float64. Both are differentiable.
    """
    if modes.any_autocast():
        q, k, v = modes.autocast(q), modes.autocast(k), modes.autocast(v)
    inputs = checked(q, k, v, log_decay, beta, state, normalize)
    scale = max(q.shape[3], 1) ** -0.5 if scale is None else validate.scale(scale)
    reason = None
    plain = q.dtype is torch.float64 or modes.transformed() or modes.forward_mode()
    if not plain and inputs.q.numel() and inputs.v.numel():
        if _for_gpu(q) and handover.suits(inputs, normalize):
            if (reason := handover.lacking(inputs.training)) is None:
                return handover.attend(inputs, scale)
        elif q.is_cpu and (reason := dispatch.unsupported("polyhead.cpu", q.device)) is None:
            return fused.attend(inputs, scale, normalize)
    if reason is not None and not torch.compiler.is_compiling():
        warnings.warn(f"linear attention runs in plain PyTorch: {reason}", FallbackWarning, stacklevel=2)
    return chunked.attend(inputs, scale, normalize)


def _for_gpu(q: Tensor) -> bool:
    return q.is_cuda and torch.version.hip is None
