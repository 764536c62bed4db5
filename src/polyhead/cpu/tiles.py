"""A job's walk over its tiles, which the forward and backward kernels share.

A job is a run of rows that use one K/V head. Rows count through the heads of the group first, then through
the queries, so a group reads its keys once. Keys lie across the lanes. The job visits each block of keys
that the mask leaves, and in it each tile of its rows.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from polyhead.cpu.arguments import BLOCK, CHUNK, JOB_ROWS, PITCH, TILE_ROWS, stats_width
from polyhead.cpu.kernel import Worker
from polyhead.cpu.operands import Format, Matrix, Source
from polyhead.cpu.routines import EMPTY, FULL, PARTIAL, WORDS
from polyhead.cpu.storage import Storage
from polyhead.cpu.values import BOOL, F32, I16, I32, I64, Pointer, Value
from polyhead.cpu.verdicts import KEPT, Verdicts
from polyhead.validate import MAX_HEAD_SIZE


class Rows:
    """Where a job lies. Those of a K/V head run from its last rows, the longest if causal, to its first."""

    def __init__(self, job: "Job", index: Value) -> None:
        self._worker, self._stored = job.worker, job.form.stored
        self.head, self.turn = index // job.per_head, index % job.per_head
        self.b, self.kv_head = self.head // job.worker.kv_heads, self.head % job.worker.kv_heads
        self.first = (job.per_head - 1 - self.turn) * job.worker.job_rows

    def locate(self, name: str, row: Value) -> Pointer:
        group, at = self._worker.group, self.first + row
        return self._worker.row(name, self._stored, self.b, self.kv_head * group + at % group, at // group)


class Job:
    def __init__(self, worker: Worker, form: Format, layout: str, storage: Storage) -> None:
        self.worker, self.code, self.form, self.storage = worker, worker.code, form, storage
        self.most_rows, self.tile_rows = JOB_ROWS[layout], TILE_ROWS[layout]
        self.heads, self.queries = (worker.scratch(I64, self.most_rows) for _ in range(2))
        self.bits, self.kept = (worker.scratch(I16, self.tile_rows * WORDS) for _ in range(2))
        self._staged = worker.scratch(I32, WORDS)  # For each chunk, the keys that it was staged with.
        self._addresses = {name: worker.scratch(I64, BLOCK) for name in ("k", "v")}
        self.zeros = worker.scratch(F32, MAX_HEAD_SIZE)
        self.zeros[0] = self.code.value(0.0, F32, MAX_HEAD_SIZE)
        self.verdicts = Verdicts(worker, self.tile_rows)
        self.per_head = (worker.queries * worker.group + worker.job_rows - 1) // worker.job_rows
        # Scores are scaled by the score routine if there is one, and otherwise only inside exp2.
        self.unit = self.code.select(worker.score != 0, 1.0, worker.scale)
        self.to_exp2 = self.unit * math.log2(math.e)

    def scores(self) -> Matrix:
        """Room for a tile."""
        return Matrix(self.worker, self.tile_rows, PITCH)

    def start(self, index: Value) -> None:
        worker, code, place = self.worker, self.code, Rows(self, index)
        self.head, self.turn, self.b, self.kv_head = place.head, place.turn, place.b, place.kv_head
        self.first = first = place.first
        self.rows = code.min(worker.job_rows, worker.queries * worker.group - first)
        member, query = code.variable(first % worker.group), code.variable(first // worker.group)
        with code.loop(0, self.rows) as row:
            self.heads[row], self.queries[row] = self.kv_head * worker.group + member.get(), query.get()
            wraps = member.get() + 1 == worker.group
            member.set(code.select(wraps, 0, member.get() + 1))
            query.set(query.get() + wraps.to(I64))

    def row(self, name: str, row: Value) -> Pointer:
        """One of the job's rows in q or a tensor shaped like it."""
        return self.worker.row(name, self.form.stored, self.b, self.heads[row], self.queries[row])

    def row_number(self, row: Value) -> Value:
        """Where the row is in a contiguous (batch, heads, queries) tensor."""
        worker = self.worker
        return (self.b * worker.kv_heads * worker.group + self.heads[row]) * worker.queries + self.queries[
            row
        ]

    def stats(self, row: Value, v_dim: int) -> Pointer:
        return self.worker.stats.pointer(F32) + self.row_number(row) * stats_width(self.form.itemsize, v_dim)

    def routine(self, name: str, first: Any, rows: Value, key: Value, count: Value, *arrays: Any) -> Value:
        """Calls one of the graph's routines; see `polyhead.cpu.routines`."""
        worker, pointers = (
            self.worker,
            (self.worker.status, self.heads + first, self.queries + first, *arrays),
        )
        addresses = [x.address if isinstance(x, Pointer) else x for x in pointers]
        return self.code.call(getattr(worker, name), I64, worker.values, self.b, rows, key, count, *addresses)

    @contextmanager
    def each_block(self, start: Any, stop: Value) -> Iterator["Block"]:
        code, key = self.code, self.code.variable(start)

        def more() -> Value:
            with code.when((self.worker.seek != 0) & (key.get() + BLOCK < stop)):
                known = self.verdicts.read(self.verdicts.tile(self.b, self.first, key.get()))
                with code.when((known == PARTIAL) | (known == EMPTY)):
                    key.set(self.routine("seek", 0, self.rows, key.get(), stop - key.get()))
            return (key.get() < stop) & self.worker.going()

        with code.repeat(more):
            self._staged[0] = code.value(0, I32, WORDS)
            block = Block(self, key.get(), code.min(stop - key.get(), BLOCK))
            yield block
            key.set(block.key + BLOCK)


