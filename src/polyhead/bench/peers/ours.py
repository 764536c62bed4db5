"""Polyhead itself, through its public functions."""

import functools
from typing import Any

from polyhead.bench import variants
from polyhead.bench.peers.way import Run, Way, torch_run
from polyhead.bench.problem import Problem
from polyhead.functional import attention
from polyhead.sdpa import scaled_dot_product_attention


def ways(problem: Problem) -> dict[str, Way]:
    """By default a variant is given as plain functions, the very ones that FlexAttention gets."""
    if problem.case.through in ("drop-in", "additive"):
        return {"the SDPA drop-in": lambda: _drop_in_runs(problem)}
    if problem.case.variant is None or problem.case.through == "built-in":
        return built_in_ways(problem)
    return {"plain functions": lambda: _runs(problem, problem.rules)}


def built_in_ways(problem: Problem) -> dict[str, Way]:
    return {"attention": lambda: _runs(problem, variants.built_in(problem.case))}


def _runs(problem: Problem, rules: variants.Rules) -> list[Run]:
    options: dict[str, Any] = {**rules._asdict(), "bias": problem.bias, "dropout": problem.case.dropout}
    return [torch_run(problem, x, functools.partial(attention, *x, **options)) for x in problem.copies]


def _drop_in_runs(problem: Problem) -> list[Run]:
    case, mask = problem.case, problem.dense_mask
    if mask is not None and problem.rules.score_mod is None and case.through == "drop-in":
        mask = mask == 0
    attend = functools.partial(scaled_dot_product_attention, enable_gqa=case.group > 1)
    options = mask, case.dropout, case.plainly_causal
    return [torch_run(problem, x, functools.partial(attend, *x, *options)) for x in problem.copies]
