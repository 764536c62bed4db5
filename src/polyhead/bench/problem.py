"""The tensors of a case, and the useful work in it."""

import functools
import math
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

        def normal(shape: tuple[int, ...], strided: bool = case.strided) -> Tensor:
            x = torch.empty_permuted(shape, (0, 2, 1, 3) if strided else (0, 1, 2, 3), dtype=dtype)
            return x.copy_(torch.randn(shape, generator=generator)).requires_grad_(case.train)

        q, k, v = normal(q_shape), normal(kv_shape), normal(kv_shape)
        self.copies = [Inputs(q, k, v)] + [Inputs(q, k.clone(), v.clone()) for _ in range(copies - 1)]
        self.bias = normal(bias_shape, strided=False) if case.bias else None
        self.grad_out = normal(q_shape).detach() if case.train else None

    def changed_scores(self, scores: Tensor, rows: Tensor) -> Tensor:
        """The (batch, heads, rows, keys) `scores` after the score function and the mask."""
        mask, score_mod = self.rules
        at = self._indices(rows)
        scores = scores if score_mod is None else score_mod(scores, *at)
        return scores if mask is None else scores.where(mask(*at), -math.inf)

    @functools.cached_property
    def dense_mask(self) -> Tensor | None:
        """The mask and ALiBi as one tensor to add to the scores, unless `is_causal` or nothing will do."""
        case = self.case
        if case.plainly_causal or self.rules.mask is None:
            return None
        batch, heads = (
            case.batch if case.variant == "padding" else 1,
            case.heads if case.variant == "alibi" else 1,
        )
        shape = batch, heads, 1 if case.variant == "padding" else case.queries, case.keys
        machine.check_fits("a dense mask", math.prod(shape) * self.dtype.itemsize)
        mask = torch.empty(shape, dtype=self.dtype)
        for rows in torch.arange(shape[2]).split(_ROWS_AT_ONCE):
            mask[:, :, rows] = self.changed_scores(torch.zeros(1, 1, 1, 1), rows).to(self.dtype)
        return mask

    def flops(self) -> int:
        """Two matrix products forward and five backward, over the pairs that the mask leaves visible."""
        return (7 if self.case.train else 2) * 2 * self.case.heads * self._visible[0] * self.case.dim

    def memory_bytes(self) -> int:
        """The bytes of K and V that some query sees and that must come from memory."""
        size = self.kv_bytes // (self.case.batch * self.case.keys) * self._visible[1]
        return size if self.case.cold or size > machine.cache_bytes() else 0

    @functools.cached_property
    def _visible(self) -> tuple[int, int]:
        """For one head, over the batch: the pairs that the mask leaves, and the keys among them."""
        case, mask = self.case, self.rules.mask
        if mask is None:
            return case.batch * case.queries * case.keys, case.batch * case.keys
        pairs, used = 0, torch.tensor(False)
        for rows in torch.arange(case.queries).split(_ROWS_AT_ONCE):
            seen = mask(*self._indices(rows))  # It lacks the axes that the rule does not read.
            pairs += int(seen.sum()) * (case.batch * len(rows) * case.keys // seen.numel())
            used = used | seen.any(dim=-2)
        return pairs, int(used.sum()) * (case.batch * case.keys // used.numel())

    def _indices(self, rows: Tensor) -> tuple[Tensor, ...]:
        batch, heads, keys = (torch.arange(n) for n in (self.case.batch, self.case.heads, self.case.keys))
        return batch.view(-1, 1, 1, 1), heads.view(-1, 1, 1), rows.view(-1, 1), keys
