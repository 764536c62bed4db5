"""Fused kernels for the CPU, written in Python and compiled by LLVM on first use."""

import torch
from torch import Tensor

from polyhead.cpu import arguments, isa, schedule
from polyhead.cpu.arguments import BLOCK, TILE_ROWS
from polyhead.cpu.launch import backward, forward
from polyhead.cpu.schedule import Sizes
from polyhead.graph.program import Program

__all__ = ["backward", "describe", "forward", "refusal", "stats_width"]


def refusal(device: torch.device) -> str | None:
    return None if isa.chosen() else isa.LACKING


def stats_width(v: Tensor) -> int:
    return arguments.stats_width(v.dtype.itemsize, v.shape[3])


def describe(q: Tensor, k: Tensor, v: Tensor, program: Program) -> tuple[str, str, tuple[int, int]]:
    sizes, threads = Sizes.of(q.shape, v.shape), torch.get_num_threads()
    jobs, _ = schedule.forward(sizes, sizes.layout, threads)
    how = f"fused {sizes.layout} kernel for {isa.required().name}, on {jobs.threads} of {threads} threads"
    return "cpu", how, (min(max(TILE_ROWS[sizes.layout] // sizes.group, 1), sizes.queries), BLOCK)
