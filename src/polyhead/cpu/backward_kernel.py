"""The backward kernel: five matrix products a tile, on the forward kernel's walk.

A job owns the gradient of its queries. The jobs of a K/V head add to its gradients block by block, each
after the one before it, so all threads work even on one head and every sum has a fixed order.
"""

import math
import operator
from typing import Any

from polyhead.cpu import kernel, lanes, maths, read_ahead
from polyhead.cpu.arguments import BACKWARD, BLOCK, CHUNK, PITCH
from polyhead.cpu.code import Code
from polyhead.cpu.gemm import gemm
from polyhead.cpu.kernel import Worker
from polyhead.cpu.layouts import DEPTH, across_keys, over_keys
from polyhead.cpu.operands import Across, Along, Format, Matrix
from polyhead.cpu.storage import Storage
from polyhead.cpu.tiles import Block, Job, Tile
from polyhead.cpu.values import F32, F64, I64, Pointer, Value

_DONE = 2**62  # A job's progress is the first key that it or any job before it may still add to.


def build(code: Code, dtype: str, dim: int, v_dim: int) -> None:
    kernel.define(code, BACKWARD, lambda worker: _backward(worker, dtype, dim, v_dim))


def _backward(worker: Worker, dtype: str, dim: int, v_dim: int) -> None:
    code, form = worker.code, Format(worker.code, dtype)
    job = Job(worker, form, "backward", Storage(worker, form, dim, v_dim))
    rows, sums = _Rows(job, dim, v_dim), _KeyGradients(job, dim, v_dim)
    keys, values = Across(worker, form, BLOCK, dim), Across(worker, form, BLOCK, v_dim)
    keys_along = Along(worker, form, BLOCK, dim)
    products, modified, grads = job.scores(), job.scores(), job.scores()
    weights = code.select(worker.score != 0, modified.data.address, products.data.address).pointer(F32)
    own_tables = worker.tables.pointer(F64) + (worker.thread + 1) * worker.table_size
    real = worker.residue == 0  # A trial finds only the residues, and has no gradients to write to.

    def to_inputs(tile: Tile, ahead: read_ahead.Pacer) -> None:
        with code.when(worker.keep != 0):
            tile.drop(weights)
        with code.when(worker.gradient != 0):
            tile.routine("gradient", job.bits, products.data, grads.data, own_tables.address)
        by_row = _pair_rows(tile, weights, grads) if form.pairs else (weights, grads.data)
        _over_rows(tile, by_row[0], rows.grad_out_along, sums.v)
        _over_rows(tile, by_row[1], rows.q_along, sums.k)
        over_keys(tile, grads, keys_along, lambda r, c, x: rows.grad_q.add(tile.first + r, c, x), ahead)

    with worker.each_job() as claim:
        index = _dealt(job, claim)
        job.start(index)
        rows.stage()
        sums.start(index, real)
        with code.when((worker.follows > 0) & (index >= worker.follows)):
            worker.wait(index - worker.follows, _DONE)  # It adds to the same rows of a bias' gradient.

        with job.each_block(0, worker.keys) as block:
            sums.reach(index, block.key)
            ahead = read_ahead.next_block(block, keys_along, lambda: _dealt(job, worker.claim_early()))

            def stage(key: Value, new: Value) -> None:
                keys.stage(key, block.source("k"))
                values.stage(key, block.source("v"))
                with code.when(real):
                    keys_along.stage(key, block.source("k"))
                    with code.when(new):
                        sums.clear(key)

            with block.each_tile() as tile:
                tile.stage(stage)
                across_keys(tile, rows.q, keys, products)
                across_keys(tile, rows.grad_out, values, grads)
                tile.modify_and_mask(products, weights)
                with code.when(worker.keep != 0):
                    tile.draw_dropout()
                    tile.drop(grads.data)
                with code.when(worker.whole_rows != 0):
                    rows.find_softmax(tile, weights, grads)
                rows.through_softmax(tile, weights, grads)
                code.choose(real, lambda: to_inputs(tile, ahead), lambda: rows.add_residue(tile, grads))
            with code.when(real):
                sums.add(index, block)

        with code.when(real):
            rows.write()
            sums.finish(index)
        with code.when(worker.table_size > 0):
            with code.when(claim > 0):
                worker.wait(_dealt(job, claim - 1), _DONE)
            with code.loop(0, worker.table_size) as at:
                tables = worker.tables.pointer(F64)
                tables[at], own_tables[at] = tables[at] + own_tables[at], 0.0
        (worker.progress + index).release(_DONE)


