"""The forward kernel's two matrix products, arranged for many rows and for few."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from polyhead.cpu import lanes
from polyhead.cpu.arguments import BLOCK, CHUNK
from polyhead.cpu.gemm import gemm
from polyhead.cpu.operands import Across, Along, Format, Matrix
from polyhead.cpu.tiles import Job, Tile
from polyhead.cpu.values import Value

Accumulate = Callable[[Tile, Any, Any, Value], None]


def across_keys(tile: Tile, rows: Matrix, keys: Across, out: Matrix) -> None:
    """A tile of dot products between the job's rows and the block's."""

    def left(row: Any, t: Value) -> Value:
        return rows.word(tile.first + row, t)

    gemm(tile.code, keys.form.dot, (0, tile.rows), tile.columns, (0, keys.depth), left, keys, out.set)


def over_keys(tile: Tile, weights: Matrix, keys: Along, finish: Callable[[Any, Any, Value], None]) -> None:
    """For each of the tile's rows, the block's rows summed with its weights."""
    depth = (tile.keys[0] // keys.form.per_word, tile.keys[1] // keys.form.per_word)
    gemm(tile.code, keys.form.dot, (0, tile.rows), (0, keys.columns), depth, weights.word, keys, finish)


class Prefill:
    """Many rows: arithmetic is the limit, so each block of K and V is staged in the GEMM's best form."""

    def __init__(self, job: Job, dtype: str, dim: int, v_dim: int) -> None:
        self.weights = job.form
        self._keys = Across(job.worker, job.form, BLOCK, dim)
        self._values = Along(job.worker, job.form, BLOCK, v_dim)

    def score(self, tile: Tile, queries: Matrix, scores: Matrix) -> None:
        def stage(key: Value, new: Value) -> None:
            self._keys.stage(key, tile.block.source("k"))
            self._values.stage(key, tile.block.source("v"))

        tile.stage(stage)
        across_keys(tile, queries, self._keys, scores)

    def between_rows(self, tile: Tile, row: Value) -> None:
        """Fetches the next block while this one is worked on."""
        with tile.code.when(tile.first + row < BLOCK):
            tile.block.prefetch("k", BLOCK + tile.first + row, self._keys.size)
            tile.block.prefetch("v", BLOCK + tile.first + row, self._values.size)

    def attend(self, tile: Tile, weights: Matrix, accumulate: Accumulate) -> None:
        over_keys(tile, weights, self._values, functools.partial(accumulate, tile))


class Decode:
    """Few rows: memory is the limit, so K and V are used straight from where they lie."""

    def __init__(self, job: Job, dtype: str, dim: int, v_dim: int) -> None:
        self.weights = Format(job.code, dtype, pairs=False)
        self._code, self._form, self._dim, self._v_dim = job.code, job.form, dim, v_dim

    def score(self, tile: Tile, queries: Matrix, scores: Matrix) -> None:
        """Dot products with the head dimension in the lanes, a register's worth of them summed at once."""
        code, form, source = self._code, self._form, tile.block.source("k")
        step = code.lanes * form.per_word
        tile.stage()

        def square(chunk: Value, row: Value, tall: int) -> None:
            wide = code.lanes // tall
            with code.loop(chunk, chunk + CHUNK, wide) as key:
                sums = [code.variable(code.floats(0.0)) for _ in range(code.lanes)]

                def add(d: Any, count: int) -> None:
                    rows = [queries.get(row + r, d // step) for r in range(tall)]
                    for c in range(wide):
                        x = form.load_words(source(key + c), d, count)
                        for total, query in zip(sums[c::wide], rows, strict=True):
                            total.set(form.dot(x, query, total.get()))

                code.in_steps(0, self._dim, [step], add)
                found = lanes.fold_each([total.get() for total in sums], operator.add)
                for r in range(tall):
                    scores.row(row + r)[key] = found.shuffle(range(r * wide, (r + 1) * wide))
                with code.when(row == 0):
                    for c in range(wide):
                        tile.block.prefetch("v", key + c, self._v_dim)

        with code.loop(*tile.keys, CHUNK) as chunk:
            code.in_steps(0, tile.rows, (4, 2, 1), functools.partial(square, chunk))

    def between_rows(self, tile: Tile, row: Value) -> None:
        pass

    def attend(self, tile: Tile, weights: Matrix, accumulate: Accumulate) -> None:
        code, form, source = self._code, self.weights, tile.block.source("v")
        columns = form.registers(self._v_dim)

        def values(key: Value, column: Any, count: int) -> list[Value]:
            # Only a block of columns known while building can end in a part of a register.
            left = [
                self._v_dim - (column + c) * code.lanes if isinstance(column, int) else code.lanes
                for c in range(count)
            ]
            return [form.load_floats(source(key), (column + c) * code.lanes, left[c]) for c in range(count)]

        finish = functools.partial(accumulate, tile)
        whole = self._v_dim // code.lanes // code.isa.tile[1] * code.isa.tile[1]
        for span in ((0, whole), (whole, columns)):
            gemm(
                code,
                form.dot,
                (0, tile.rows),
                span,
                tile.keys,
                weights.word,
                values,
                finish,
                row_steps=(4, 3, 2, 1),
            )
