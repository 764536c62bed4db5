"""Checks of a call's arguments. Each error names the argument, what came and what was expected."""

import numbers
from typing import Any

import torch
from torch import Tensor

from polyhead import modes
from polyhead.shape import Shape, check_broadcasts

MAX_HEAD_SIZE = 512
MAX_LENGTH = 2**30
_LARGEST = torch.finfo(torch.float32).max
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def inputs(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor, Shape]:
    """q, k and v with their batch and K/V head dimensions broadcast, and the shape of the scores."""
    try:
        (batch, heads, queries, dim), (k_batch, kv_heads, keys, k_dim) = q.shape, k.shape
        v_batch, v_heads, v_keys, v_dim = v.shape
        dtype, device = q.dtype, q.device
        alike = dtype is k.dtype is v.dtype and dtype in _DTYPES and device == k.device == v.device
    except (AttributeError, ValueError, RuntimeError):
        alike = False
    if not alike or not (q.layout is k.layout is v.layout is torch.strided):
        for name, x in (("q", q), ("k", k), ("v", v)):
            four_axes(name, x)
        raise unlike(q, k, v)
    if k_dim != dim:
        raise ValueError(f"k has head size {k_dim}, expected that of q, {dim}")
    if v_keys != keys:
        raise ValueError(f"v has length {v_keys}, expected that of k, {keys}")
    if dim > MAX_HEAD_SIZE or v_dim > MAX_HEAD_SIZE:
        raise ValueError(f"q and v have head sizes {dim} and {v_dim}, expected at most {MAX_HEAD_SIZE}")
    if queries > MAX_LENGTH or keys > MAX_LENGTH:
        raise ValueError(f"q and k have lengths {queries} and {keys}, expected at most {MAX_LENGTH}")
    if not (batch == k_batch == v_batch and kv_heads == v_heads):
        batch = _broadcast("q, k and v have batch sizes", batch, k_batch, v_batch)
        kv_heads = _broadcast("k and v have head counts", kv_heads, v_heads)
        q = q.expand(batch, -1, -1, -1)
        k, v = k.expand(batch, kv_heads, -1, -1), v.expand(batch, kv_heads, -1, -1)
    if heads % kv_heads if kv_heads else heads:
        raise ValueError(
            f"q has {heads} heads, expected a multiple of the {kv_heads} of k and v; "
            "tensors are (batch, heads, length, dim)"
        )
    return q, k, v, Shape(batch, heads, queries, keys)


def four_axes(name: str, x: Any) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}, expected a tensor")
    if x.is_nested or x.layout != torch.strided:
        raise TypeError(f"{name} is nested or sparse, expected a dense tensor; see masks.documents")
    if x.dim() != 4:
        raise ValueError(f"{name} has shape {tuple(x.shape)}, expected (batch, heads, length, dim)")
    if x.dtype not in _DTYPES:
        raise TypeError(f"{name} has dtype {x.dtype}, expected float32, bfloat16, float16 or float64")


def unlike(q: Any, k: Any, v: Any) -> Exception:
    """The error for a q, k and v that differ in dtype or device."""
    if not q.dtype == k.dtype == v.dtype:
        return TypeError(f"q, k and v have dtypes {q.dtype}, {k.dtype} and {v.dtype}, expected one dtype")
    return ValueError(f"q, k and v are on {q.device}, {k.device} and {v.device}, expected one device")


def _broadcast(what: str, *sizes: int) -> int:
    full = 1
    for size in sizes:
        if size != 1 and full != 1 and size != full:
            raise ValueError(f"{what} {sizes}, expected them to be equal or 1")
        full = full if size == 1 else size
    return full


def floats_on(name: str, tensor: Any, device: torch.device) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in _DTYPES or tensor.layout != torch.strided:
        got = f"a tensor of {tensor.dtype}" if isinstance(tensor, Tensor) else f"a {type(tensor).__name__}"
        raise TypeError(f"{name} is {got}, expected a dense float tensor")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, expected it on {device} with q")


