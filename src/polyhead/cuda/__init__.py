"""Fused Triton kernels for NVIDIA cards. Triton is imported by the first call that needs it."""

import functools
import importlib.util
from typing import Any

import torch
from torch import Tensor

from polyhead.cuda import faults, handover, hardware, tiles
from polyhead.graph import plain
from polyhead.graph.program import Program

_INSTALL = "pip install 'triton>=3.6'"


@functools.cache
def refusal(device: torch.device) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return f"the CUDA kernels need triton: {_INSTALL}"
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
        return f"the CUDA kernels need triton 3.6 or newer, found {triton.__version__}: {_INSTALL}"
    if torch.version.hip is not None:
        return "there are no kernels for AMD cards"
    if (capability := hardware.card(device).capability) < 80:
        return f"the CUDA kernels need Ampere (sm_80) or newer, found sm_{capability}"
    return None


def stats_width(v: Tensor) -> int:
    return 2


def describe(q: Tensor, k: Tensor, v: Tensor, program: Program) -> tuple[str, str, tuple[int, int]]:
    program = plain.simplified(program, k.shape[2])
    card, kernel = hardware.card(q.device), tiles.forward_kernel(q, k)
    sizes = tiles.choose(kernel, card, q.dtype, max(q.shape[3], v.shape[3]), program.graph)
    if route := handover.route(q, k, v, program):
        call = "causal" if route.causal else "dense"
        return (
            route.kernel,
            f"a plain {call} call goes to PyTorch's kernel, whose tiles may differ",
            sizes[:2],
        )
    where = f"sm_{card.capability}" if q.is_cuda else "Triton's interpreter"
    if kernel == "prefill":
        return (
            "cuda",
            f"the prefill kernel on {where}{', on a persistent grid' * sizes.persistent}",
            sizes[:2],
        )
    return (
        "cuda",
        f"the decoding kernel on {where}, with a group's heads packed and the keys split",
        sizes[:2],
    )


def forward(
    q: Tensor, k: Any, v: Any, program: Program, out: Tensor, lse: Tensor | None, stats: Tensor | None
) -> None:
    program = plain.simplified(program, k.shape[2])
    if route := handover.route(q, k, v, program):
        return handover.forward(route, q, k, v, program.scale, out, lse, stats)
    from polyhead.cuda import attend

    with torch.cuda.device(q.get_device()):
        attend.forward(q, k, v, program, out, lse, stats)


def backward(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    stats: Tensor,
    program: Program,
    slots: tuple[int, ...],
) -> list[Tensor]:
    program = plain.simplified(program, k.shape[2])
    if handover.takes_backward(grad_lse) and (route := handover.route(q, k, v, program)):
        return handover.backward(route, grad_out, q, k, v, out, stats, program.scale)
    from polyhead.cuda import gradients

    with torch.cuda.device(q.get_device()):
        return gradients.backward(grad_out, grad_lse, q, k, v, out, stats, program, slots)


def synchronize() -> None:
    """Wait for the current card, and raise if a mask or score function has indexed outside a tensor or
    divided an integer by zero there. Calls do not wait, so otherwise a later one raises."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    faults.check()
