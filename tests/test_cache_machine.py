"""Any order of operations on a cache, against plain lists."""

import copy

import pytest
import torch
from caches import as_stored, spoil_unused_slots
from checks import assert_formula
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import polyhead as ph

PAGE, DIM = 16, 8
with_sequences = precondition(lambda self: self.lists)


class CacheAndLists(RuleBasedStateMachine):
    """A list holds a (2, DIM) tensor for each token: its key and its value."""

    @initialize(
        window=st.sampled_from([None, None, 1, 16, 21]),
        history=st.sampled_from([0, 20]),
        capacity=st.sampled_from([None, None, 160]),
        int8=st.booleans(),
        rows=st.integers(1, 3),
    )
    def start(self, window, history, capacity, int8, rows):
        torch.manual_seed(0)
        history = history if window else 0
        self.window, self.history, self.capacity, self.int8 = window, history, capacity, int8
        self.cache = ph.KVCache(window=window, history=history, capacity=capacity, int8=int8, page_size=PAGE)
        self.cache.append(*torch.empty(2, rows, 1, 0, DIM))
        self.lists = [[] for _ in range(rows)]
        self.promised = [0] * rows  # For each row, the length that it can surely be rolled back to.

    def row(self, data):
        return data.draw(st.integers(0, len(self.lists) - 1))

    def check(self, out, q, tokens, first):
        """`out` is what the queries `q`, from position `first` on, get from `tokens`."""
        k, v = as_stored(torch.stack(tokens, dim=1), self.int8)[:, None, None]
        distance = torch.arange(first, first + q.shape[1])[:, None] - torch.arange(len(tokens))
        assert_formula(out[None], q[None], k, v, seen=(distance >= 0) & (distance < (self.window or 10**6)))

    @with_sequences
    @rule(data=st.data(), new=st.sampled_from([1, 1, 3, 16, 40]), some=st.booleans(), ragged=st.booleans())
    def append(self, data, new, some, ragged):
        rows = list(range(len(self.lists)))
        if some:
            rows = data.draw(st.lists(st.sampled_from(rows), min_size=1, unique=True))
        counts = [data.draw(st.integers(0, new)) if ragged else new for _ in rows]
        cache = self.cache.select(rows) if some else self.cache
        q, kv = torch.randn(len(rows), 2, new, DIM), torch.randn(2, len(rows), 1, new, DIM)
        try:
            stored = cache.append(*kv, counts if ragged else None)
        except ph.CacheFullError:
            pages = sum(len(tokens) // PAGE + 1 for tokens in self.lists) + sum(n // PAGE + 1 for n in counts)
            assert pages * PAGE > self.capacity
            return
        spoil_unused_slots(self.cache)
        out = ph.attention(q, *stored, mask=ph.masks.causal())
        for at, (row, count) in enumerate(zip(rows, counts, strict=True)):
            if count:
                first = len(self.lists[row])
                self.promised[row] = max(self.promised[row], first - self.history)
                self.lists[row] += kv[:, at, 0, :count].unbind(1)
                self.check(out[at, :, :count], q[at, :, :count], self.lists[row], first)

    @precondition(lambda self: len(self.lists) < 5)
    @rule()
    def add(self):
        assert self.cache.add() == len(self.lists)
        self.lists.append([])
        self.promised.append(0)

    @with_sequences
    @rule(data=st.data())
    def fork(self, data):
        row, before = self.row(data), self.cache.nbytes
        assert self.cache.fork(row) == len(self.lists) and self.cache.nbytes == before
        self.keep([*range(len(self.lists)), row])

    @with_sequences
    @rule(data=st.data())
    def free(self, data):
        gone = self.row(data)
        self.cache.free(gone)
        self.keep([row for row in range(len(self.lists)) if row != gone])

    @with_sequences
    @rule(data=st.data(), count=st.integers(1, 4))
    def reorder(self, data, count):
        rows = [self.row(data) for _ in range(count)]
        self.cache.reorder(torch.tensor(rows))
        self.keep(rows)

    def keep(self, rows):
        self.lists, self.promised = (
            [list(self.lists[row]) for row in rows],
            [self.promised[row] for row in rows],
        )

    @with_sequences
    @rule(data=st.data())
    def roll_back(self, data):
        lengths = [len(tokens) - data.draw(st.integers(0, len(tokens))) for tokens in self.lists]
        try:
            self.cache.roll_back([len(tokens) - n for tokens, n in zip(self.lists, lengths, strict=True)])
        except ValueError:
            assert self.window and any(n < least for n, least in zip(lengths, self.promised, strict=True))
            return
        self.lists = [tokens[:n] for tokens, n in zip(self.lists, lengths, strict=True)]
        self.promised = [min(least, n) for least, n in zip(self.promised, lengths, strict=True)]

    @invariant()
    def every_sequence_can_go_on(self):
        assert self.cache.lengths == tuple(map(len, self.lists))
        pool = self.cache._pool
        assert pool.pages.used == len({page for tokens in pool.sequences for page in tokens.pages})
        if self.lists:
            trial = copy.deepcopy(self.cache)
            trial._pool.capacity = None
            q, kv = torch.randn(len(self.lists), 2, 1, DIM), torch.randn(2, len(self.lists), 1, 1, DIM)
            stored = trial.append(*kv)
            spoil_unused_slots(trial)
            out = ph.attention(q, *stored)
            for row, tokens in enumerate(self.lists):
                self.check(out[row], q[row], [*tokens, kv[:, row, 0, 0]], len(tokens))


TestCacheAgainstLists = pytest.mark.cpu(CacheAndLists.TestCase)
TestCacheAgainstLists.settings = settings(max_examples=80, stateful_step_count=25)
