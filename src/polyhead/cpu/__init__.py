"""Fused kernels for the CPU, written in Python and compiled by LLVM on first use."""

import torch
from torch import Tensor

from polyhead.cpu import isa
from polyhead.cpu.arguments import BLOCK, TILE_ROWS
from polyhead.cpu.launch import backward, forward, layout_for
from polyhead.graph.program import Program

__all__ = ["backward", "describe", "forward", "refusal"]


def refusal(device: torch.device) -> str | None:
    return None if isa.chosen() else isa.LACKING


def describe(q: Tensor, k: Tensor, v: Tensor, program: Program) -> tuple[str, str, tuple[int, int]]:
    group, chosen = q.shape[1] // k.shape[1], isa.required()
    layout = layout_for(group * q.shape[2])
    how = f"fused {layout} kernel for {chosen.name}, on up to {torch.get_num_threads()} threads"
    return "cpu", how, (min(max(TILE_ROWS[layout] // group, 1), q.shape[2]), BLOCK)
