"""Operands of the tile GEMM in scratch memory, and how rows of q, k and v are staged into them.

An operand is made of 32-bit words: a float32 each or, with the pair dot product, two bfloat16 that are
neighbours along the sum. Staging a few rows at a time keeps them in the cache whatever their strides.
"""

import operator
from collections.abc import Callable
from typing import Any

from polyhead.cpu import lanes
from polyhead.cpu.arguments import CHUNK
from polyhead.cpu.code import Code
from polyhead.cpu.gemm import Dot
from polyhead.cpu.kernel import Worker
from polyhead.cpu.values import F32, Pointer, Value, bits_of

Source = Callable[[Any], Any]  # The row with this number: a pointer, or what loads like one.


class Format:
    """How the elements of a dtype become words."""

    def __init__(self, code: Code, dtype: str) -> None:
        self.code, self.stored = code, lanes.STORED[dtype]
        self.pairs = dtype == "bfloat16" and code.isa.pair_dot
        self.itemsize = bits_of(self.stored) // 8
        self.per_word = 2 if self.pairs else 1
        self.dot: Dot = lanes.pair_dot if self.pairs else code.fma
        self.add: Callable[[Value, Value], Value] = operator.add  # For the sums that `dot` gives.
        self.degree = {"bfloat16": 3, "float16": 4, "float32": 5}[dtype]  # Of exp2, to match the rounding.

    def words(self, size: int) -> int:
        return -(-size // self.per_word)

    def registers(self, count: int) -> int:
        return -(-count // self.code.lanes)

    def load_words(self, row: Pointer, at: Any, count: int) -> Value:
        """A register of words from the elements `at` onwards, of which `count` exist."""
        x = row.load(at, self.code.lanes * self.per_word, count)
        return x.view(F32) if self.pairs else lanes.widen(x)

    def load_along(self, source: Source, t: Value, size: int) -> list[Value]:
        """Word `t` of a sum over the rows, for each of their first `size` elements."""
        width, found = self.code.lanes, []
        rows = [source(t * self.per_word + r) for r in range(self.per_word)]
        for d in range(0, size, width * self.per_word):
            words = [self.load_words(row, d, size - d) for row in rows]
            if self.pairs:
                even, odd = (x.view(self.stored) for x in words)
                orders = (lanes.zip_order(width, half, half + 2 * width) for half in (0, width))
                words = [even.shuffle(order, odd).view(F32) for order in orders]
            found += words
        return found[: self.registers(size)]

    def store_floats(self, row: Pointer, size: int, get: Callable[[int], Value]) -> None:
        """Writes a row of `size` elements, the register from element d on being `get(d)`."""
        for d in range(0, size, self.code.lanes):
            row.store(d, lanes.narrow(get(d), self.stored), size - d)


class Matrix:
    """Rows of words or of float32 sums, each padded to whole registers."""

    def __init__(self, worker: Worker, rows: int, width: int) -> None:
        self.code, self.lanes = worker.code, worker.code.lanes
        self.registers = -(-width // self.lanes)
        self.pitch = self.registers * self.lanes
        self.data = worker.scratch(F32, rows * self.pitch)

    def row(self, row: Any) -> Pointer:
        return self.data + row * self.pitch

    def word(self, row: Any, t: Any) -> Value:
        return self.row(row)[t]

    def get(self, row: Any, column: Any) -> Value:
        return self.row(row).load(column * self.lanes, self.lanes)

    def set(self, row: Any, column: Any, x: Value) -> None:
        self.row(row)[column * self.lanes] = x

    def add(self, row: Any, column: Any, x: Value) -> None:
        self.set(row, column, self.get(row, column) + x)

    def clear(self, row: Any) -> None:
        for column in range(self.registers):
            self.set(row, column, self.code.floats(0.0))

    def stage(self, form: Format, row: Any, source: Pointer, size: int) -> None:
        step = self.lanes * form.per_word
        for column, d in enumerate(range(0, size, step)):
            self.set(row, column, form.load_words(source, d, size - d))


class Panel:
    """The right side of a product: columns one register wide, each contiguous along the sum."""

    def __init__(self, worker: Worker, form: Format, depth: int, columns: int) -> None:
        self.code, self.form, self.lanes, self.depth, self.columns = (
            worker.code,
            form,
            worker.code.lanes,
            depth,
            columns,
        )
        self.data = worker.scratch(F32, (depth + 1) * columns * self.lanes)

    def _at(self, t: Any, column: Any) -> Pointer:
        return self.data + (column * (self.depth + 1) + t) * self.lanes

    def __call__(self, t: Value, column: Any, count: int) -> list[Value]:
        return [self._at(t, column + c).load(0, self.lanes) for c in range(count)]


class Across(Panel):
    """Rows laid across the lanes, for a sum over the head dimension."""

    def __init__(self, worker: Worker, form: Format, rows: int, size: int) -> None:
        super().__init__(worker, form, form.words(size), rows // worker.code.lanes)
        self.size = size

    def stage(self, first: Value, source: Source) -> None:
        """A chunk of rows, from `first` on."""
        form, width = self.form, self.lanes
        with self.code.loop(first, first + CHUNK, width) as start:

            def square(d: Any, count: int) -> None:
                rows = [form.load_words(source(start + r), d, count) for r in range(width)]
                for t, x in enumerate(lanes.transpose(rows)[: form.words(count)]):
                    self._at(d // form.per_word + t, start // width)[0] = x

            self.code.in_steps(0, self.size, [width * form.per_word], square)


class Along(Panel):
    """Rows with the head dimension in the lanes, for a sum over the rows."""

    def __init__(self, worker: Worker, form: Format, rows: int, size: int) -> None:
        super().__init__(worker, form, form.words(rows), form.registers(size))
        self.size = size

    def stage(self, first: Any, source: Source, count: Any = CHUNK) -> None:
        """`count` rows from `first` on, rounded up to whole words."""
        form = self.form
        with self.code.loop(
            first // form.per_word, (first + count + (form.per_word - 1)) // form.per_word
        ) as t:
            for column, x in enumerate(form.load_along(source, t, self.size)):
                self._at(t, column)[0] = x
