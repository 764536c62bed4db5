"""PyTorch's FlexAttention, compiled. Neither compiling nor building the block mask is timed."""

import functools

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from polyhead.bench.peers import layouts
from polyhead.bench.peers.way import Run, Way, require_inference, torch_run
from polyhead.bench.problem import Problem


def ways(problem: Problem) -> dict[str, Way]:
    if problem.case.variant is None:
        return {}
    require_inference(problem)
    return {"compiled": lambda: _runs(problem)}


def _runs(problem: Problem) -> list[Run]:
    case, (mask, score_mod) = problem.case, problem.rules
    assert mask is not None  # Every variant has one.
    layouts.check_scores_fit(problem)  # The block mask is made from a dense one.
    batch = case.batch if case.variant == "padding" else None
    blocks = create_block_mask(mask, batch, None, case.queries, case.keys, device="cpu")
    torch.compiler.reset()  # Or a few cases would use up the limit on recompiling.
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    attend = functools.partial(compiled, score_mod=score_mod, block_mask=blocks, enable_gqa=case.group > 1)
    return [torch_run(problem, x, functools.partial(attend, *x)) for x in problem.copies]
