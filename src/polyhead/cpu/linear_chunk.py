"""A chunk of linear attention, as matrix products with the state S at its start.

With D[i, j] the decay from token j to token i, and d[i] that from the start to token i:

    errors   W = V - d * (K @ S) - tril(K @ K.T * D, -1) @ U      for the delta rule, row after row
    updates  U = beta * W, or else V
    sums     O = d * (Q @ S) + tril(Q @ K.T * D) @ U
    state    S' = d[-1] * S + K.T @ (D[-1] * U)

No product reads above a diagonal, so nothing in a later token, not even NaN, reaches an earlier output.
"""

from collections.abc import Sequence
from typing import Any

from polyhead.cpu import maths
from polyhead.cpu.arguments import LINEAR_CHUNK as TOKENS
from polyhead.cpu.grid import Grid, Transposed
from polyhead.cpu.linear_head import Head, Rows
from polyhead.cpu.read_ahead import Pacer, prefetch_rows
from polyhead.cpu.values import F32, I32, Value


class Chunk:
    """A last chunk is filled up with tokens that change nothing."""

    def __init__(self, head: Head) -> None:
        self.head, self.code, worker = head, head.code, head.worker
        self.queries, self.keys = (Grid(worker, TOKENS, head.dim) for _ in range(2))
        self.updates, self.sums, self.spare = (Grid(worker, TOKENS, head.width) for _ in range(3))
        self.decays, self.scores = (Grid(worker, TOKENS, TOKENS) for _ in range(2))
        self._keys_across = Transposed(worker, self.keys)
        self.from_start, self.betas = (worker.scratch(F32, TOKENS) for _ in range(2))
        self.to_end = self.decays.row(TOKENS - 1)

    def enter(self, first: Value) -> None:
        """Takes in the gates and the keys of the tokens from `first` on."""
        self.first, self.count = first, self.code.min(self.head.worker.keys - first, TOKENS)
        self._stage_gates()
        self.stage(self.keys, self.head.rows("k"), self.head.dim)
        self._keys_across.take(self.keys)

    def stage(self, grid: Grid, rows: Rows, size: int, factor: Value | None = None) -> None:
        with self.code.loop(0, self.count) as i:
            grid.read(i, rows(self.first + i), size, factor)
        with self.code.loop(self.count, TOKENS) as i:
            grid.fill_row(i, lambda _: self.code.floats(0.0))

    def before(self, token: Value, column: int) -> Value:
        """Which lanes of a column stand for earlier tokens."""
        return self.code.iota(self.code.lanes).to(I32) < (token - column * self.code.lanes).to(I32)

    def _stage_gates(self) -> None:
        """Each decay sums its own logs. Differences of running sums would cancel, and fail on -inf."""
        code, logs, total = self.code, self.from_start, self.code.variable(0.0)
        for name, gates in (("log_decay", logs), ("beta", self.betas))[: 1 + self.head.delta]:
            rows = self.head.rows_or_zeros(name)
            gates[0] = code.value(0.0, F32, TOKENS)
            with code.loop(0, self.count) as i:
                gates[i] = rows(self.first + i)[0]
        spans = [code.variable(code.floats(0.0)) for _ in range(self.decays.registers)]
        with code.loop(0, TOKENS) as i:
            for column, span in enumerate(spans):
                span.set(code.select(self.before(i, column), span.get() + logs[i], 0.0))
                self.decays.set(i, column, maths.exp(span.get()))
            total.set(total.get() + logs[i])
            logs[i] = total.get()
        with code.loop(0, TOKENS, code.lanes) as i:
            self.from_start[i] = maths.exp(logs.load(i, code.lanes))

    def read_ahead(self, first: Value, tensors: Sequence[tuple[Rows, int]], products: Any) -> None:
        """Fetches a chunk's rows of these sizes during the next so many products with the state."""

        def fetch(i: Value) -> None:
            with self.code.when(i < TOKENS):
                prefetch_rows([(rows(first + i), size) for rows, size in tensors], level=2)

        self._ahead = Pacer(self.code, products * self.head.dim * self.sums.registers, fetch)

    def pace(self, registers: int) -> None:
        self._ahead.advance(registers)

    def score(self, rows: Grid, scores: Grid) -> None:
        def finish(i: Any, column: Any, x: Value) -> None:
            scores.set(i, column, x * self.decays.get(i, column))

        scores.product(rows.word, self._keys_across, finish)

    def stage_values(self, values: Grid) -> None:
        self.stage(values, self.head.rows("v"), self.head.v_dim)
        if self.head.normalized:
            with self.code.loop(0, self.count) as i:
                values.row(i)[self.head.v_dim] = 1.0

    def find_updates(self, state: Grid, errors: Grid, overlaps: Grid) -> None:
        """The delta rule also leaves its errors and the overlaps of its keys."""
        if not self.head.delta:
            self.stage_values(self.updates)
            return

        def subtract(i: Any, column: Any, recalled: Value) -> None:
            errors.set(i, column, self.code.fma(recalled, -self.from_start[i], errors.get(i, column)))

        self.stage_values(errors)
        errors.product(self.keys.word, state, subtract, self.pace)
        self.score(self.keys, overlaps)
        with self.code.loop(0, TOKENS) as i:
            errors.add_rows(i, (0, i), lambda j: -overlaps.word(i, j), self.updates)
            self.updates.fill_row(i, lambda column: errors.get(i, column) * self.betas[i])

    def ask(self, member: Value) -> None:
        """Takes in the scaled queries of one head, and scores them."""
        self.stage(self.queries, self.head.rows("q", member), self.head.dim, self.head.worker.scale)
        self.score(self.queries, self.scores)

    def answer(self, state: Grid) -> None:
        def start(i: Any, column: Any, x: Value) -> None:
            self.sums.set(i, column, x * self.from_start[i])

        self.sums.product(self.queries.word, state, start, self.pace)
        with self.code.loop(0, TOKENS) as i:
            self.sums.add_rows(i, (0, i + 1), lambda j: self.scores.word(i, j), self.updates)

    def advance(self, state: Grid, new_state: Grid) -> None:
        decay = self.from_start[TOKENS - 1].splat(self.code.lanes)

        def finish(d: Any, column: Any, x: Value) -> None:
            new_state.set(d, column, self.code.fma(state.get(d, column), decay, x))

        self.spare.fill(lambda i, column: self.updates.get(i, column) * self.to_end[i])
        new_state.product(self.keys.transposed, self.spare, finish, self.pace)
