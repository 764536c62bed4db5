"""The backward kernel: five matrix products a tile, on the forward kernel's walk.

A job owns the gradient of its queries. The jobs of a K/V head add to its gradients block by block, each
after the one before it, so all threads work even on one head and every sum has a fixed order.
"""

from typing import Any

from polyhead.cpu import kernel, lanes, read_ahead
from polyhead.cpu.arguments import BACKWARD, BLOCK, PITCH
from polyhead.cpu.backward_keys import DONE, KeyGradients
from polyhead.cpu.backward_rows import QueryRows
from polyhead.cpu.code import Code
from polyhead.cpu.gemm import gemm
from polyhead.cpu.kernel import Worker
from polyhead.cpu.layouts import across_keys, over_keys
from polyhead.cpu.operands import Across, Along, Format, Matrix
from polyhead.cpu.storage import Storage
from polyhead.cpu.tiles import Job, Tile
from polyhead.cpu.values import F32, F64, Pointer, Value


def build(code: Code, dtype: str, dim: int, v_dim: int) -> None:
    kernel.define(code, BACKWARD, lambda worker: _backward(worker, dtype, dim, v_dim))


def _backward(worker: Worker, dtype: str, dim: int, v_dim: int) -> None:
    code, form = worker.code, Format(worker.code, dtype)
    job = Job(worker, form, "backward", Storage(worker, form, dim, v_dim))
    rows, sums = QueryRows(job, dim, v_dim), KeyGradients(job, dim, v_dim)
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
            worker.wait(index - worker.follows, DONE)  # It adds to the same rows of a bias' gradient.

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
                worker.wait(_dealt(job, claim - 1), DONE)
            with code.loop(0, worker.table_size) as at:
                tables = worker.tables.pointer(F64)
                tables[at], own_tables[at] = tables[at] + own_tables[at], 0.0
        (worker.progress + index).release(DONE)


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
