"""The ways to compute a case on the card: ours, SDPA's back ends and compiled FlexAttention."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import polyhead as ph
from polyhead.bench import variants
from polyhead.bench.case import Case

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
Step = Callable[[], list[Tensor]]
_SDPA = {
    "sdpa cudnn": SDPBackend.CUDNN_ATTENTION,
    "sdpa flash": SDPBackend.FLASH_ATTENTION,
    "sdpa efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def inputs(case: Case, device: torch.device) -> list[Tensor]:
    """q, k, v and the gradient of the output."""
    torch.manual_seed(0)
    q_shape = (case.batch, case.heads, case.queries, case.dim)
    kv_shape = (case.batch, case.kv_heads, case.keys, case.dim)
    shapes = (q_shape, kv_shape, kv_shape, q_shape)
    return [torch.randn(x, device=device, dtype=torch.bfloat16, requires_grad=case.train) for x in shapes]


def step(attend: Attend, tensors: list[Tensor], only: SDPBackend | None = None) -> Step:
    """The output and, in training, the gradients. `only` is the one back end that SDPA may use meanwhile."""
    *leaves, grad_out = tensors

    def run() -> list[Tensor]:
        out = attend(*leaves)
        return [out, *torch.autograd.grad(out, leaves, grad_out.detach())] if out.requires_grad else [out]

    def restricted() -> list[Tensor]:
        with sdpa_kernel(only):
            return run()

    return run if only is None else restricted


def ours(case: Case, tensors: list[Tensor], hand_over: bool = True) -> Step:
    with tensors[0].device:
        mask, score_mod = variants.built_in(case)
    attend = functools.partial(ph.attention, mask=mask, score_mod=score_mod)
    return step(attend, tensors, None if hand_over else SDPBackend.MATH)


def _sdpa(case: Case, tensors: list[Tensor], only: SDPBackend | None) -> Step:
    options: dict[str, Any] = {"enable_gqa": case.group > 1, "is_causal": case.causal and not case.decoding}
    if case.decoding and case.queries > 1 and only is SDPBackend.CUDNN_ATTENTION:
        everything = tensors[0].new_ones(case.queries, case.keys, dtype=torch.bool)
        options["attn_mask"] = everything.tril(case.keys - case.queries)
    elif case.decoding and case.queries > 1:
        options["attn_mask"] = causal_lower_right(case.queries, case.keys)
    return step(functools.partial(F.scaled_dot_product_attention, **options), tensors, only)


def _flex(case: Case, tensors: list[Tensor]) -> dict[str, Step]:
    with tensors[0].device:
        mask, score_mod = variants.plain(case)
    torch.compiler.reset()  # Or a few cases would use up the limit on recompiling.
    compiled, make_blocks = (torch.compile(f, dynamic=False) for f in (flex_attention, create_block_mask))

    def blocks() -> Any:
        return mask and make_blocks(mask, None, None, case.queries, case.keys, device=tensors[0].device)

    def attend(get_blocks: Callable[[], Any], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return compiled(q, k, v, score_mod=score_mod, block_mask=get_blocks(), enable_gqa=case.group > 1)

    ready = {"flex, mask ready": step(functools.partial(attend, functools.cache(blocks)), tensors)}
    return ready if case.decoding else {"flex": step(functools.partial(attend, blocks), tensors), **ready}


def everyone(case: Case, tensors: list[Tensor]) -> dict[str, Step]:
    found = {"polyhead": ours(case, tensors)}
    if case.variant is None:
        found["sdpa"] = _sdpa(case, tensors, None)
        found |= {name: _sdpa(case, tensors, backend) for name, backend in _SDPA.items()}
    if case.variant is not None or case.decoding:
        return found | _flex(case, tensors)
    return found | {"polyhead, own kernels": ours(case, tensors, hand_over=False)}
