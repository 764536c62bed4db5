"""The forward kernel's two matrix products, arranged for many rows and for few."""

import functools
from collections.abc import Callable
from typing import Any

from polyhead.cpu import lanes, read_ahead
from polyhead.cpu.arguments import BLOCK, CHUNK
from polyhead.cpu.gemm import gemm
from polyhead.cpu.operands import Across, Along, Matrix
from polyhead.cpu.tiles import Block, Job, Rows, Tile
from polyhead.cpu.values import Pointer, Value

DEPTH = 128  # Longer dot products are summed in parts, which rounds less and keeps a panel in the cache.
_RUN = 8  # Registers of a key that decoding reads in a row.


def across_keys(tile: Tile, rows: Matrix, keys: Across, out: Matrix) -> None:
    """A tile of dot products between the job's rows and the block's."""

    def left(row: Any, t: Value) -> Value:
        return rows.word(tile.first + row, t)

    code = tile.code
    if keys.depth <= DEPTH:
        gemm(code, keys.form.dot, tile.even_rows, tile.columns, (0, keys.depth), left, keys, out.set)
        return
    with code.loop(0, keys.depth, DEPTH) as first:

        def add(row: Any, column: Any, x: Value) -> None:
            out.set(row, column, code.select(first == 0, x, out.get(row, column) + x))

        depth = (first, code.min(first + DEPTH, keys.depth))
        gemm(code, keys.form.dot, tile.even_rows, tile.columns, depth, left, keys, add)


def over_keys(
    tile: Tile,
    weights: Matrix,
    keys: Along,
    finish: Callable[[Any, Any, Value], None],
    ahead: read_ahead.Pacer,
) -> None:
    """For each of the tile's rows, the block's rows summed with its weights."""
    depth = (tile.keys[0] // keys.form.per_word, tile.even_keys[1] // keys.form.per_word)
    sizes = tile.even_rows, (0, keys.columns), depth
    gemm(tile.code, keys.form.dot, *sizes, weights.word, keys, finish, each_step=ahead.advance)


class Products:
    """A layout has `score` and `attend`, and may prepare for them."""

    def look_ahead(self) -> None:
        """Before a job's queries are staged."""

    def start(self, queries: Matrix) -> None:
        """At the start of a job, whose queries have been staged."""

    def enter(self, block: Block) -> None:
        """Before the tiles of a block."""


class Prefill(Products):
    """Many rows: arithmetic is the limit, so each block of K and V is staged in the GEMM's best form."""

    def __init__(self, job: Job, dim: int, v_dim: int, upcoming: Callable[[], Value]) -> None:
        self._upcoming = upcoming
        self._keys = Across(job.worker, job.form, BLOCK, dim)
        self._values = Along(job.worker, job.form, BLOCK, v_dim)

    def enter(self, block: Block) -> None:
        self._ahead = read_ahead.next_block(block, self._values, self._upcoming)

    def score(self, tile: Tile, queries: Matrix, scores: Matrix) -> None:
        def stage(key: Value, new: Value) -> None:
            self._keys.stage(key, tile.block.source("k"))
            self._values.stage(key, tile.block.source("v"))

        tile.stage(stage)
        across_keys(tile, queries, self._keys, scores)

    def attend(self, tile: Tile, weights: Matrix, sums: Matrix, decays: Pointer) -> None:
        def accumulate(row: Any, column: Any, weighted: Value) -> None:
            sums.set(
                tile.first + row,
                column,
                tile.code.fma(sums.get(tile.first + row, column), decays[row], weighted),
            )

        over_keys(tile, weights, self._values, accumulate, self._ahead)


class Decode(Products):
    """Few rows: memory is the limit, so K and V are used straight from where they lie, in order."""

    def __init__(self, job: Job, dim: int, v_dim: int, upcoming: Callable[[], Value]) -> None:
        self._job, self._upcoming = job, upcoming
        self._code, self._form, self._dim, self._v_dim = job.code, job.form, dim, v_dim
        self._columns = job.form.registers(v_dim)
        self._ahead = {name: read_ahead.JustAhead(job, name) for name in "kv"}

    def look_ahead(self) -> None:
        self._following = Rows(self._job, self._upcoming())
        read_ahead.next_rows(self._job, self._following)

    def score(self, tile: Tile, queries: Matrix, scores: Matrix) -> None:
        """Dot products with the head dimension in the lanes, a register's worth of them summed at once."""
        code, form, source = self._code, self._form, tile.block.source("k")
        step = code.lanes * form.per_word

        def stage(key: Value, new: Value) -> None:
            for ahead in self._ahead.values():
                ahead.stage(tile.block, key, self._following)

        tile.stage(stage)

        def square(chunk: Value, row: Value, tall: int) -> None:
            wide = code.lanes // tall
            with code.loop(chunk, code.min(chunk + CHUNK, tile.block.count), wide) as key:
                sums = [code.variable(code.floats(0.0)) for _ in range(code.lanes)]

                def add_run(first: Any, count: int) -> None:
                    for c in range(wide):
                        run = source(key + c) + first
                        self._ahead["k"].fetch(key + c, first, count)
                        for d in range(0, count, step):
                            x = form.load_words(run, d, count - d)
                            for r, total in enumerate(sums[c::wide]):
                                total.set(form.dot(x, queries.get(row + r, (first + d) // step), total.get()))

                code.in_steps(0, self._dim, [_RUN * step], add_run)
                found = lanes.fold_each([total.get() for total in sums], form.add)
                for r in range(tall):
                    scores.row(row + r)[key] = found.shuffle(range(r * wide, (r + 1) * wide))

        with code.loop(*tile.keys, CHUNK) as chunk:
            code.in_steps(0, tile.rows, (4, 2, 1), functools.partial(square, chunk))

    def attend(self, tile: Tile, weights: Matrix, sums: Matrix, decays: Pointer) -> None:
        code, form, source = self._code, self._form, tile.block.source("v")
        with code.loop(0, tile.rows) as row:
            for column in range(self._columns):
                sums.set(row, column, sums.get(row, column) * decays[row])

        def values(t: Value, column: Any, count: int) -> list[Value]:
            # The second span is at most one step, so columns that end in a part of a register are known.
            size = self._v_dim - column * code.lanes if isinstance(column, int) else count * code.lanes
            size = min(size, count * code.lanes)
            for r in range(form.per_word):
                self._ahead["v"].fetch(t * form.per_word + r, column * code.lanes, size)
            return form.load_along(lambda key: source(key) + column * code.lanes, t, size)

        stop = tile.even_keys[1] // form.per_word
        with code.loop(tile.keys[0] // form.per_word, stop, CHUNK) as t:
            depth = (t, code.min(t + CHUNK, stop))
            left, finish = self._sides(tile, weights, sums, depth)

            def product(heights: tuple[int, ...], width: int) -> None:
                whole, block = self._v_dim // code.lanes // width * width, (heights[0], width)
                for span in ((0, whole), (whole, self._columns)):
                    gemm(
                        code, form.dot, (0, tile.rows), span, depth, left, values, finish, heights, tile=block
                    )

            # A lone row takes a wide panel, or its few sums would wait for themselves.
            height, width = code.isa.tile
            code.choose(
                tile.rows == 1, lambda: product((1,), _RUN), lambda: product((height, 4, 3, 2, 1), width)
            )

    def _sides(
        self, tile: Tile, weights: Matrix, sums: Matrix, depth: tuple[Value, Value]
    ) -> tuple[Any, Any]:
        """The `left` and `finish` of the product over these words of the weights."""
        return weights.word, sums.add
