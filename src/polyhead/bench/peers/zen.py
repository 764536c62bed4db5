"""AMD's zentorch, through the operator that its compiler puts in the place of SDPA."""

import functools

import torch
import zentorch  # noqa: F401  It registers the operator.

from polyhead.bench.peers import layouts
from polyhead.bench.peers.way import Run, Way, require_inference
from polyhead.bench.problem import Problem


def ways(problem: Problem) -> dict[str, Way]:
    require_inference(problem)
    return layouts.ways(problem, ["native", layouts.ungrouped(problem)], _runs, "zentorch_sdpa")


def _runs(problem: Problem, arranged: layouts.Arranged) -> list[Run]:
    shape, operator = problem.copies[0].q.shape, torch.ops.zentorch.zentorch_sdpa.default
    attend = functools.partial(operator, is_causal=arranged.is_causal, attn_mask=arranged.mask)
    return [Run(functools.partial(attend, *x), lambda out: [out[0].reshape(shape)]) for x in arranged.copies]
