"""Indexing captured tensors with traced values."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from polyhead.graph.expr import FUNCTIONS, Expr, Tape, Unfusable, tape_of
from polyhead.graph.rows import Vector


class Part(Vector):
    """A captured tensor with some of its indices given, as in the first half of `table[h][q]`."""

    def __init__(self, tape: Tape, tensor: Tensor, indices: list[Expr | None]) -> None:
        self.tape = tape
        self.dtype = tensor.dtype
        self._tensor = tensor
        self._indices = indices

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size([n for n, i in zip(self._tensor.shape, self._indices, strict=True) if i is None])

    def __getitem__(self, key: Any) -> Expr:
        given = list(key) if isinstance(key, tuple) else [key]
        free = [dim for dim, index in enumerate(self._indices) if index is None]
        dots = [at for at, index in enumerate(given) if index is Ellipsis]
        if dots:
            given[dots[0] : dots[0] + 1] = [slice(None)] * (len(free) - len(given) + 1)
        if any(index is None for index in given):
            raise Unfusable("indexing with None")
        if len(given) > len(free):
            raise IndexError(f"too many indices for a captured tensor of shape {tuple(self._tensor.shape)}")
        indices = list(self._indices)
        tensor = self._tensor
        for dim, index in zip(free, given, strict=False):
            if not isinstance(index, slice):
                indices[dim] = self._as_index(index)
            elif any(isinstance(bound, Expr) for bound in (index.start, index.stop, index.step)):
                raise Unfusable("a slice with traced bounds")
            elif index != slice(None):
                tensor = tensor[(*[slice(None)] * dim, index)]
        complete = [index for index in indices if index is not None]
        if len(complete) < len(indices):
            return Part(self.tape, tensor, indices)
        return self.tape.load(tensor, complete)

    def _as_index(self, index: Any) -> Expr:
        traced = self.tape.lift(index)
        if traced.dtype not in (torch.int64, torch.int32):
            raise Unfusable(f"an index of dtype {traced.dtype}")
        return traced.cast(torch.int64)


def _getitem(tensor: Tensor, key: Any) -> Expr:
    tape = tape_of(key if isinstance(key, tuple) else [key])
    return Part(tape, tensor, [None] * tensor.dim())[key]


def _embedding(index: Expr, table: Tensor, **options: Any) -> Expr:
    if any(options.get(name) is not None for name in ("padding_idx", "max_norm")):
        raise Unfusable("an embedding with `padding_idx` or `max_norm`")
    if options.get("scale_grad_by_freq") or options.get("sparse"):
        raise Unfusable("an embedding with `scale_grad_by_freq` or `sparse`")
    return _getitem(table, index)


FUNCTIONS.update(
    getitem=_getitem, embedding=_embedding, take=lambda input, index: _getitem(input.reshape(-1), index)
)


class TupleIndexing(TorchFunctionMode):
    """Catches `table[h, k]` under torch.compile, which does not look for traced values inside a tuple."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            func is Tensor.__getitem__
            and isinstance(args[1], tuple)
            and any(isinstance(x, Expr) for x in args[1])
        ):
            return _getitem(*args)
        return func(*args, **(kwargs or {}))
