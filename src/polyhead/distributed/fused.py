"""A block on the fused kernels.

Their backward pass takes the softmax statistics that their forward pass wrote. Given those of all the keys
instead, it finds a block's share of the gradients. This module alone knows each back end's form of them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from polyhead import dispatch, operators
from polyhead.cache.stored import Stored
from polyhead.distributed.partial import Partial, finite, inverse
from polyhead.graph.program import Program
from polyhead.strides import dense_rows, new_output


def _on_cpu_kernels(q: Tensor) -> bool:
    return dispatch.BACKENDS[q.device.type] == "polyhead.cpu"


def takes_statistics(q: Tensor, v: Tensor) -> bool:
    """For very few queries, the CPU's backward pass works its statistics out anew from the keys at hand."""
    if not _on_cpu_kernels(q):
        return True
    from polyhead.cpu.schedule import Sizes

    return Sizes.of(q.shape, v.shape).layout != "decode"


def _unit(program: Program) -> float:
    """What turns a kernel's peak into a logit."""
    return program.scale if program.graph.score is None else 1.0


def _remainder(stats: Tensor, out: Tensor) -> Tensor:
    """Where the CPU's kernels keep what rounding took from a 16-bit output."""
    return stats[..., 2:].view(out.dtype)[..., : out.shape[3]]


def forward(q: Tensor, k: Any, v: Any, program: Program) -> Partial:
    if isinstance(k, Stored):
        backend, q = dispatch.backend(q), dense_rows(q)
        out = new_output(q, v)
        stats = q.new_empty((*q.shape[:3], backend.stats_width(v)), dtype=torch.float32)
        backend.forward(q, k, v, program, out, None, stats)
    else:
        out, _, stats = operators.forward(q, k, v, program)
    peak, second = stats[..., 0].double() * _unit(program), stats[..., 1].double()
    if not _on_cpu_kernels(q):
        return Partial.of(out.float(), peak, second.exp())
    wide = out if out.dtype == torch.float32 else out.float().add_(_remainder(stats, out))
    return Partial.of(wide, peak, inverse(second))


def statistics(whole: Partial, out: Tensor, program: Program) -> Tensor:
    """What `backward` needs beside `out`, which is `whole.out` in the dtype of q."""
    stats = whole.out.new_zeros((*out.shape[:3], dispatch.backend(out).stats_width(out)))
    stats[..., 0] = finite(whole.peak) / _unit(program)
    stats[..., 1] = inverse(whole.total) if _on_cpu_kernels(out) else whole.total.log()
    if _on_cpu_kernels(out) and out.dtype != torch.float32:
        _remainder(stats, out).copy_(whole.out - out)
    return stats


def backward(
    grads: tuple[Tensor, Tensor | None],
    inputs: Sequence[Tensor],
    out: Tensor,
    stats: Tensor,
    program: Program,
    slots: Sequence[int],
) -> Sequence[Tensor]:
    """From the gradients of the output and log-sum-exp, those of q, k, v and the tensors in `slots`."""
    return operators.backward((*grads, *inputs, out, stats), program, slots)