class Block:
    """Up to BLOCK keys, from `key` on."""

    def __init__(self, job: Job, key: Value, count: Value) -> None:
        self.job, self.code, self.key, self.count = job, job.code, key, count
        left = job.code.max(job.code.min(count - job.code.iota(WORDS) * CHUNK, CHUNK), 0).to(I32)
        self.valid = ((job.code.value(1, I32, WORDS) << left) - 1).to(I16)  # A bit for each key that exists.

    def source(self, name: str) -> Source:
        """The rows of k or v by their number in the block. Those that the tile does not see read as zeros,
        so that a NaN in padding has no effect."""
        return lambda key: self.job.storage.open(name, self.job._addresses[name][key])

    def row(self, name: str, key: Any) -> Pointer:
        """One of k or v, counted from this block's first."""
        return self.job.storage.row(name, self.job.b, self.job.kv_head, self.key + key)

    def was_staged(self, chunk: Value) -> Value:
        return self.job._staged[chunk] != 0

    @contextmanager
    def each_tile(self) -> Iterator["Tile"]:
        """The tiles in which some row sees some key."""
        job, code = self.job, self.code
        with code.loop(0, job.rows, job.tile_rows) as first:
            rows = code.min(job.rows - first, job.tile_rows)
            some, every = self._find_bits(first, rows)
            with code.when((some != 0).any()):
                yield Tile(self, first, rows, some, every)

    def _find_bits(self, first: Value, rows: Value) -> tuple[Value, Value]:
        """Fills in the job's bits for a tile, and gives the keys that some and that all of its rows see."""
        job, code = self.job, self.code
        tile = job.verdicts.tile(job.b, job.first + first, self.key)
        state, fresh = code.variable(FULL), code.variable(False)
        with code.when(job.worker.mask != 0):
            state.set(job.verdicts.read(tile).to(I64))
            with code.when(state.get() == PARTIAL):
                state.set(job.routine("mask", first, rows, self.key, self.count, job.bits))
                fresh.set(True)
        some, every = (
            code.variable(code.select(state.get() == FULL, self.valid, 0)),
            code.variable(self.valid),
        )
        with code.when(state.get() == FULL), code.loop(0, rows) as row:
            job.bits[row * WORDS] = self.valid
        with code.when((state.get() == PARTIAL) | (state.get() == KEPT)):
            source = code.select(fresh.get(), job.bits.address, job.verdicts.bits(tile).address).pointer(I16)
            with code.loop(0, rows) as row:
                job.bits[row * WORDS] = bits = source.load(row * WORDS, WORDS)
                some.set(some.get() | bits)
                every.set(every.get() & bits)
        with code.when(fresh.get()):
            empty = (some.get() == 0).all()
            job.verdicts.write(tile, rows, job.bits, empty, ~empty & (every.get() == self.valid).all())
        return some.get(), every.get()


