"""The tensors of a case, and the useful work in it."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from polyhead.bench import machine, variants
from polyhead.bench.case import Case

_COLD_CACHES = 8  # A cold case rotates over copies of K and V that would fill the cache this many times.
_MOST_COPIES = 4096
_ROWS_AT_ONCE = 256


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor


class Problem:
    """Seeded normal inputs. All peers get the same ones."""

    def __init__(self, case: Case, dtype: torch.dtype) -> None:
        self.case, self.dtype, self.rules = case, dtype, variants.plain(case)
        q_shape = (case.batch, case.heads, case.queries, case.dim)
        kv_shape = (case.batch, case.kv_heads, case.keys, case.dim)
        bias_shape = (1, case.heads, case.queries, case.keys)
        self.kv_bytes = 2 * math.prod(kv_shape) * dtype.itemsize

        copies = math.ceil(_COLD_CACHES * machine.cache_bytes() / self.kv_bytes) if case.cold else 1
        if copies > _MOST_COPIES:
            raise ValueError(f"K and V take {self.kv_bytes} bytes, too few to be kept out of the cache")
        elements = 2 * math.prod(q_shape) + 2 * math.prod(kv_shape) + case.bias * math.prod(bias_shape)
        machine.check_fits("the inputs and their check", 8 * elements + copies * self.kv_bytes)

        generator = torch.Generator().manual_seed(0)

        def normal(shape: tuple[int, ...]) -> Tensor:
            return torch.randn(shape, generator=generator).to(dtype).requires_grad_(case.train)

        q, k, v = normal(q_shape), normal(kv_shape), normal(kv_shape)
        self.copies = [Inputs(q, k, v)] + [Inputs(q, k.clone(), v.clone()) for _ in range(copies - 1)]
        self.bias = normal(bias_shape) if case.bias else None
        self.grad_out = normal(q_shape).detach() if case.train else None

    def changed_scores(self, scores: Tensor, rows: Tensor) -> Tensor:
        """The (batch, heads, rows, keys) `scores` after the score function and the mask."""
        mask, score_mod = self.rules
        at = self._indices(rows)
        scores = scores if score_mod is None else score_mod(scores, *at)
        return scores if mask is None else scores.where(mask(*at), -math.inf)

    @functools.cached_property
    def additive_mask(self) -> Tensor:
        """The mask and ALiBi as one tensor to add to the scores, for peers that take no function."""
        case = self.case
        heads = case.heads if case.variant == "alibi" else 1
        machine.check_fits("a dense mask", heads * case.queries * case.keys * self.dtype.itemsize)
        mask = torch.empty(1, heads, case.queries, case.keys, dtype=self.dtype)
        for rows in self._row_ranges():
            mask[:, :, rows] = self.changed_scores(torch.zeros(1, 1, 1, 1), rows).to(self.dtype)
        return mask

    def flops(self) -> int:
        """Two matrix products forward and five backward, over the pairs that the mask leaves visible."""
        case, mask = self.case, self.rules.mask
        pairs = case.queries * case.keys
        if mask is not None:
            pairs = sum(int(mask(*self._indices(rows)).sum()) for rows in self._row_ranges())
        return (7 if case.train else 2) * 2 * case.batch * case.heads * pairs * case.dim

    def memory_bytes(self) -> int:
        """The bytes of K and V that some query sees and that must come from memory."""
        case, mask = self.case, self.rules.mask
        # All masks here are causal, and no later query sees further back than the first.
        first = 0 if mask is None else int(mask(*self._indices(torch.tensor([0]))).int().argmax())
        size = self.kv_bytes // case.keys * (case.keys - first)
        return size if case.cold or size > machine.cache_bytes() else 0

    def _row_ranges(self) -> Iterator[Tensor]:
        yield from torch.arange(self.case.queries).split(_ROWS_AT_ONCE)

    def _indices(self, rows: Tensor) -> tuple[Tensor, ...]:
        batch, heads, keys = (torch.arange(n) for n in (self.case.batch, self.case.heads, self.case.keys))
        return batch.view(-1, 1, 1, 1), heads.view(-1, 1, 1), rows.view(-1, 1), keys
