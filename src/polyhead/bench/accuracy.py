"""Checks results against the formula in float64, on a sample of query rows."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from polyhead.bench.problem import Problem

_ROWS = 32


class Accuracy(NamedTuple):
    error: float | None  # The largest absolute one. Dropout is random, so there it is unknown.
    right: bool


class Truth:
    """The output and, in training, the gradients of q, k, v and the bias."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        queries = problem.case.queries
        self.rows = torch.linspace(0, queries - 1, min(queries, _ROWS), dtype=torch.float64).round().long()
        self.exact = None if problem.case.dropout else self._formula()

    @contextlib.contextmanager
    def sampled(self) -> Iterator[None]:
        """Zero the output's gradient outside the sample, which then determines all other gradients."""
        grad_out = self.problem.grad_out
        if grad_out is None:
            yield
            return
        whole = grad_out.clone()
        grad_out.zero_().index_copy_(2, self.rows, whole[:, :, self.rows])
        try:
            yield
        finally:
            grad_out.copy_(whole)

    def judge(self, results: Sequence[Tensor]) -> Accuracy:
        """Right means: in the problem's dtype, and closer than a wrong mask or a lower precision comes."""
        dtype = self.problem.dtype
        if not all(x.dtype == dtype and x.isfinite().all() for x in results):
            return Accuracy(None, False)
        if self.exact is None:
            return Accuracy(None, True)
        tolerance = max(2 * torch.finfo(dtype).eps, 1e-4)
        error, right = 0.0, True
        for index, (got, exact) in enumerate(zip(results, self.exact, strict=True)):
            of_keys = index in (2, 3)
            difference = (got if of_keys else got[:, :, self.rows]).detach().double() - exact
            error = max(error, float(difference.abs().max()))
            size = max(float(exact.norm()), 1.0 if index else 0.0)  # A gradient can be exactly zero.
            right &= float(difference.norm()) <= tolerance * size
        return Accuracy(error, right)

    def _formula(self) -> list[Tensor]:
        problem, case, rows = self.problem, self.problem.case, self.rows
        q, k, v = problem.copies[0]
        used = [q[:, :, rows], k, v] + ([] if problem.bias is None else [problem.bias[:, :, rows]])
        q, k, v, *bias = leaves = [x.detach().double().requires_grad_(case.train) for x in used]
        grouped = (case.batch, case.kv_heads, case.group * len(rows), -1)
        scores = (q.reshape(grouped) @ k.mT).view(*q.shape[:3], -1) * case.dim**-0.5
        weights = (problem.changed_scores(scores, rows) + sum(bias)).softmax(dim=-1)
        out = (weights.view(grouped) @ v).view(q.shape)
        if problem.grad_out is None:
            return [out]
        return [out.detach(), *torch.autograd.grad(out, leaves, problem.grad_out[:, :, rows].double())]