def mask(tensor: Tensor) -> None:
    if tensor.dtype != torch.bool:
        raise TypeError(
            f"mask has dtype {tensor.dtype}, expected torch.bool (True = may attend); "
            "pass an additive mask as `bias`"
        )
    if tensor.layout != torch.strided:
        raise TypeError("mask is sparse, expected a dense tensor; see masks.blocks")


def bias(tensor: Tensor, shape: Shape, device: torch.device) -> None:
    floats_on("bias", tensor, device)
    check_broadcasts("bias", tensor, shape)


def sinks(tensor: Tensor, shape: Shape, device: torch.device) -> None:
    floats_on("sinks", tensor, device)
    if tensor.shape != (shape.heads,):
        raise ValueError(f"sinks has shape {tuple(tensor.shape)}, expected (heads,) = ({shape.heads},)")


def scale(value: Any) -> float:
    if not isinstance(value, (float, int, torch.SymFloat, numbers.Real)):
        raise TypeError(f"scale is a {type(value).__name__}, expected a number; learn a scale in score_mod")
    if not -_LARGEST <= float(value) <= _LARGEST:
        raise ValueError(f"scale is {value}, expected a finite number that float32 can hold")
    return float(value)


def dropout(value: Any) -> float:
    if not isinstance(value, (float, int, numbers.Real)) or not 0 <= float(value) <= 1:
        raise ValueError(f"dropout is {value!r}, expected a probability from 0 to 1")
    return float(value)


def q_offset(value: Any, shape: Shape) -> int | Tensor:
    if isinstance(value, (int, torch.SymInt, numbers.Integral)) and not isinstance(value, bool):
        offset: Any = value if isinstance(value, (int, torch.SymInt)) else int(value)
        if not -MAX_LENGTH <= offset <= MAX_LENGTH:
            raise ValueError(f"q_offset is {offset}, expected at most {MAX_LENGTH} in size")
        return offset
    tensor = integers("q_offset", value, dims=(0, 1))
    if tensor.numel() != 1 and tensor.numel() != shape.batch:
        raise ValueError(f"q_offset has {tensor.numel()} entries, expected one or batch = {shape.batch}")
    return tensor


def among_keys(name: str, shape: Shape, offset: Any) -> None:
    """Checks that each query's position is that of a key."""
    spare = shape.keys - shape.queries
    if spare < 0:
        raise ValueError(
            f"{name} finds queries among the keys, but got {shape.queries} queries and {shape.keys} keys"
        )
    if offset is None or not shape.queries or (isinstance(offset, Tensor) and not modes.readable(offset)):
        return
    offset = offset.view(-1).tolist() if isinstance(offset, Tensor) else offset
    for first in offset if isinstance(offset, list) else [offset]:
        if not 0 <= first <= spare:
            raise ValueError(
                f"{name} finds queries among the keys, but q_offset is {first}, expected 0 to {spare}"
            )


def integers(name: str, values: Any, dims: tuple[int, ...]) -> Tensor:
    """`values`, a tensor or a list, as an integer tensor with one of these numbers of dimensions."""
    if not isinstance(values, (Tensor, list, tuple, range)):
        raise TypeError(f"{name} is a {type(values).__name__}, expected a tensor or list of integers")
    tensor = (
        values if isinstance(values, Tensor) else torch.tensor(values, dtype=None if values else torch.int64)
    )
    if tensor.dtype not in (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8):
        raise TypeError(f"{name} has dtype {tensor.dtype}, expected integers")
    if tensor.dim() not in dims:
        expected = " or ".join([str(n) for n in dims])
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, expected {expected} dimensions")
    return tensor


def positive(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, (int, torch.SymInt, numbers.Integral)) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}, expected an integer")
    number: Any = value if isinstance(value, (int, torch.SymInt)) else int(value)
    if number < least:
        raise ValueError(f"{name} is {number}, expected at least {least}")
    return number
