"""The backward kernel's side of the queries."""

import math
import operator

from polyhead.cpu import lanes, maths
from polyhead.cpu.arguments import CHUNK, PITCH
from polyhead.cpu.layouts import DEPTH
from polyhead.cpu.operands import Across, Along, Matrix
from polyhead.cpu.tiles import Job, Tile
from polyhead.cpu.values import F32, I64, Pointer, Value


class QueryRows:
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
