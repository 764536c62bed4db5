"""A problem in the terms of SDPA's signature, which most peers share. All of this work is untimed."""

import functools
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, TypeAlias

from torch import Tensor

from polyhead.bench import machine
from polyhead.bench.peers.way import Run, Unsupported, Way
from polyhead.bench.problem import Inputs, Problem

_FEW_QUERIES = 256
# How query heads meet their KV head: the peer groups them, or gets a copy of K and V for each, or gets a
# group's heads as further query rows.
Layout: TypeAlias = Literal["native", "repeated", "rows"]


class Arranged(NamedTuple):
    """In every layout, the output has the problem's order of elements."""

    copies: list[Inputs]
    mask: Tensor | None  # Additive, with four dimensions.
    is_causal: bool  # With as many queries as keys, and in place of a mask.


def suits_rows(problem: Problem) -> bool:
    """Whether a group's heads can be query rows with no mask, or with a small one."""
    case = problem.case
    small = case.queries <= _FEW_QUERIES and not case.plainly_causal
    return case.group > 1 and not case.train and (small or not (case.causal or case.variant))


def ungrouped(problem: Problem) -> Layout:
    """The best layout with as many KV heads as query heads."""
    return "native" if problem.case.group == 1 else "rows" if suits_rows(problem) else "repeated"


def ways(
    problem: Problem, layouts: Iterable[Layout], prepare: Callable[[Problem, Arranged], list[Run]], name: str
) -> dict[str, Way]:
    """One way for each layout."""
    if problem.case.variant == "softcap":
        raise Unsupported("no soft cap")

    def way(layout: Layout) -> list[Run]:
        return prepare(problem, _arrange(problem, layout))

    return {name if x == "native" else f"{name}, {x}": functools.partial(way, x) for x in layouts}


def _arrange(problem: Problem, layout: Layout) -> Arranged:
    case, copies, mask = problem.case, problem.copies, problem.dense_mask
    if layout == "repeated":
        machine.check_fits("repeated K and V", problem.kv_bytes * case.group * len(copies))
        copies = [Inputs(q, *(x.repeat_interleave(case.group, dim=1) for x in kv)) for q, *kv in copies]
    if layout == "rows":
        rows = case.group * case.queries
        copies = [Inputs(q.reshape(case.batch, case.kv_heads, rows, case.dim), k, v) for q, k, v in copies]
        if mask is not None and mask.shape[1:3] != (1, 1):
            heads = max(mask.shape[1], case.group)
            mask = mask.expand(1, heads, -1, -1).reshape(1, -1, rows, case.keys).contiguous()
    return Arranged(copies, mask, case.plainly_causal)


def contiguous(arranged: Arranged) -> Arranged:
    """For peers that take no strides, and no mask that is broadcast over the queries."""
    copies, mask = [Inputs(*(x.contiguous() for x in inputs)) for inputs in arranged.copies], arranged.mask
    if mask is not None:
        mask = mask.expand(-1, -1, copies[0].q.shape[2], -1).contiguous()
    return Arranged(copies, mask, arranged.is_causal)


def check_scores_fit(problem: Problem, times: int = 1) -> None:
    """For a way that keeps `times` whole float32 score matrices."""
    case = problem.case
    machine.check_fits("the score matrix", times * 4 * case.batch * case.heads * case.queries * case.keys)
