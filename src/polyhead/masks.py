"""Which keys a query may see. Masks combine with `&`, `|` and `~`, also with functions and tensors.

Positions follow one rule: the last query lines up with the last key, unless `q_offset` places the first.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor

from polyhead import modes, validate
from polyhead.recipes import Remade, recipe
from polyhead.shape import Shape, check_broadcasts
from polyhead.site import Site
from polyhead.validate import MAX_LENGTH, integers, positive

__all__ = [
    "Mask",
    "blocks",
    "causal",
    "dilated",
    "documents",
    "frozen",
    "global_tokens",
    "neighborhood",
    "padding",
    "prefix",
    "window",
]

MaskLike: TypeAlias = "Mask | Tensor | Callable[..., Any]"
# Rules compare with a number by a method, as in `s.k.lt(n)`, and negate by `logical_not`: on traced values,
# torch.compile mishandles `<` with a symbolic number, and `~`.


class Mask(Remade):
    """A rule from a site to a bool, and checks of the call's shape. It is also a FlexAttention `mask_mod`.

    A `fixed` rule reads no Python state that can change, so it is traced once. Its tensors are still read
    afresh by every call. `among_keys` names the built-ins in it that look a query up by its position, which
    must then be that of a key.
    """

    def __init__(
        self,
        at: Callable[[Site], Any],
        checks: Sequence[Callable[[Shape], None]] = (),
        fixed: bool = True,
        among_keys: tuple[str, ...] = (),
    ) -> None:
        self.at = at
        self.checks = tuple(checks)
        self.fixed = fixed
        self.among_keys = among_keys
        self.traced: Any = None

    def __call__(self, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return self.at(Site.plain(b, h, q_idx, kv_idx))

    def _join(self, other: MaskLike, join: Callable[[Any, Any], Any]) -> "Mask":
        mask = as_mask(other)
        checks, fixed = self.checks + mask.checks, self.fixed and mask.fixed
        return Mask(lambda s: join(self.at(s), mask.at(s)), checks, fixed, self.among_keys + mask.among_keys)

    @recipe
    def __and__(self, other: MaskLike) -> "Mask":
        return self._join(other, lambda x, y: x & y)

    @recipe
    def __or__(self, other: MaskLike) -> "Mask":
        return self._join(other, lambda x, y: x | y)

    __rand__, __ror__ = __and__, __or__

    @recipe
    def __invert__(self) -> "Mask":
        return Mask(lambda s: self.at(s).logical_not(), self.checks, self.fixed, self.among_keys)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a mask has no truth value: combine masks with `&`, `|` and `~`, not `and`, `or`, `not`"
        )


def as_mask(mask: MaskLike) -> Mask:
    if isinstance(mask, Mask):
        return mask
    if isinstance(mask, Tensor):
        validate.mask(mask)
        return Mask(
            lambda s: s.read(mask), [lambda shape: check_broadcasts("mask", mask, shape)], fixed=False
        )
    if callable(mask):
        return Mask(lambda s: s.run(mask), fixed=False)
    hint = "; pass its `mask_mod`" if hasattr(mask, "mask_mod") else ""
    raise TypeError(f"mask is a {type(mask).__name__}, expected a mask, a boolean tensor or a function{hint}")


def both(first: Any, second: Any) -> Any:
    """The `&` of two masks, either of which may be None."""
    return second if first is None else first if second is None else first & second


@recipe
def frozen(function: Callable[..., Any]) -> Mask:
    """A user's mask function that is traced once, which saves some microseconds a call.

    The caller promises not to rebind what it captures. Tensors that it indexes may still change in place,
    but those that it computes are not computed again.
    """
    return Mask(lambda s: s.run(function))


def _count(name: str, value: Any, least: int = 1) -> int:
    return min(positive(name, value, least), MAX_LENGTH)  # No distance is larger.


def _sized(name: str, tensor: Tensor, *axes: str) -> Callable[[Shape], None]:
    """A check that `tensor` has these axes of the call. A batch of one is shared by all rows."""

    def check(shape: Shape) -> None:
        expected = tuple([getattr(shape, axis) for axis in axes])
        for axis, size, full in zip(axes, tensor.shape, expected, strict=True):
            if size != full and not (axis == "batch" and size == 1):
                raise ValueError(
                    f"{name} has shape {tuple(tensor.shape)}, expected ({', '.join(axes)}) = {expected}"
                )

    return check


def _per_row(name: str, values: Any) -> tuple[Callable[[Site], Any], Callable[[Shape], None]]:
    """A reader and a check for one integer a batch row."""
    tensor = integers(name, values, dims=(1,))
    return (lambda s: tensor[s.b if tensor.shape[0] != 1 else s.b * 0]), _sized(name, tensor, "batch")


def _per_token(name: str, tensor: Tensor, axis: str) -> tuple[Callable[..., Any], Callable[[Shape], None]]:
    """A reader and a check for a tensor of shape (length,) or (batch, length)."""
    if tensor.dim() == 1:
        return (lambda s, i: tensor[i]), _sized(name, tensor, axis)
    if tensor.dim() == 2:
        return (lambda s, i: tensor[s.b if tensor.shape[0] != 1 else 0, i]), _sized(
            name, tensor, "batch", axis
        )
    raise ValueError(f"{name} has shape {tuple(tensor.shape)}, expected (length,) or (batch, length)")


_CAUSAL = Mask(lambda s: s.k <= s.position)


def causal() -> Mask:
    """A query sees the keys up to its own position."""
    return _CAUSAL


_CAUSAL.recipe = (causal, (), {})


@recipe
def window(n: int) -> Mask:
    """A query sees keys with `|i - j| < n`: `causal() & window(n)` leaves n keys, its own included."""
    n = _count("window's n", n)
    return Mask(lambda s: abs(s.position - s.k).lt(n))


@recipe
def dilated(n: int, dilation: int) -> Mask:
    """A window with gaps: a query sees its own position and n - 1 on each side, `dilation` apart."""
    step = _count("dilation", dilation)
    return window(positive("dilated's n", n) * step) & Mask(lambda s: s.position % step == s.k % step)


@recipe
def padding(lengths: Tensor | Sequence[int]) -> Mask:
    """Hides padded keys. Give each row's number of real keys, which come first, or for padding anywhere
    a boolean (batch, keys) tensor that is True at real keys."""
    if isinstance(lengths, Tensor) and lengths.dtype == torch.bool:
        real, check = _per_token("padding's mask", lengths, "keys")
        return Mask(lambda s: real(s, s.k), [check])
    if isinstance(lengths, Tensor) and lengths.dim() == 2:
        raise TypeError(f"padding got a (batch, keys) tensor of {lengths.dtype}, expected torch.bool")
    length, check = _per_row("padding's lengths", lengths)
    return Mask(lambda s: s.k < length(s), [check])


@recipe
def prefix(n: int | Tensor | Sequence[int]) -> Mask:
    """A prefix language model: all see the first n keys (one n, or one a row), and the rest is causal."""
    if not isinstance(n, (Tensor, list, tuple, range)):
        size = _count("prefix's n", n, least=0)
        return causal() | Mask(lambda s: s.k.lt(size))
    length, check = _per_row("prefix's n", n)
    return causal() | Mask(lambda s: s.k < length(s), [check])


@recipe
def documents(
    ids: Tensor | Sequence[int] | None = None,
    *,
    cu_seqlens: Tensor | Sequence[int] | None = None,
    query_ids: Tensor | Sequence[int] | None = None,
) -> Mask:
    """Packed sequences: a query sees the keys of its own document.

    Give `ids`, one a key, of shape (keys,) or (batch, keys), or the cumulative lengths `cu_seqlens`,
    such as [0, 3, 8]; tokens past the last form one more document. A query takes the id of the key at
    its position, or for cross-attention that in `query_ids`.
    """
    if (ids is None) == (cu_seqlens is None):
        raise TypeError("documents takes either ids or cu_seqlens")
    if ids is not None:
        of_key, check = _per_token("documents' ids", integers("documents' ids", ids, dims=(1, 2)), "keys")
        checks = [check]
    else:
        of_key, checks = _document_from_lengths(integers("cu_seqlens", cu_seqlens, dims=(1,)))
    if query_ids is None:
        return Mask(
            lambda s: of_key(s, s.position) == of_key(s, s.k),
            checks,
            fixed=ids is not None,
            among_keys=("documents without query_ids",),
        )
    of_query, check = _per_token("query_ids", integers("query_ids", query_ids, dims=(1, 2)), "queries")
    return Mask(lambda s: of_query(s, s.row) == of_key(s, s.k), [*checks, check], fixed=ids is not None)


def _document_from_lengths(ends: Tensor) -> tuple[Callable[..., Any], list[Callable[[Shape], None]]]:
    def of_key(s: Site, i: Any) -> Any:
        count = int(ends[-1]) + 1 if s.shape is None else s.shape.keys
        ids = torch.bucketize(torch.arange(count, device=ends.device), ends[1:].contiguous(), right=True)
        return ids[i.clamp(max=count - 1) if s.shape is None else i]

    def check(shape: Shape) -> None:
        if not modes.readable(ends):
            return
        values = ends.tolist()
        if values[:1] != [0] or values != sorted(values) or values[-1] > shape.keys:
            raise ValueError(f"cu_seqlens is {ends}, expected it to rise from 0 to at most {shape.keys} keys")

    return of_key, [check]


@recipe
def global_tokens(tokens: int | Tensor) -> Mask:
    """Tokens that see, and are seen by, all: the first `tokens`, or those marked in a boolean tensor of
    shape (keys,) or (batch, keys). Longformer is `window(n) | global_tokens(tokens)`."""
    if not isinstance(tokens, Tensor):
        n = _count("global_tokens' count", tokens, least=0)
        return Mask(lambda s: ((s.position >= 0) & s.position.lt(n)) | s.k.lt(n))
    if tokens.dtype != torch.bool:
        raise TypeError(f"global_tokens got a tensor of {tokens.dtype}, expected torch.bool or a count")
    marked, check = _per_token("global_tokens' tensor", tokens, "keys")
    return Mask(lambda s: marked(s, s.position) | marked(s, s.k), [check], among_keys=("global_tokens",))


@recipe
def blocks(layout: Tensor, size: int) -> Mask:
    """Block-sparse attention, as in BigBird. `layout[i, j]` says whether the i-th block of `size` positions
    sees the j-th; a third, leading dimension gives each head its own layout."""
    size = _count("blocks' size", size)
    if not isinstance(layout, Tensor) or layout.dtype != torch.bool or layout.dim() not in (2, 3):
        raise TypeError("blocks' layout must be a boolean tensor of shape ([heads,] blocks, blocks)")

    def check(shape: Shape) -> None:
        count = -(-shape.keys // size)
        if min(layout.shape[-2:]) < count or (layout.dim() == 3 and layout.shape[0] != shape.heads):
            raise ValueError(
                f"blocks' layout has shape {tuple(layout.shape)}, expected "
                f"([{shape.heads},] {count}, {count}) for {shape.keys} keys in blocks of {size}"
            )

    def at(s: Site) -> Any:
        i, j = s.position // size, s.k // size
        return layout[i, j] if layout.dim() == 2 else layout[s.h, i, j]

    return Mask(at, [check], among_keys=("blocks",))


@recipe
def neighborhood(grid: tuple[int, int], size: int | tuple[int, int]) -> Mask:
    """Neighbourhood attention on a row-major (height, width) grid: a query sees the `size` x `size` tokens
    around it. At the borders the square slides inwards, so all queries see equally many."""
    sizes = size if isinstance(size, (tuple, list)) else (size, size)
    if not isinstance(grid, (tuple, list)) or len(grid) != 2 or len(sizes) != 2:
        raise ValueError(f"neighborhood got grid {grid} and size {size}, expected (height, width) for each")
    height, width = (positive("neighborhood's grid", n) for n in grid)
    tall, wide = (positive("neighborhood's size", n) for n in sizes)
    if tall > height or wide > width:
        raise ValueError(f"neighborhood's size is {size}, expected it to fit in the grid {grid}")

    def near(centre: Any, other: Any, span: int, extent: int) -> Any:
        start = (centre - span // 2).clamp(0, extent - span)
        return (other >= start) & (other < start + span)

    def at(s: Site) -> Any:
        rows = near(s.position // width, s.k // width, tall, height)
        return rows & near(s.position % width, s.k % width, wide, width)

    def check(shape: Shape) -> None:
        if shape.keys != height * width:
            raise ValueError(f"neighborhood's grid {grid} does not hold the call's {shape.keys} keys")

    return Mask(at, [check])
