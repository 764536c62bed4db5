"""`intrinsics` for Triton's interpreter, computed by PyTorch on the interpreter's arrays."""

import dataclasses
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle, interpreter_builder

from polyhead.graph.nodes import FLOAT_FUNCTIONS

_DTYPES = {tl.float32: torch.float32, tl.float16: torch.float16, tl.bfloat16: torch.bfloat16}


def _splat(block: tl.block_type, x: TensorHandle) -> TensorHandle:
    """The interpreter's own gives a comparison's result the type of its operands, which no load takes."""
    return TensorHandle(np.full(block.shape, x.data.ravel()[0]), x.dtype.scalar)


interpreter_builder.create_splat = _splat
# Its checks for overflow take a quarter of the time, and are dropped unless it is debugging.
interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)

if triton.__version__.startswith("3.6."):
    _patch_tensor = interpreter._patch_lang_tensor

    def _patch_index(tensor: Any, scope: Any) -> None:
        """That release reads a loop's bounds as `int(array)`, which NumPy refuses from 2.4 on."""
        _patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda x: int(x.handle.data.item()))

    interpreter._patch_lang_tensor = _patch_index


def inline(function: Callable[..., Any]) -> Any:
    """Skips the interpreter's wrapper, which would patch the whole language anew at each call."""
    rewritten = functools.cache(triton.jit(function).rewrite)
    return functools.wraps(function)(lambda *args: rewritten()(*args))


def scalar(value: float, kind: str) -> tl.tensor:
    """A kernel's argument with the type that it has on the card."""
    dtype, stored = {"i32": (tl.int32, "i4"), "i64": (tl.int64, "i8"), "fp32": (tl.float32, "f4")}[kind]
    return tl.tensor(TensorHandle(np.array([value], dtype=stored), dtype), dtype)


def _read(x: tl.tensor) -> torch.Tensor:
    data = torch.from_numpy(np.array(x.handle.data))
    return data.view(torch.bfloat16) if x.dtype == tl.bfloat16 else data


def _write(x: torch.Tensor, dtype: tl.dtype, shape: Any) -> tl.tensor:
    data = (x.view(torch.uint16) if dtype == tl.bfloat16 else x).numpy()
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(shape)) if len(shape) else dtype)


def condition(holds: tl.tensor, disable_licm: bool) -> tl.tensor:
    return holds


def convert(x: tl.tensor, dtype: tl.dtype) -> tl.tensor:
    if x.dtype == tl.float64:
        return x.to(dtype)
    return _write(_read(x).to(_DTYPES[dtype]), dtype, x.shape)


def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor | None, tf32: bool) -> tl.tensor:
    assert a.dtype == b.dtype
    product = _read(a).float() @ _read(b).float()
    return _write(product if acc is None else product + _read(acc), tl.float32, product.shape)


def add_tile(descriptor: Any, row: tl.tensor, tile: tl.tensor) -> None:
    descriptor.store([row, 0], descriptor.load([row, 0]) + tile)


def _elementwise(function: Callable[..., torch.Tensor]) -> Callable[..., tl.tensor]:
    def apply(*args: tl.tensor) -> tl.tensor:
        result = function(*map(_read, args))
        return _write(result, tl.float32, result.shape if any(len(x.shape) for x in args) else ())

    return apply


_RENAMED = {"round": "rint", "sqrt": "sqrt_rn", "div": "div_rn"}
libdevice = SimpleNamespace(
    **{
        _RENAMED.get(op, op): _elementwise(getattr(torch, op))
        for op in (*FLOAT_FUNCTIONS, "div", "pow", "fmod")
    }
)
fast_tanh = _elementwise(lambda x: x.tanh().half().float())  # As coarse as the instruction.
