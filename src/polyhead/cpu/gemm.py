"""The one matrix product, blocked for the registers."""

import math
from collections.abc import Callable
from typing import Any

from polyhead.cpu.code import Code
from polyhead.cpu.values import Value

Dot = Callable[[Value, Value, Value], Value]


def gemm(
    code: Code,
    dot: Dot,
    rows: tuple[Any, Any],
    columns: tuple[Any, Any],
    depth: tuple[Any, Any],
    left: Callable[[Any, Value], Value],
    right: Callable[[Value, Any, int], list[Value]],
    finish: Callable[[Any, Any, Value], None],
    row_steps: tuple[int, ...] = (4, 2),
    each_step: Callable[[int, int], None] | None = None,
) -> None:
    """For each row r and column c of the ranges, `finish(r, c, sum over t of left(r, t) * right(t, c))`.

    A column is one register wide. `left` gives a scalar and `right(t, c, n)` the n columns from c on.
    Each sum runs in the order of t whatever the blocking, so the blocking never changes a bit of it.
    `row_steps` are the heights that cover what is left beside the full-height blocks.
    `each_step(rows, columns)` adds code to each step of a block's sum.
    """
    height, width = code.isa.tile

    def block(row: Any, tall: int, column: Any, wide: int) -> None:
        sums = [[code.variable(code.floats(0.0)) for _ in range(wide)] for _ in range(tall)]
        with code.loop(*depth) as t:
            if each_step is not None:
                each_step(tall, wide)
            vectors = right(t, column, wide)
            for r, line in enumerate(sums):
                scalar = left(row + r, t).splat(code.lanes)
                for total, x in zip(line, vectors, strict=True):
                    total.set(dot(x, scalar, total.get()))
        for r, line in enumerate(sums):
            for c, total in enumerate(line):
                finish(row + r, column + c, total.get())

    def panel(column: Any, wide: int) -> None:
        code.in_steps(*rows, (height, *row_steps), lambda row, tall: block(row, tall, column, wide))

    if isinstance(columns[1], int) and columns[1] > columns[0]:
        count = columns[1] - columns[0]  # Even panels: one of a single column would wait for its own sums.
        width = math.ceil(count / math.ceil(count / width))
    code.in_steps(*columns, range(width, 0, -1), panel)
