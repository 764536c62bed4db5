"""Checks of what the operators are handed. A recorded graph may be run on other inputs than it was made for,
and kernels take shapes and dtypes on trust."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from polyhead import dispatch, validate
from polyhead.graph.nodes import parse
from polyhead.graph.program import Program


@functools.lru_cache(maxsize=1024)
def _expected(text: str) -> tuple[list[tuple[int, torch.dtype]], int, int]:
    """The rank and dtype of each of a graph's tensors, and how many integers and reals it has."""
    nodes = parse(text).nodes
    tensors = {x.value[0]: (len(x.args), getattr(torch, x.value[1])) for x in nodes if x.op == "load"}
    reals = [x.kind.startswith("float") for x in nodes if x.op == "number"]
    return [tensors[slot] for slot in sorted(tensors)], len(reals) - sum(reals), sum(reals)


def stored(name: str, x: Tensor, device: torch.device) -> None:
    if x.device != device:
        raise ValueError(f"{name} is on {x.device}, expected it on {device} with q")
    if x.numel() and not x.untyped_storage().data_ptr():
        raise ValueError(f"{name} has no memory, expected a tensor whose storage has not been freed")


def shaped(name: str, x: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    if (x.shape, x.dtype) != (shape, dtype):
        raise ValueError(f"{name} is {x.dtype} of shape {tuple(x.shape)}, expected {dtype} of {shape}")
    stored(name, x, device)


def forward(q: Tensor, k: Tensor, v: Tensor, program: Program) -> None:
    validate.inputs(q, k, v)
    if not (q.shape[0] == k.shape[0] and k.shape[:2] == v.shape[:2]):
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
        raise ValueError(f"q, k and v have shapes {shapes}, but the call was recorded without broadcasting")
    if refusal := dispatch.refusal(q, v, program):
        raise ValueError(f"the call was recorded for a fused kernel, but {refusal.reason}")
    found = [(x.dim(), x.dtype) for x in program.tensors], len(program.integers), len(program.reals)
    if found != _expected(program.text):
        raise ValueError(
            f"masks, bias and scores have (tensors by rank and dtype, integers, reals) = {found}, "
            f"but the call was recorded with {_expected(program.text)}"
        )
    for name, x in (("q", q), ("k", k), ("v", v), *(("a mask, bias or table", x) for x in program.tensors)):
        stored(name, x, q.device)


def backward(tensors: Sequence[Any], program: Program, slots: Sequence[int]) -> None:
    grad_out, grad_lse, q, k, v, out, stats = tensors
    forward(q, k, v, program)
    rows = tuple(q.shape[:3])
    shaped("grad_out", grad_out, (*rows, v.shape[3]), q.dtype, q.device)
    shaped("out", out, (*rows, v.shape[3]), q.dtype, q.device)
    shaped("stats", stats, (*rows, dispatch.backend(q).stats_width(v)), torch.float32, q.device)
    if grad_lse is not None:
        shaped("grad_lse", grad_lse, rows, torch.float32, q.device)
    floats = [slot for slot, x in enumerate(program.tensors) if x.is_floating_point()]
    if list(slots) != [slot for slot in floats if slot in slots]:
        raise ValueError(f"slots is {slots}, expected some of the float tensors {floats}, in order")
