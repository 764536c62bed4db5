"""Float32 matrices in scratch memory that serve as either side of a product, and as its result."""

import copy
import operator
from collections.abc import Callable
from typing import Any

from polyhead.cpu import lanes
from polyhead.cpu.arguments import CHUNK
from polyhead.cpu.gemm import gemm
from polyhead.cpu.kernel import Worker
from polyhead.cpu.operands import Across, Format, Matrix
from polyhead.cpu.values import Pointer, Value

RUN = 8  # Registers of one row that are summed side by side: enough that no sum waits for itself.
PART = 32  # Terms of a long sum that are added up by themselves.

Finish = Callable[[Any, Any, Value], None]


class Grid(Matrix):
    """`slots` matrices of one size. Lanes past the width are zero once a row is read in."""

    def __init__(self, worker: Worker, rows: int, width: int, slots: int = 1) -> None:
        registers = -(-width // worker.code.lanes)
        super().__init__(worker, rows * slots, (registers | 1) * worker.code.lanes)  # Odd spares the cache.
        self.rows, self.width, self.registers = rows, width, registers

    def slot(self, index: Any) -> "Grid":
        chosen = copy.copy(self)
        chosen.data = self.row(index * self.rows)
        return chosen

    def __call__(self, t: Value, column: Any, count: int) -> list[Value]:
        return [self.get(t, column + c) for c in range(count)]

    def transposed(self, row: Any, t: Any) -> Value:
        return self.word(t, row)

    def fill_row(self, row: Any, get: Callable[[Any], Value]) -> None:
        with self.code.loop(0, self.registers) as column:
            self.set(row, column, get(column))

    def fill(self, get: Callable[[Any, Any], Value]) -> None:
        with self.code.loop(0, self.rows) as row:
            self.fill_row(row, lambda column: get(row, column))

    def read(self, row: Any, source: Pointer, size: int, factor: Value | None = None) -> None:
        """A row from `size` stored elements."""

        def move(d: Any, count: int) -> None:
            x = lanes.widen(source.load(d, self.lanes, count))
            self.row(row)[d] = x if factor is None else x * factor

        self.code.in_steps(0, size, [self.lanes], move)
        for column in range(-(-size // self.lanes), self.registers):
            self.set(row, column, self.code.floats(0.0))

    def write(self, row: Any, target: Pointer, size: int, factor: Value | None = None) -> None:
        def move(d: Any, count: int) -> None:
            x = self.row(row).load(d, self.lanes)
            target.store(d, lanes.narrow(x if factor is None else x * factor, target.element), count)

        self.code.in_steps(0, size, [self.lanes], move)

    def lane_dot(self, other: "Grid", row: Any) -> Value:
        """A register whose lanes add up to the dot product of this row and that of `other`."""
        total = self.code.variable(self.code.floats(0.0))
        with self.code.loop(0, self.registers) as column:
            total.set(self.code.fma(self.get(row, column), other.get(row, column), total.get()))
        return total.get()

    def dot(self, other: "Grid", row: Any) -> Value:
        return lanes.fold(self.lane_dot(other, row), operator.add)

    def product(
        self,
        left: Callable[[Any, Any], Value],
        right: "Grid | Transposed",
        finish: Finish,
        each_step: Callable[[int], None] | None = None,
    ) -> None:
        """`finish` for each register of `left @ right`, a product of this grid's size."""
        sizes = (0, self.rows), (0, self.registers), (0, right.rows)
        gemm(self.code, self.code.fma, *sizes, left, right, finish, each_step=each_step, part=PART)

    def add_rows(
        self, row: Any, span: tuple[Any, Any], weight: Callable[[Any], Value], right: "Grid"
    ) -> None:
        """Adds to a row those of `right` in `span`, weighted: one row of a product with a triangle."""
        sizes = (0, 1), (0, self.registers), span

        def finish(_: Any, column: Any, x: Value) -> None:
            self.add(row, column, x)

        gemm(self.code, self.code.fma, *sizes, lambda _, t: weight(t), right, finish, tile=(1, RUN))


class Transposed(Across):
    """A grid's transpose, as the right side of a product."""

    def __init__(self, worker: Worker, like: Grid) -> None:
        super().__init__(worker, Format(worker.code, "float32"), -(-like.rows // CHUNK) * CHUNK, like.width)
        self.rows = like.width

    def take(self, grid: Grid) -> None:
        """Lanes past the grid's last row repeat it."""
        last = grid.rows - 1
        with self.code.loop(0, grid.rows, CHUNK) as first:
            self.stage(first, lambda row: grid.row(self.code.min(row, last) if grid.rows % CHUNK else row))
