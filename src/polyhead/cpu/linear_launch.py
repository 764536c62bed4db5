"""Runs linear attention's kernels. Tensors are checked and not empty, with a last stride of one."""

import functools
import struct
from collections.abc import Sequence
from typing import Any

import torch

from polyhead.cpu import isa, launch, memory
from polyhead.cpu.arguments import LINE, LINEAR_BACKWARD, LINEAR_FORWARD, SEGMENT, Jobs, LinearJobs
from polyhead.cpu.threads import TEAM

_MOST_STEPS = 16  # So few tokens go one by one faster than as a whole chunk.
_WORK_PER_THREAD = 2**16  # Updates of one number of a state.
_ABSENT = (0,) * 5


def checkpoint_rows(length: int, dim: int) -> int:
    """How many rows of states `forward` keeps of each head for `backward`. Two are spare, as a size that
    could be 0 or 1 would tie a traced graph to either short or long inputs."""
    return (length - 1) // SEGMENT * dim + 2


@functools.lru_cache(maxsize=launch.MOST_KERNELS)
def _kernel(record: isa.InstructionSet, *build: Any) -> tuple[Any, int]:
    return launch.load_kernel(*build)


@functools.lru_cache(maxsize=64)
def _plan(
    record: isa.InstructionSet, builder: str, rule: str, dtype: torch.dtype, threads: int, *shapes: Any
) -> tuple[Any, bytes, int]:
    """The kernel, its jobs, and the bytes of its workspace."""
    (batch, q_heads, length, dim), k_heads, (_, states, _, v_dim) = shapes
    run, scratch_bytes = _kernel(record, builder, rule, str(dtype).removeprefix("torch."), dim, v_dim)
    heads, count = max(q_heads, states), batch * states
    working = min(threads, count, 1 + batch * heads * length * dim * v_dim // _WORK_PER_THREAD)
    jobs = Jobs(threads, working, count, 0, 0, states, heads // states, length, length, length)
    words = (*jobs, *LinearJobs(heads // q_heads, states // k_heads))
    return run, struct.pack(f"{len(words)}q", *words), LINE + working * scratch_bytes


def _run(builder: str, pack: Any, tensors: Sequence[Any], scale: float, normalize: bool) -> None:
    q, k, v, _, beta = tensors[:5]
    rule = "delta" if beta is not None else "normalized" if normalize else "sum"
    run, jobs, size = _plan(
        isa.required(), builder, rule, q.dtype, torch.get_num_threads(), q.shape, k.shape[1], v.shape
    )
    words: list[int] = []
    for x in tensors:
        words += _ABSENT if x is None else (x.data_ptr(), *x.stride(), 0)[:5]
    workspace = memory.borrow(size)
    run(TEAM, workspace[1], pack(scale, *words) + jobs, None)
    memory.give_back(workspace)


def forward(tensors: Sequence[Any], scale: float, normalize: bool) -> None:
    """The tensors come in the order of `LINEAR_FORWARD`."""
    few = tensors[0].shape[2] <= _MOST_STEPS
    builder = "linear_forward.build_steps" if few else "linear_forward.build_chunks"
    _run(builder, LINEAR_FORWARD.pack, tensors, scale, normalize)


def backward(tensors: Sequence[Any], scale: float, normalize: bool) -> None:
    """The tensors come in the order of `LINEAR_BACKWARD`. Gradients have a head for each that uses one."""
    _run("linear_backward.build", LINEAR_BACKWARD.pack, tensors, scale, normalize)
