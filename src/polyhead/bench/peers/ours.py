"""Polyhead itself, through its public function."""

import functools
from typing import Any

from polyhead.bench import variants
from polyhead.bench.peers.way import Run, Way, torch_run
from polyhead.bench.problem import Problem
from polyhead.functional import attention


def ways(problem: Problem) -> dict[str, Way]:
    """A variant is given as plain functions, the very ones that FlexAttention gets."""
    if problem.case.variant is None:
        return built_in_ways(problem)
    return {"plain functions": lambda: _runs(problem, problem.rules)}


def built_in_ways(problem: Problem) -> dict[str, Way]:
    return {"attention": lambda: _runs(problem, variants.built_in(problem.case))}


def _runs(problem: Problem, rules: variants.Rules) -> list[Run]:
    options: dict[str, Any] = {**rules._asdict(), "bias": problem.bias, "dropout": problem.case.dropout}
    return [torch_run(problem, x, functools.partial(attention, *x, **options)) for x in problem.copies]
