"""What a peer offers to the runner."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from polyhead.bench.problem import Inputs, Problem


class Unsupported(Exception):
    """The peer has no way to compute this case."""


class Run(NamedTuple):
    call: Callable[[], Any]  # What is timed.
    # From the call's result to the output as (batch, heads, queries, dim), followed by any gradients.
    read: Callable[[Any], Sequence[Tensor]]


# A way does all that needs doing only once, untimed, and gives a run for each copy of the inputs.
Way: TypeAlias = Callable[[], list[Run]]
# A peer names its ways. It has none where it is beside the point, and is then left out of the table.
Peer: TypeAlias = Callable[[Problem], dict[str, Way]]


def torch_run(problem: Problem, inputs: Inputs, forward: Callable[[], Tensor]) -> Run:
    """The run of a PyTorch function of `inputs`, with the backward pass if the case has one."""
    if not problem.case.train:
        return Run(forward, lambda out: [out.reshape(problem.copies[0].q.shape)])
    leaves = [*inputs] if problem.bias is None else [*inputs, problem.bias]

    def step() -> list[Tensor]:
        out = forward()
        return [out, *torch.autograd.grad(out, leaves, problem.grad_out)]

    return Run(step, list)


def require_inference(problem: Problem) -> None:
    if problem.case.train:
        raise Unsupported("no backward pass")