class Tile:
    """Some rows of a job against a block, trimmed to the chunks from the first seen key to the last."""

    def __init__(self, block: Block, first: Value, rows: Value, some: Value, every: Value) -> None:
        self.block, self.job, self.code, self.first, self.rows = block, block.job, block.code, first, rows
        self._some, self._every = (self.code.array(I16, WORDS) for _ in range(2))
        self._some[0], self._every[0] = some, every
        used = (some != 0).view(ir.IntType(WORDS)).to(I32, signed=False)
        leading, trailing = (
            self.code.call(f"llvm.{name}.i32", I32, used, BOOL(0)) for name in ("ctlz", "cttz")
        )
        self.chunks = (trailing.to(I64), 32 - leading.to(I64))
        self.keys = (self.chunks[0] * CHUNK, self.chunks[1] * CHUNK)
        # Products stop at the last key that exists, or the one after it.
        self.even_keys = (self.keys[0], self.code.min(self.keys[1], block.count + block.count % 2))
        self.even_rows = (0, rows + rows % 2)  # A spare row of scratch saves the products a shape of block.
        per_chunk = CHUNK // self.code.lanes
        self.columns = (self.chunks[0] * per_chunk, self.chunks[1] * per_chunk)

    def stage(self, stage_chunk: Callable[[Value, Value], None] | None = None) -> None:
        """Has each chunk ready for this tile. `stage_chunk(first key, is new)` runs for those not yet so."""
        job, code = self.job, self.code
        with code.loop(*self.chunks) as chunk:
            seen = self._some[chunk]
            mark = seen.to(I32, signed=False) | (1 << CHUNK)
            with code.when(job._staged[chunk] != mark):
                new, key = ~self.block.was_staged(chunk), chunk * CHUNK
                job._staged[chunk] = mark
                for name, table in job._addresses.items():
                    rows = job.storage.addresses(name, job.b, job.kv_head, self.block.key + key)
                    table[key] = code.select(seen.view(BOOL), rows, job.zeros.address)
                if stage_chunk is not None:
                    stage_chunk(key, new)

    def routine(self, name: str, *arrays: Any) -> None:
        """Calls a routine on the trimmed tile. Arrays of floats or of bits are given by their start."""
        first, stop = self.keys[0], self.code.min(self.keys[1], self.block.count)
        steps = {F32: first, I16: self.chunks[0]}
        moved = (x + steps[x.element] if isinstance(x, Pointer) else x for x in arrays)
        self.job.routine(name, self.first, self.rows, self.block.key + first, stop - first, *moved)

    def modify_and_mask(self, products: Matrix, scores: Pointer) -> None:
        """Fills `scores`, which is `products` itself unless there is a score routine."""
        job, code = self.job, self.code
        with code.when(job.worker.score != 0):
            self.routine("score", job.bits, products.data, scores)
        with code.loop(*self.chunks) as chunk, code.when(self._every[chunk] != -1):
            self._replace(scores, job.bits, chunk, -math.inf)

    def draw_dropout(self) -> None:
        self.routine("keep", self.job.kept)

    def drop(self, tile: Pointer, pitch: int = PITCH) -> None:
        """Zeroes the elements that dropout does not keep."""
        with self.code.loop(*self.chunks) as chunk:
            self._replace(tile, self.job.kept, chunk, 0, pitch)

    def _replace(self, tile: Pointer, bits: Pointer, chunk: Value, fill: float, pitch: int = PITCH) -> None:
        with self.code.loop(0, self.rows) as row:
            at = tile + (row * pitch + chunk * CHUNK)
            at[0] = self.code.select(bits[row * WORDS + chunk].view(BOOL), at.load(0, CHUNK), fill)
