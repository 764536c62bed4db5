"""Linear attention's backward kernel. The names are those of `linear_chunk`.

It takes the segments from last to first. In each it finds the chunks' states again, from the one that the
forward pass kept, and then carries the state's gradient back through them.
"""

import operator
from typing import Any

from polyhead.cpu import kernel, lanes
from polyhead.cpu.arguments import LINEAR_BACKWARD, SEGMENT
from polyhead.cpu.arguments import LINEAR_CHUNK as TOKENS
from polyhead.cpu.code import Code
from polyhead.cpu.grid import Grid, Transposed
from polyhead.cpu.linear_chunk import Chunk
from polyhead.cpu.linear_head import Head
from polyhead.cpu.values import F32, F64, Value


def build(code: Code, *variant: Any) -> None:
    kernel.define(code, LINEAR_BACKWARD, lambda worker: _backward(Head(worker, *variant)))


def _backward(head: Head) -> None:
    code, worker, chunk = head.code, head.worker, Chunk(head)
    sizes = (head.dim, head.width), (TOKENS, head.width), (TOKENS, TOKENS)
    kept = [Grid(worker, *size, slots=SEGMENT // TOKENS) for size in sizes]  # States, errors and overlaps.
    states, gradients = kept[0], _Gradients(chunk)

    with head.each():
        head.read_state(gradients.state, head.rows_or_zeros("grad_new_state"))
        inputs = [(head.rows("k"), head.dim), (head.rows("v"), head.v_dim)]
        others = [(head.rows(name, 0), head.dim) for name in ("q", "grad_q")]
        others += [(head.rows("grad_out", 0), head.v_dim)]
        others += [(head.rows("grad_k"), head.dim), (head.rows("grad_v"), head.v_dim)]
        last = (worker.keys - 1) // SEGMENT
        with worker.long_loop(0, last + 1) as done:
            segment = last - done
            start = segment * SEGMENT
            chunks = (code.min(worker.keys - start, SEGMENT) + (TOKENS - 1)) // TOKENS
            code.choose(
                segment == 0,
                lambda: head.read_state(states, head.rows_or_zeros("state")),
                lambda: head.read_state(states, head.rows("checkpoints"), (segment - 1) * head.dim),
            )
            with code.loop(0, chunks if head.delta else chunks - 1) as n:
                chunk.enter(start + n * TOKENS)
                chunk.read_ahead(chunk.first + TOKENS, inputs, products=1 + head.delta)
                chunk.find_updates(*(grid.slot(n) for grid in kept))
                with code.when(n + 1 < chunks):
                    chunk.advance(states.slot(n), states.slot(n + 1))
            with code.loop(0, chunks) as behind:
                n = chunks - 1 - behind
                chunk.enter(start + n * TOKENS)
                chunk.read_ahead(chunk.first - TOKENS, others, products=4 + 2 * head.delta)
                gradients.through_chunk(*(grid.slot(n) for grid in kept))
        head.write_state(gradients.state, head.rows("grad_state"))


class _Gradients:
    """Each grid holds the gradient of what it is named after."""

    def __init__(self, chunk: Chunk) -> None:
        self.chunk, self.head, self.code = chunk, chunk.head, chunk.code
        head, worker = chunk.head, chunk.head.worker
        self.state = Grid(worker, head.dim, head.width)
        self.queries, self.keys = (Grid(worker, TOKENS, head.dim) for _ in range(2))
        self.updates, self.sums = (Grid(worker, TOKENS, head.width) for _ in range(2))
        self.dots, self.log_decays = (Grid(worker, TOKENS, TOKENS) for _ in range(2))
        # Shares of the log decays' gradients, still spread over lanes: from the new state and from the old.
        self.by_end, self.by_start = (Grid(worker, TOKENS, self.code.lanes) for _ in range(2))
        self._state_across, self._updates_across = (Transposed(worker, x) for x in (self.state, self.updates))

    def through_chunk(self, state: Grid, errors: Grid, overlaps: Grid) -> None:
        chunk, head, code = self.chunk, self.head, self.code
        if head.delta:
            chunk.updates.fill(lambda i, column: errors.get(i, column) * chunk.betas[i])
        else:
            chunk.stage_values(chunk.updates)
        self._updates_across.take(chunk.updates)
        self._through_new_state(state)
        self._state_across.take(state)
        for grid in (self.log_decays, self.by_start):
            grid.fill(lambda *_: code.floats(0.0))
        with code.loop(0, head.worker.group) as member:
            self._through_output(member, state)
        if head.delta:
            self._through_errors(errors, overlaps)
        self._write(self.keys, "grad_k", head.dim)
        self._write(self.updates, "grad_v", head.v_dim)
        with code.when(head.worker.grad_log_decay != 0):
            self._write_log_decays()

    def _write(self, grid: Grid, name: str, size: int, member: Any = None, factor: Any = None) -> None:
        rows = self.head.rows(name, member)
        with self.code.loop(0, self.chunk.count) as i:
            grid.write(i, rows(self.chunk.first + i), size, factor)

    def _through_new_state(self, state: Grid) -> None:
        chunk, code = self.chunk, self.code

        def faded(grid: Grid) -> Any:
            return lambda i, column, x: grid.set(i, column, x * chunk.to_end[i])

        self._state_across.take(self.state)
        self.keys.product(chunk.updates.word, self._state_across, faded(self.keys), chunk.pace)
        self.updates.product(chunk.keys.word, self.state, faded(self.updates), chunk.pace)
        decay, total = chunk.from_start[TOKENS - 1], code.variable(code.value(0.0, F64, code.lanes))
        with code.loop(0, self.state.rows) as d:
            self.state.fill_row(d, lambda column: self.state.get(d, column) * decay)
            total.set(total.get() + self.state.lane_dot(state, d).to(F64))
        with code.loop(0, TOKENS) as i:
            self.by_end.set(i, 0, total.get().to(F32))
            total.set(total.get() + self.keys.lane_dot(chunk.keys, i).to(F64))

    def _through_output(self, member: Value, state: Grid) -> None:
        chunk, head, code, sums = self.chunk, self.head, self.code, self.sums
        chunk.ask(member)
        chunk.stage(sums, head.rows("grad_out", member), head.v_dim)
        if head.normalized:
            chunk.answer(state)
            with code.loop(0, TOKENS) as i:
                inverse = head.inverse(chunk.sums, i)
                sums.fill_row(i, lambda column: sums.get(i, column) * inverse)
                sums.row(i)[head.v_dim] = -sums.dot(chunk.sums, i) * inverse
        with code.loop(0, TOKENS) as j:
            self.updates.add_rows(j, (j, TOKENS), lambda i: chunk.scores.word(i, j), sums)
        self._through_look_up(chunk.queries, chunk.scores, own=1)
        self._write(self.queries, "grad_q", head.dim, member, head.worker.scale)

    def _through_errors(self, errors: Grid, overlaps: Grid) -> None:
        """Leaves the gradient of the values in place of that of the updates."""
        chunk, code, updates, grad_beta = self.chunk, self.code, self.updates, self.head.rows("grad_beta")
        with code.loop(0, TOKENS) as behind:
            j = TOKENS - 1 - behind
            updates.add_rows(j, (j + 1, TOKENS), lambda i: -overlaps.word(i, j), updates)
            with code.when(j < chunk.count):
                grad_beta(chunk.first + j)[0] = updates.dot(errors, j)
            updates.fill_row(j, lambda column: updates.get(j, column) * chunk.betas[j])
        # An error is the value less what its key looks up before its own update.
        self.sums.fill(lambda i, column: -updates.get(i, column))
        self._through_look_up(chunk.keys, overlaps, own=0)
        self.keys.fill(lambda i, column: self.keys.get(i, column) + self.queries.get(i, column))

    def _through_look_up(self, queries: Grid, scores: Grid, own: int) -> None:
        """From `sums` to the queries, the keys, the decays and the state. With `own`, a token sees itself."""
        chunk, code = self.chunk, self.code

        def by_score(i: Any, column: Any, x: Value) -> None:
            self.dots.set(i, column, x * chunk.decays.get(i, column))
            self.log_decays.add(i, column, x * scores.get(i, column))

        self.dots.product(self.sums.word, self._updates_across, by_score)
        chunk.spare.fill(lambda i, column: self.sums.get(i, column) * chunk.from_start[i])
        self.queries.product(chunk.spare.word, self._state_across, self.queries.set, chunk.pace)
        self.state.product(queries.transposed, chunk.spare, self.state.add, chunk.pace)
        with code.loop(0, TOKENS) as i:
            self.by_start.add(i, 0, self.queries.lane_dot(queries, i))
            self.queries.add_rows(i, (0, i + own), lambda j: self.dots.word(i, j), chunk.keys)
            self.keys.add_rows(i, (i + 1 - own, TOKENS), lambda j: self.dots.word(j, i), queries)

    def _write_log_decays(self) -> None:
        """A token's decay lies on each path from before it to itself or later. Summing just those paths
        keeps the gradient of a decay near 0 near 0, where the usual difference of sums would cancel."""
        chunk, code, rows = self.chunk, self.code, self.head.rows("grad_log_decay")
        by_start, *by_key = (code.variable(code.floats(0.0)) for _ in range(1 + self.log_decays.registers))
        with code.loop(0, chunk.count) as behind:
            i = chunk.count - 1 - behind
            by_start.set(by_start.get() + self.by_start.get(i, 0))
            paths = [by_start.get(), self.by_end.get(i, 0)]
            for column, total in enumerate(by_key):
                total.set(total.get() + self.log_decays.get(i, column))
                paths.append(code.select(chunk.before(i, column), total.get(), 0.0))
            rows(chunk.first + i)[0] = lanes.fold(lanes.tree(paths, operator.add), operator.add)
