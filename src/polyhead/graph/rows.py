"""Short vectors inside a function, such as `(chosen[b, q] == kv).any()`, unrolled into their scalars."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from polyhead.graph.expr import FUNCTIONS, Expr, Unfusable, call, not_scalar, tape_of

LONGEST = 16


class Vector(Expr):
    """A traced value that still has dimensions. Subclasses give `shape` and indexing."""

    @property
    def index(self) -> NoReturn:  # type: ignore[override]
        raise not_scalar(self.shape)

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.shape)

    def __iter__(self) -> Iterator[Expr]:
        return iter([self[at] for at in range(self.shape[0])])


class Row(Vector):
    """A vector of traced scalars."""

    def __init__(self, items: Sequence[Expr]) -> None:
        self.tape, self.dtype, self.shape = items[0].tape, items[0].dtype, torch.Size([len(items)])
        self._items = items

    def __getitem__(self, key: Any) -> Expr:
        if type(key) is not int:
            raise Unfusable("indexing a computed vector")
        return self._items[key]


def _items(x: Any) -> list[Any]:
    """The scalars of a short vector, or a scalar by itself."""
    if not isinstance(x, (Vector, Tensor)) or not x.shape:
        return [x]
    if len(x.shape) > 1 or not 0 < x.shape[0] <= LONGEST:
        raise not_scalar(x.shape)
    return [x[at] for at in range(x.shape[0])]


def scalar(x: Any) -> Any:
    """`x` without its dimensions of one."""
    while isinstance(x, Vector) and x.shape[0] == 1:
        x = x[0]
    return x


def _each(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Row:
    """An element-wise function of vectors."""
    tape = tape_of([*args, *kwargs.values()])
    columns = [_items(x) for x in (*args, *kwargs.values())]
    count = max([len(column) for column in columns])
    if any(len(column) not in (1, count) for column in columns):
        raise Unfusable(f"`{name}` on vectors of different lengths")
    results = []
    for at in range(count):
        values = [column[at % len(column)] for column in columns]
        values = [tape.lift(x) if isinstance(x, Tensor) else x for x in values]
        named = dict(zip(kwargs, values[len(args) :], strict=True))
        results.append(call(name, values[: len(args)], named, unroll=False))
    return Row(results)


def _reduction(name: str, dtype: Callable[[torch.dtype], torch.dtype]) -> Callable[..., Expr]:
    def function(input: Expr, dim: int | None = None, keepdim: bool = False) -> Expr:
        if dim not in (None, 0, -1):
            raise Unfusable(f"a reduction over dimension {dim}")
        result = functools.reduce(FUNCTIONS[name], [x.cast(dtype(x.dtype)) for x in _items(input)])
        return Row([result]) if keepdim and input.ndim else result

    return function


def _stack(tensors: Sequence[Any], dim: int = 0) -> Row:
    if any(x.shape or x.dtype != tensors[0].dtype for x in tensors):
        raise Unfusable("`stack` of vectors or of mixed dtypes")
    return Row([tape_of(tensors).lift(x) for x in tensors])


def _unsqueeze(input: Expr, dim: int) -> Row:
    if input.ndim:
        raise Unfusable("`unsqueeze` of a vector")
    return Row([input])


def _dot(input: Any, other: Any) -> Expr:
    if len(input.shape) != 1 or input.shape != other.shape:
        raise Unfusable("a matrix product")
    return _sum(call("mul", (input, other), {}))


_sum = _reduction("add", lambda dtype: dtype if dtype.is_floating_point else torch.int64)
FUNCTIONS.update(
    _each=_each,
    any=_reduction("or", lambda dtype: torch.bool),
    all=_reduction("and", lambda dtype: torch.bool),
    sum=_sum,
    mean=lambda input, *args, **kwargs: _sum(input, *args, **kwargs) / len(_items(input)),
    dot=_dot,
    matmul=_dot,
    stack=_stack,
    unsqueeze=_unsqueeze,
    squeeze=lambda input, dim=None: scalar(input),
)
