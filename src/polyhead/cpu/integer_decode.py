"""Decoding from an int8 cache with integer products. Turning its rows into floats would outlast reading.

Queries and weights become 16-bit integers, finer than the bfloat16 that they were, and each side's scale is
applied to the sums. No sum can overflow: 512 * 127 * 32767 is below 2 ** 31.
"""

from collections.abc import Callable, Sequence
from typing import Any

from polyhead.cpu import lanes
from polyhead.cpu.arguments import BLOCK, CHUNK
from polyhead.cpu.code import Code
from polyhead.cpu.layouts import Decode
from polyhead.cpu.operands import Format, Matrix
from polyhead.cpu.tiles import Job, Tile
from polyhead.cpu.values import F32, I16, I32, Value

_LARGEST = 32767
_TINY = 2.0**-100  # The least that a largest element is taken to be, so that its inverse is finite.


class _Integers(Format):
    """Words of two 16-bit integers, and sums of 32 bits. Their bits are passed around as floats."""

    def __init__(self, code: Code) -> None:
        super().__init__(code, "bfloat16")
        self.dot, self.add = self._dot, lambda x, y: (x.view(I32) + y.view(I32)).view(F32)

    def _dot(self, x: Value, y: Value, total: Value) -> Value:
        sums = total.view(I32)
        return self.code.call(
            "llvm.x86.avx512.vpdpwssd.512", sums.ir.type, sums, x.view(I16), y.view(I16)
        ).view(F32)

    def load_words(self, row: Any, at: Any, count: int) -> Value:
        return row.integers.load(at, 2 * self.code.lanes, count).to(I16).view(F32)


def _unpaired(words: Value) -> list[Value]:
    """The even and the odd bfloat16, as float32."""
    return [(words.view(I32) << 16).view(F32), (words.view(I32) & -(2**16)).view(F32)]


def _quantised(pairs: Sequence[Sequence[Value]]) -> tuple[list[Value], Value]:
    """Words for registers of even and odd elements, and what one unit stands for: NaN if any element is."""
    code = pairs[0][0].code
    sizes = [abs(x).view(I32) for pair in pairs for x in pair]  # As integers, NaN is the largest.
    top = code.max(lanes.fold(lanes.tree(sizes, code.max), code.max), code.value(_TINY).view(I32)).view(F32)
    inverse, words = _LARGEST / top, []
    for pair in pairs:
        even, odd = (code.intrinsic("rint", x * inverse).to(I32) for x in pair)
        words.append(((even & 0xFFFF) | (odd << 16)).view(F32))
    return words, top * (1 / _LARGEST)


class IntegerDecode(Decode):
    def __init__(self, job: Job, dim: int, v_dim: int, upcoming: Callable[[], Value]) -> None:
        super().__init__(job, dim, v_dim, upcoming)
        worker, self._form = job.worker, _Integers(job.code)
        self._queries = Matrix(worker, job.most_rows, self._form.words(dim))
        self._weights = Matrix(worker, job.most_rows, CHUNK)
        self._query_units, self._weight_units = (worker.scratch(F32, job.most_rows) for _ in range(2))
        self._steps = worker.scratch(F32, BLOCK)

    def start(self, queries: Matrix) -> None:
        with self._code.loop(0, self._job.rows) as row:
            pairs = [_unpaired(queries.get(row, column)) for column in range(queries.registers)]
            words, self._query_units[row] = _quantised(pairs)
            for column, x in enumerate(words):
                self._queries.set(row, column, x)

    def score(self, tile: Tile, queries: Matrix, scores: Matrix) -> None:
        code, source = self._code, tile.block.source("k")
        super().score(tile, self._queries, scores)
        with code.loop(*tile.keys, 4) as key:
            for at in range(4):
                self._steps[key + at] = source(key + at).step
        with code.loop(0, tile.rows) as row, code.loop(*tile.columns) as column:
            units = self._steps.load(column * code.lanes, code.lanes) * self._query_units[row]
            scores.set(row, column, scores.get(row, column).view(I32).to(F32) * units)

    def _sides(
        self, tile: Tile, weights: Matrix, sums: Matrix, depth: tuple[Value, Value]
    ) -> tuple[Any, Any]:
        code, source, (first, stop) = self._code, tile.block.source("v"), depth
        with code.loop(first, stop) as t:
            for parity in range(2):
                self._steps[parity * CHUNK + t - first] = source(2 * t + parity).step
        real = code.iota(CHUNK) < stop - first
        with code.loop(0, tile.rows) as row:
            pair = _unpaired(weights.row(row).load(first, CHUNK))
            scaled = [
                code.select(real, x * self._steps.load(at * CHUNK, CHUNK), 0.0) for at, x in enumerate(pair)
            ]
            (words,), self._weight_units[row] = _quantised([scaled])
            self._weights.set(row, 0, words)

        def add(row: Any, column: Any, x: Value) -> None:
            sums.set(
                row, column, code.fma(x.view(I32).to(F32), self._weight_units[row], sums.get(row, column))
            )

        return lambda row, t: self._weights.word(row, t - first), add
