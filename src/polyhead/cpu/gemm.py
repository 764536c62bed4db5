"""The one matrix product, blocked for the registers."""

import math
from collections.abc import Callable
from typing import Any

from polyhead.cpu.code import Code
from polyhead.cpu.values import Value

_PACE = 8  # Steps of a sum from one `each_step` to the next.
Dot = Callable[[Value, Value, Value], Value]


def in_parts(
    code: Code, span: tuple[Any, Any], part: int | None, count: int, sums_over: Callable[[Any], list[Value]]
) -> list[Value]:
    """`count` registers of sums over a range, as the totals of their sums over its parts."""
    if part is None or span[1] - span[0] <= part:
        return sums_over(span)
    totals = [code.variable(code.floats(0.0)) for _ in range(count)]
    with code.loop(*span, part) as first:
        for total, x in zip(totals, sums_over((first, code.min(first + part, span[1]))), strict=True):
            total.set(total.get() + x)
    return [total.get() for total in totals]


def gemm(
    code: Code,
    dot: Dot,
    rows: tuple[Any, Any],
    columns: tuple[Any, Any],
    depth: tuple[Any, Any],
    left: Callable[[Any, Value], Value],
    right: Callable[[Value, Any, int], list[Value]],
    finish: Callable[[Any, Any, Value], None],
    row_steps: tuple[int, ...] | None = None,
    each_step: Callable[[int], None] | None = None,
    tile: tuple[int, int] | None = None,
    part: int | None = None,
) -> None:
    """For each row r and column c of the ranges, `finish(r, c, sum over t of left(r, t) * right(t, c))`.

    A column is one register wide. `left` gives a scalar and `right(t, c, n)` the n columns from c on.
    Each sum runs in the order of t whatever the blocking, so the blocking never changes a bit of it.
    `row_steps` are the heights of blocks, for few rows. Without them there is an even number of rows.
    `each_step(products)` adds code before every few steps of a block's sum.
    `tile` is the size of a block, if not that of the instruction set.
    With `part`, so many steps at a time are summed by themselves, which rounds less.
    """
    height, width = tile or code.isa.tile
    many, widest = row_steps is None and not isinstance(rows[1], int), width
    known = isinstance(columns[1], int) and columns[1] > columns[0]
    if known:  # Even panels: one of a single column would wait for its own sums.
        count = columns[1] - columns[0]
        widest = math.ceil(count / math.ceil(count / width))

    def sums_over(span: tuple[Any, Any], row: Any, tall: int, column: Any, wide: int) -> list[Value]:
        sums = [[code.variable(code.floats(0.0)) for _ in range(wide)] for _ in range(tall)]

        def steps(first: Any, count: int) -> None:
            for t in (code.value(first) + at for at in range(count)):
                vectors = right(t, column, wide)
                for r, line in enumerate(sums):
                    scalar = left(row + r, t).splat(code.lanes)
                    for total, x in zip(line, vectors, strict=True):
                        total.set(dot(x, scalar, total.get()))

        unroll = code.isa.unroll if many and tall >= height and (known or wide == width) else 1
        counts = sorted({unroll, 1}, reverse=True)
        if each_step is None:
            code.in_steps(*span, counts, steps)
        else:  # A branch in the innermost loop would cost it its registers.
            with code.loop(*span, _PACE) as first:
                each_step(_PACE * tall * wide)
                code.in_steps(first, code.min(first + _PACE, span[1]), counts, steps)
        return [total.get() for line in sums for total in line]

    def block(row: Any, tall: int, column: Any, wide: int) -> None:
        sums = in_parts(code, depth, part, tall * wide, lambda span: sums_over(span, row, tall, column, wide))
        for at, total in enumerate(sums):
            finish(row + at // wide, column + at % wide, total)

    def panel(column: Any, wide: int) -> None:
        # A narrow panel takes more rows, or its few sums would wait for themselves.
        tallest = min(height * width // wide, 2 * height) if many else height
        heights = row_steps or (tallest, 4, 2)
        code.in_steps(*rows, heights, lambda row, tall: block(row, tall, column, wide))

    code.in_steps(*columns, range(widest, 0, -1), panel)
