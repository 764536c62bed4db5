"""Compiles and starts kernels.

Triton's own launcher would compile anew whenever an integer became 1 or a multiple of 16. Here the types of
the arguments follow from the `Spec` alone, so a kernel is found by one look-up.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.tools.tensor_descriptor import TensorDescriptor

from polyhead.cache.rows import ALIGNMENT
from polyhead.cuda.kernels.arguments import Aligned, View, Wide
from polyhead.cuda.kernels.language import INTERPRETED
from polyhead.cuda.spec import Spec

_ELEMENTS = {
    **{getattr(torch, f"int{bits}"): f"i{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"float{bits}"): f"fp{bits}" for bits in (16, 32, 64)},
    torch.bfloat16: "bf16",
    torch.uint8: "u8",
    torch.bool: "u1",
}
_compiled: dict[tuple[str, Spec, int | None], Any] = {}


def _rebuilt(group: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    return type(group)(*items) if hasattr(group, "_fields") else tuple(items)


def _type_of(x: Any, wide: bool = False) -> Any:
    if isinstance(x, tuple):
        return _rebuilt(x, [_type_of(item, wide or isinstance(x, (Wide, View))) for item in x])
    if isinstance(x, Tensor):
        return f"*{_ELEMENTS[x.dtype]}"
    if isinstance(x, TensorDescriptor):
        return f"tensordesc<{_ELEMENTS[x.base.dtype]}{list(x.block_shape)}>"
    return "fp32" if isinstance(x, float) else "i64" if wide else "i32"


def _divisors(group: tuple[Any, ...], path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], int]]:
    for index, x in enumerate(group):
        if isinstance(x, tuple):
            yield from _divisors(x, (*path, index))
        elif isinstance(group, (Aligned, View)):
            yield (*path, index), 16 if isinstance(x, Tensor) else ALIGNMENT


def build(kernel: Any, args: tuple[Any, ...], spec: Spec, warps: int) -> Any:
    """Compile for the spec's card, which need not be present. A card with less shared memory than the table
    expects gets a shorter pipeline."""
    signature = dict(zip(kernel.arg_names, (*_type_of(args), "constexpr"), strict=True))
    hints = {path: [["tt.divisibility", divisor]] for path, divisor in _divisors(args)}
    source, card = ASTSource(kernel, signature, {"spec": spec}, hints), spec.key.card
    for stages in range(spec.stages, 0, -1):
        # Without fused multiply-adds of the compiler's choosing, both passes get the same scores. Without
        # `maxnreg`, the assembler may give a kernel 32 registers and spill the rest.
        options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": False, "maxnreg": 255}
        compiled = triton.compile(source, target=GPUTarget("cuda", card.capability, 32), options=options)
        if compiled.metadata.shared <= card.shared_memory:
            return compiled
    raise RuntimeError(
        f"head sizes {spec.dim} and {spec.v_dim} in {spec.key.dtype} need "
        f"{compiled.metadata.shared} bytes of shared memory, but this card has {card.shared_memory}"
    )


def _interpret(kernel: Any, programs: int, args: tuple[Any, ...], spec: Spec) -> None:
    import numpy as np

    from polyhead.cuda.kernels.emulation import scalar

    def typed(x: Any, kind: Any) -> Any:
        if isinstance(x, tuple):
            return _rebuilt(x, [typed(*pair) for pair in zip(x, kind, strict=True)])
        if isinstance(x, (int, float)):
            return scalar(x, kind)
        return x.detach() if isinstance(x, Tensor) else x

    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN")
        kernel[(programs,)](*typed(args, _type_of(args)), spec)


def run(kernel: Any, programs: int, args: tuple[Any, ...], spec: Spec, warps: int | None = None) -> None:
    """Start `kernel` on the current device and stream."""
    if INTERPRETED:
        return _interpret(kernel, programs, args, spec)
    key = (kernel.__name__, spec, torch.cuda.current_device())
    if key not in _compiled:
        _compiled[key] = build(kernel, args, spec, warps or spec.warps)
    _compiled[key][programs, 1, 1](*args, spec)
