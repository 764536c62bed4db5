"""PyTorch's `scaled_dot_product_attention`."""

import functools

import torch.nn.functional as F
from torch import Tensor

from polyhead.bench.peers import layouts
from polyhead.bench.peers.way import Run, Way, torch_run
from polyhead.bench.problem import Problem


def ways(problem: Problem) -> dict[str, Way]:
    return layouts.ways(problem, ["native"], _runs, "SDPA")


def rows_ways(problem: Problem) -> dict[str, Way]:
    """A group's heads as query rows, which reads K and V once: stock PyTorch's best."""
    return layouts.ways(problem, ["rows"], _runs, "SDPA") if layouts.suits_rows(problem) else {}


def _runs(problem: Problem, arranged: layouts.Arranged) -> list[Run]:
    case, bias, (copies, mask, is_causal) = problem.case, problem.bias, arranged
    if case.dropout or case.bias:
        layouts.check_scores_fit(problem, times=5)
    sdpa = functools.partial(
        F.scaled_dot_product_attention, dropout_p=case.dropout, is_causal=is_causal, enable_gqa=case.group > 1
    )
    if bias is None or mask is None:
        added = mask if bias is None else bias
        return [torch_run(problem, x, functools.partial(sdpa, *x, added)) for x in copies]

    def with_both(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return sdpa(q, k, v, bias + mask)  # A learned bias changes with each step, so this sum is timed.

    return [torch_run(problem, x, functools.partial(with_both, *x)) for x in copies]