def _dealt(job: Job, claim: Value) -> Value:
    """The job that is handed out at this turn: those of `abreast` heads alternate."""
    worker = job.worker
    first = claim // (worker.abreast * job.per_head) * worker.abreast
    heads, rest = (
        job.code.min(worker.abreast, worker.jobs // job.per_head - first),
        claim - first * job.per_head,
    )
    return (first + rest % heads) * job.per_head + rest // heads


def _over_rows(tile: Tile, by_row: Pointer, rows: Along, out: Matrix) -> None:
    """Adds to each key's gradient the tile's rows, summed with that key's column of `by_row`."""
    per_word = rows.form.per_word
    first, depth = tile.first // per_word, (tile.rows + (per_word - 1)) // per_word

    def left(key: Any, t: Value) -> Value:
        return by_row[t * (PITCH * per_word) + key]

    def right(t: Value, column: Any, count: int) -> list[Value]:
        return rows(first + t, column, count)

    gemm(tile.code, rows.form.dot, tile.even_keys, (0, rows.columns), (0, depth), left, right, out.add)


def _pair_rows(tile: Tile, weights: Pointer, grads: Matrix) -> tuple[Pointer, Pointer]:
    """Gives both tiles in bfloat16 with two rows to a word, and leaves `grads` with two keys to a word."""
    code, width = tile.code, tile.code.lanes
    with code.when(tile.rows % 2 == 1), code.loop(*tile.keys, width) as key:
        for data in (weights, grads.data):
            data[tile.rows * PITCH + key] = code.floats(0.0)
    with code.loop(0, tile.rows, 2) as row, code.loop(*tile.keys, width) as key:
        at = row * PITCH + key
        both = [
            lanes.narrow_two(data.load(at, width), data.load(at + PITCH, width))
            for data in (weights, grads.data)
        ]
        for r, rounded in enumerate(both):
            weights[at + r * PITCH] = rounded.shuffle(lanes.zip_order(width, 0, width)).view(F32)
            grads.row(row + r).view(rounded.element)[key] = both[1].shuffle(range(r * width, (r + 1) * width))
    return weights, weights + PITCH


class _Rows:
    """A job's queries and output gradients in both forms, their softmax statistics and their gradient."""

    def __init__(self, job: Job, dim: int, v_dim: int) -> None:
        self.job, self.code, self.dim, self.v_dim = job, job.code, dim, v_dim
        worker, form, most = job.worker, job.form, job.most_rows
        self.q, self.grad_out = (Matrix(worker, most, form.words(size)) for size in (dim, v_dim))
        self.q_along, self.grad_out_along = (Along(worker, form, most, size) for size in (dim, v_dim))
        self._parts = ("out", "remainder") if form.itemsize == 2 else ("out",)  # Their sum is the output.
        self._addresses = {
            name: worker.scratch(I64, most + CHUNK) for name in ("q", "grad_out", *self._parts)
        }
        self._pair = [Across(worker, form, CHUNK, v_dim) for _ in range(2)]
        self.grad_q = Matrix(worker, most, dim)
        self._shifts, self._inverses, self._means = (worker.scratch(F32, most) for _ in range(3))

    def _source(self, name: str, row: Value) -> Pointer:
        """Rows that saw no key read as zeros, whatever they hold, and so do those past the last."""
        return self._addresses[name][row].pointer(self.job.form.stored)

    def stage(self) -> None:
        job, code, form = self.job, self.code, self.job.form
        with code.loop(0, job.rows) as row:
            stats = job.stats(row, self.v_dim)
            self._shifts[row], self._inverses[row], self._means[row] = stats[0], stats[1], 0.0
            for name, table in self._addresses.items():
                source = stats + 2 if name == "remainder" else job.row(name, row)
                table[row] = code.select(stats[1] == 0.0, job.zeros.address, source.address)
            self.q.stage(form, row, self._source("q", row), self.dim)
            self.grad_out.stage(form, row, self._source("grad_out", row), self.v_dim)
            self.grad_q.clear(row)
        for table in self._addresses.values():
            table[job.rows] = job.zeros.address.splat(CHUNK)
        with code.when(job.worker.whole_rows == 0):
            self._find_means()
        self.q_along.stage(0, lambda row: self._source("q", row), job.rows)
        self.grad_out_along.stage(0, lambda row: self._source("grad_out", row), job.rows)

    def _find_means(self) -> None:
        """The mean of the weights' gradients under the weights, which is grad_out . out. It is summed just
        as those gradients are, so that the two cancel exactly in a row whose weight is all on one key."""
        job, code, (grad_out, out) = self.job, self.code, self._pair
        with code.loop(0, job.rows, CHUNK) as first:
            grad_out.stage(code.value(0), lambda row: self._source("grad_out", first + row))
            self._means[first] = code.value(0.0, F32, CHUNK)
            for name in self._parts:
                out.stage(code.value(0), lambda row, name=name: self._source(name, first + row))  # type: ignore[misc]
                with code.loop(0, out.columns) as column, code.loop(0, out.depth, DEPTH) as start:
                    part, at = code.variable(code.floats(0.0)), first + column * code.lanes
                    with code.loop(start, code.min(start + DEPTH, out.depth)) as t:
                        part.set(job.form.dot(out(t, column, 1)[0], grad_out(t, column, 1)[0], part.get()))
                    self._means[at] = self._means.load(at, code.lanes) + part.get()
        with code.loop(0, job.rows) as row:
            self._take_grad_lse(row)

    def _take_grad_lse(self, row: Value) -> None:
        grad_lse = self.job.worker.grad_lse
        with self.code.when((grad_lse != 0) & (self._inverses[row] != 0.0)):
            self._means[row] = self._means[row] - grad_lse.pointer(F32)[self.job.row_number(row)]

    def _exp(self, scores: Pointer, row: Value, column: Value, shift: Value) -> Value:
        x = scores.load(row * PITCH + column * self.code.lanes, self.code.lanes)
        return maths.softmax_exp2((x - shift) * self.job.to_exp2, self.job.form.degree)

    def find_softmax(self, tile: Tile, scores: Pointer, grads: Matrix) -> None:
        """The statistics and means of rows whose keys all lie in this tile, as the plain formula has them."""
        code = self.code
        with code.loop(0, tile.rows) as row, code.when(self._inverses[tile.first + row] != 0.0):
            top, total, dot = (code.variable(code.floats(x)) for x in (-math.inf, 0.0, 0.0))
            with code.loop(*tile.columns) as column:
                top.set(code.max(scores.load(row * PITCH + column * code.lanes, code.lanes), top.get()))
            at, shift = tile.first + row, lanes.fold(top.get(), code.max)
            with code.loop(*tile.columns) as column:
                weight = self._exp(scores, row, column, shift)
                total.set(total.get() + weight)
                dot.set(code.fma(weight, grads.get(row, column), dot.get()))
            whole, weighted = (lanes.fold(x.get(), operator.add) for x in (total, dot))
            self._shifts[at], self._inverses[at] = shift, 1.0 / whole
            self._means[at] = weighted / whole * self.job.worker.keep_scale
            self._take_grad_lse(at)

    def through_softmax(self, tile: Tile, scores: Pointer, grads: Matrix) -> None:
        """Overwrites scores with weights, and the weights' gradients with those of the scores."""
        code, keep_scale = self.code, self.job.worker.keep_scale
        with code.loop(0, tile.rows) as row:
            shift, inverse, mean = (
                x[tile.first + row].splat(code.lanes) for x in (self._shifts, self._inverses, self._means)
            )
            with code.loop(*tile.columns) as column:
                scores[row * PITCH + column * code.lanes] = weight = (
                    self._exp(scores, row, column, shift) * inverse
                )
                grads.set(row, column, weight * code.fma(grads.get(row, column), keep_scale, -mean))

    def add_residue(self, tile: Tile, grads: Matrix) -> None:
        """Sums each row's score gradients. With an exact mean they would come to zero."""
        code = self.code
        with code.loop(0, tile.rows) as row, code.loop(*tile.columns) as column:
            residue = self.job.worker.residue.pointer(F32) + self.job.row_number(tile.first + row)
            residue[0] = residue[0] + lanes.fold(grads.get(row, column), operator.add)

    def write(self) -> None:
        job, code = self.job, self.code
        with code.loop(0, job.rows) as row:
            out, blind = job.row("grad_q", row), self._inverses[row] == 0.0
            scale = job.worker.scale
            job.form.store_floats(
                out,
                self.dim,
                lambda d: code.select(blind, 0.0, self.grad_q.get(row, d // code.lanes) * scale),
            )


class _KeyGradients:
    """The gradients of K and V: a job's part for one block, and the float32 sums of a whole head.

    Heads take turns in a ring of `slots` such sums. A head's first job clears them and its last one writes
    them out.
    """

    def __init__(self, job: Job, dim: int, v_dim: int) -> None:
        self.job, self.code, self.worker, self.sizes = job, job.code, job.worker, (dim, v_dim)
        self.k, self.v = (Matrix(job.worker, BLOCK, size) for size in self.sizes)
        self._pitch = self.k.pitch + self.v.pitch

    def _sums(self, key: Any) -> tuple[Pointer, Pointer]:
        row = self._head_sums + key * self._pitch
        return row, row + self.k.pitch

    def start(self, index: Value, real: Value) -> None:
        job, code, worker = self.job, self.code, self.worker
        self._head_sums = worker.sums.pointer(F32) + job.head % worker.slots * worker.keys * self._pitch
        with code.when(real & (job.turn == 0)):
            with code.when(job.head >= worker.slots):
                worker.wait(index - (worker.slots - 1) * job.per_head - 1, _DONE)
            with code.loop(0, worker.keys * self._pitch, code.lanes) as at:
                self._head_sums[at] = code.floats(0.0)

    def clear(self, first: Value) -> None:
        with self.code.loop(first, first + CHUNK) as key:
            self.k.clear(key)
            self.v.clear(key)

    def reach(self, index: Value, key: Value) -> None:
        """Lets the next job add to the keys before `key`, as far as the jobs before this one do."""
        code, progress = self.code, self.worker.progress
        before = code.choose(self.job.turn > 0, (progress + (index - 1)).acquire, lambda: key)
        (progress + index).release(code.min(before, key))

    def add(self, index: Value, block: Block) -> None:
        code = self.code
        with code.when(self.job.turn > 0):
            self.worker.wait(index - 1, block.key + BLOCK)
        with code.loop(0, block.count) as key, code.when(block.was_staged(key // CHUNK)):
            for part, sums in zip((self.k, self.v), self._sums(block.key + key), strict=True):
                for column in range(part.registers):
                    at = column * code.lanes
                    sums[at] = sums.load(at, code.lanes) + part.get(key, column)

    def finish(self, index: Value) -> None:
        job, code, worker = self.job, self.code, self.worker
        self.reach(index, code.value(_DONE - 1))
        with code.when(job.turn > 0):
            worker.wait(index - 1, _DONE)
        with code.when(job.turn == job.per_head - 1), code.loop(0, worker.keys) as key:

            def write(name: str, sums: Pointer, size: int, factor: Value) -> None:
                row = worker.row(name, job.form.stored, job.b, job.kv_head, key)
                job.form.store_floats(row, size, lambda d: sums.load(d, code.lanes) * factor)

            write("grad_k", self._sums(key)[0], self.sizes[0], worker.scale)
            write("grad_v", self._sums(key)[1], self.sizes[1], worker.keep_scale)
