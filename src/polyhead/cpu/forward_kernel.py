"""The forward kernel: FlashAttention's running softmax, in a layout for many rows and one for few."""

import math
import operator
from typing import Any

from polyhead.cpu import kernel, lanes, maths
from polyhead.cpu.arguments import BLOCK, FORWARD, PITCH, stats_width
from polyhead.cpu.code import Code
from polyhead.cpu.integer_decode import IntegerDecode
from polyhead.cpu.kernel import Worker
from polyhead.cpu.layouts import Decode, Prefill
from polyhead.cpu.operands import Format, Matrix
from polyhead.cpu.storage import Storage
from polyhead.cpu.tiles import Job, Tile
from polyhead.cpu.values import F32, Pointer, Value


def build(code: Code, layout: str, dtype: str, dim: int, v_dim: int, storage: str = "") -> None:
    """K and V are tensors, or with a `storage` of "pages" or "int8" they lie in a cache."""
    kernel.define(code, FORWARD, lambda worker: _forward(worker, layout, dtype, dim, v_dim, storage))


def _forward(worker: Worker, layout: str, dtype: str, dim: int, v_dim: int, storage: str) -> None:
    code, form = worker.code, Format(worker.code, dtype)
    job = Job(worker, form, layout, Storage(worker, form, dim, v_dim, storage))
    few_rows = IntegerDecode if storage == "int8" and form.pairs else Decode

    def upcoming() -> Value:
        """The rows of this thread's next job."""
        in_hand = ((index + 1) % worker.jobs_at_once != 0) & (index + 1 < worker.jobs)
        return code.choose(in_hand, lambda: index + 1, worker.claim_early) // worker.splits

    products = (Prefill if layout == "prefill" else few_rows)(job, dim, v_dim, upcoming)
    queries, scores = Matrix(worker, job.most_rows, form.words(dim)), job.scores()
    softmax = _RunningSoftmax(job, v_dim)

    with worker.each_job(worker.jobs_at_once) as index:
        job.start(index // worker.splits)
        products.look_ahead()
        with code.loop(0, job.rows) as row:
            queries.stage(form, row, job.row("q", row), dim)
            softmax.reset(row)
        products.start(queries)

        start = index % worker.splits * worker.split_keys
        with job.each_block(start, code.min(start + worker.split_keys, worker.keys)) as block:
            products.enter(block)
            with block.each_tile() as tile:
                products.score(tile, queries, scores)
                tile.modify_and_mask(scores, scores.data)
                softmax.raise_peaks(tile, scores)
                softmax.weigh(tile, scores)
                products.attend(tile, scores, softmax.sums, softmax.decays)

        last = code.choose(worker.splits > 1, lambda: softmax.merge_splits(index), lambda: code.value(True))
        with code.when(last):
            softmax.write()


class _RunningSoftmax:
    """For each row of a job: its largest score so far, and its sums of weights and of weighted values."""

    def __init__(self, job: Job, v_dim: int) -> None:
        self.job, self.code, self.form, self.v_dim = job, job.code, job.form, v_dim
        worker, width = job.worker, job.code.lanes
        self.peaks = worker.scratch(F32, job.most_rows)
        self.totals = Matrix(worker, job.most_rows, width)  # The lanes are added up only at the end.
        self.sums = Matrix(worker, job.most_rows, v_dim)
        self._tops = Matrix(worker, job.tile_rows, width)
        self._shifts, self.decays = (worker.scratch(F32, job.tile_rows) for _ in range(2))

    def reset(self, row: Value) -> None:
        self.peaks[row] = -math.inf
        self.totals.clear(row)
        self.sums.clear(row)

    def _weight(self, score: Value, shift: Value) -> Value:
        # Subtracting first keeps huge scores finite; one fused multiply-add would not.
        return maths.softmax_exp2(
            ((score - shift) * self.job.to_exp2).splat(self.code.lanes), self.form.degree
        )

    def _shift(self, peak: Value) -> Value:
        return self.code.select(peak == -math.inf, 0.0, peak)

    def _per_row(self, tile: Tile, body: Any) -> None:
        """`body(row, each_column)`, unrolled over the columns when the tile has them all."""
        code, full = self.code, BLOCK // self.code.lanes

        def whole() -> None:
            with code.loop(0, tile.rows) as row:
                body(row, lambda visit: visit(0, full))

        def trimmed() -> None:
            with code.loop(0, tile.rows) as row:
                body(row, lambda visit: code.in_steps(*tile.columns, [1], visit))

        code.choose(tile.columns[1] - tile.columns[0] == full, whole, trimmed)

    def raise_peaks(self, tile: Tile, scores: Matrix) -> None:
        """Takes in the tile's largest scores, and finds by how much each row's sums decay."""
        code, width = self.code, self.code.lanes

        def find_top(row: Value, each_column: Any) -> None:
            top = code.variable(code.floats(-math.inf))

            def visit(column: Any, count: int) -> None:
                largest = lanes.tree([scores.get(row, column + c) for c in range(count)], code.max)
                top.set(code.max(largest, top.get()))

            each_column(visit)
            self._tops.set(row, 0, top.get())

        self._per_row(tile, find_top)
        with code.loop(0, tile.rows, width) as row:
            old = self.peaks.load(tile.first + row, width)
            new = code.max(lanes.fold_each([self._tops.get(row + r, 0) for r in range(width)], code.max), old)
            self.peaks[tile.first + row], self._shifts[row] = new, self._shift(new)
            self.decays[row] = self._weight(old, self._shift(new))

    def weigh(self, tile: Tile, scores: Matrix) -> None:
        """Overwrites the scores with their weights, as words for the next product."""
        code, form = self.code, self.form
        weights = scores.data.view(form.stored if form.pairs else F32)

        def weigh_row(row: Value, each_column: Any) -> None:
            shift, out = self._shifts[row].splat(code.lanes), weights + row * (PITCH * form.per_word)
            total = code.variable(self.totals.get(tile.first + row, 0) * self.decays[row])

            def visit(column: Any, count: int) -> None:
                found = [self._weight(scores.get(row, column + c), shift) for c in range(count)]
                total.set(total.get() + lanes.tree(found, operator.add))
                step = min(form.per_word, count)
                for c in range(0, count, step):
                    words = (
                        lanes.narrow_two(*found[c : c + 2])
                        if step == 2
                        else lanes.narrow(found[c], out.element)
                    )
                    out[(column + c) * code.lanes] = words

            each_column(visit)
            self.totals.set(tile.first + row, 0, total.get())

        self._per_row(tile, weigh_row)
        with code.when(self.job.worker.keep != 0):
            tile.draw_dropout()
            tile.drop(weights, PITCH * form.per_word)

    def merge_splits(self, index: Value) -> Value:
        """Shares this split's state. The last split to finish merges all, in order, and gives true."""
        code, job, worker, width = self.code, self.job, self.job.worker, self.code.lanes
        registers = range(self.sums.registers)

        def shared(split: Value, row: Value) -> Pointer:
            return worker.shared + (
                worker.mask_bytes // 4 + (split * job.rows + row) * (self.sums.pitch + 2 * width)
            )

        with code.loop(0, job.rows) as row:
            state = [self.peaks[row], self.totals.get(row, 0), *(self.sums.get(row, c) for c in registers)]
            for at, x in enumerate(state):
                shared(index, row)[at * width] = x
        first = index - index % worker.splits
        last = (worker.progress + index // worker.splits).fetch_add(1) == worker.splits - 1
        with code.when(last), code.loop(0, job.rows) as row:
            self.reset(row)
            with code.loop(first, first + worker.splits) as split:
                self.peaks[row] = code.max(shared(split, row)[0], self.peaks[row])
            with code.loop(first, first + worker.splits) as split:
                part = shared(split, row)
                share = self._weight(part[0], self._shift(self.peaks[row]))
                self.totals.add(row, 0, part.load(width, width) * share)
                for c in registers:
                    self.sums.add(row, c, part.load((c + 2) * width, width) * share)
        return last

    def write(self) -> None:
        """The output and, if asked for, the log-sum-exp and what the backward pass needs."""
        code, job, worker, width = self.code, self.job, self.job.worker, self.code.lanes
        inverses, logs = self.decays, self._shifts
        with code.loop(0, job.rows, width) as first:
            total = lanes.fold_each([self.totals.get(first + r, 0) for r in range(width)], operator.add)
            inverses[0] = code.select(total == 0.0, 0.0, 1.0 / total)
            with code.when(worker.lse != 0):
                logs[0] = code.fma(self.peaks.load(first, width), job.unit, maths.log(total))
            with code.loop(first, code.min(first + width, job.rows)) as row:
                inverse = inverses[row - first]
                factor, blind = inverse * worker.keep_scale, (inverse == 0.0).splat(width)

                def exact(d: int) -> Value:
                    return code.select(blind, 0.0, self.sums.get(row, d // width) * factor)

                def remainder(d: int) -> Value:
                    x = exact(d)
                    return x - lanes.widen(lanes.narrow(x, job.form.stored))

                job.form.store_floats(job.row("out", row), self.v_dim, exact)
                with code.when(worker.lse != 0):
                    worker.lse.pointer(F32)[job.row_number(row)] = logs[row - first]
                with code.when(worker.stats != 0):
                    stats = job.stats(row, self.v_dim)
                    stats[0], stats[1] = self._shift(self.peaks[row]), inverse
                    if job.form.itemsize == 2:
                        stats[stats_width(2, self.v_dim) - 1] = 0.0  # An odd size leaves half of it.
                        job.form.store_floats((stats + 2).view(job.form.stored), self.v_dim, remainder)
