"""Linear attention's forward kernels: a chunk at a time and, for decoding, a token at a time."""

import functools
from typing import Any

from polyhead.cpu import kernel, maths
from polyhead.cpu.arguments import LINEAR_CHUNK, LINEAR_FORWARD, SEGMENT
from polyhead.cpu.code import Code
from polyhead.cpu.gemm import in_parts
from polyhead.cpu.grid import PART, RUN, Grid
from polyhead.cpu.linear_chunk import Chunk
from polyhead.cpu.linear_head import Head, Rows
from polyhead.cpu.values import F32, Value


def build_chunks(code: Code, *variant: Any) -> None:
    kernel.define(code, LINEAR_FORWARD, lambda worker: _by_chunks(Head(worker, *variant)))


def build_steps(code: Code, *variant: Any) -> None:
    kernel.define(code, LINEAR_FORWARD, lambda worker: _by_steps(Head(worker, *variant)))


def _by_chunks(head: Head) -> None:
    code, worker, chunk = head.code, head.worker, Chunk(head)
    state = Grid(worker, head.dim, head.width)

    with head.each():
        head.read_state(state, head.rows_or_zeros("state"))
        ahead = [(head.rows("k"), head.dim), (head.rows("v"), head.v_dim)]
        ahead += [(head.rows("q", 0), head.dim), (head.rows("out", 0), head.v_dim)]
        with worker.long_loop(0, worker.keys, LINEAR_CHUNK) as first:
            with code.when((worker.checkpoints != 0) & (first % SEGMENT == 0) & (first > 0)):
                head.write_state(state, head.rows("checkpoints"), (first // SEGMENT - 1) * head.dim)
            chunk.enter(first)
            chunk.read_ahead(first + LINEAR_CHUNK, ahead, products=2 + head.delta)
            chunk.find_updates(state, chunk.spare, chunk.scores)
            with code.loop(0, worker.group) as member:
                chunk.ask(member)
                chunk.answer(state)
                out = head.rows("out", member)
                with code.loop(0, chunk.count) as i:
                    head.write_output(chunk.sums, i, out(first + i))
            chunk.advance(state, state)
        head.write_state(state, head.rows("new_state"))


def _by_steps(head: Head) -> None:
    """The recurrence itself. Memory is the limit, so the state is used where it lies."""
    code, worker, width = head.code, head.worker, head.code.lanes
    query, key = (Grid(worker, 1, head.dim) for _ in range(2))
    update, sums = (Grid(worker, 1, head.width) for _ in range(2))

    def look_up(vector: Grid, state: Rows, change: Any = None) -> None:
        """`sums = vector @ state`, after `change(d, offset, count, x)` has replaced each register x of it."""

        def sums_over(first: Any, size: int, rows: tuple[Any, Any]) -> list[Value]:
            totals = {at: code.variable(code.floats(0.0)) for at in range(0, size, width)}
            with code.loop(*rows) as d:
                weight = vector.word(0, d)
                for at, total in totals.items():
                    x = state(d).load(first + at, width, size - at)
                    x = x if change is None else change(d, first + at, size - at, x)
                    total.set(code.fma(x, weight, total.get()))
            return [total.get() for total in totals.values()]

        def run(first: Any, size: int) -> None:
            over = functools.partial(sums_over, first, size)
            for n, total in enumerate(in_parts(code, (0, head.dim), PART, -(-size // width), over)):
                sums.data[first + n * width] = total

        code.in_steps(0, head.width, [RUN * width], run)

    with head.each(), code.loop(0, worker.keys) as token:
        given, new = head.rows_or_zeros("state"), head.rows("new_state")
        start = code.select(token == 0, given(0).address, new(0).address).pointer(F32)
        step = code.select(token == 0, worker.state_row, worker.new_state_row)
        decay = maths.exp(head.rows_or_zeros("log_decay")(token)[0].splat(width))
        key.read(0, head.rows("k")(token), head.dim)
        update.read(0, head.rows("v")(token), head.v_dim)
        if head.normalized:
            update.data[head.v_dim] = 1.0
        if head.delta:
            beta = head.rows("beta")(token)[0]
            look_up(key, lambda d: start + d * step)
            update.fill_row(0, lambda c: code.fma(sums.get(0, c), -decay, update.get(0, c)) * beta)

        def write(d: Value, offset: Any, count: int, old: Value) -> Value:
            x = code.fma(update.data.load(offset, width), key.word(0, d), old * decay)
            new(d).store(offset, x, count)
            return x

        def answer(member: Any, state: Rows, change: Any = None) -> None:
            query.read(0, head.rows("q", member)(token), head.dim, worker.scale)
            look_up(query, state, change)
            head.write_output(sums, 0, head.rows("out", member)(token))

        answer(0, lambda d: start + d * step, write)
        with code.loop(1, worker.group) as member:
            answer(member, new)
