"""`polyhead.nn.MultiheadAttention` beside PyTorch's, projections included."""

import copy
import functools
import itertools
import statistics
from typing import Annotated

import torch
import typer
from harness import DTYPES, Targets
from torch import Tensor, nn

import polyhead as ph
from polyhead.bench import timing

_WIDTH, _HEADS = 512, 8
_LONG, _SHORT = 2048, 128
_SPEED_UP = 1.7


def infer(module: nn.Module, x: Tensor, need_weights: bool) -> None:
    with torch.no_grad():
        module(x, x, x, need_weights=need_weights)


def train(module: nn.Module, x: Tensor, need_weights: bool) -> None:
    out, _ = module(x, x, x, need_weights=need_weights)
    torch.autograd.grad(out, [x, *module.parameters()], x.detach())


def main(
    batch: Annotated[int, typer.Option(min=1)] = 1,
    seconds: Annotated[float, typer.Option(min=0, help="Spent on each line.")] = 2.0,
) -> None:
    """Time self-attention in inference and in training, as a share of PyTorch's time.

    In inference PyTorch runs both with its fast path, which eval mode takes, and without; the quicker counts.
    """
    targets = Targets()
    print(f"Batch {batch}, width {_WIDTH}, {_HEADS} heads: polyhead's milliseconds over PyTorch's")
    for dtype, tokens, need_weights in itertools.product(DTYPES, (_LONG, _SHORT), (False, True)):
        print(f"{dtype}, {tokens} tokens, need_weights={need_weights}")
        theirs = nn.MultiheadAttention(_WIDTH, _HEADS, batch_first=True, dtype=getattr(torch, dtype))
        x = torch.randn(batch, tokens, _WIDTH, dtype=getattr(torch, dtype), requires_grad=True)
        for name, step in (("inference", infer), ("training", train)):
            ours = ph.nn.swap(copy.deepcopy(theirs)).train(step is train)
            modules = {("polyhead", ""): ours, ("torch", "general"): theirs}
            if step is infer:
                modules["torch", "fast path"] = copy.deepcopy(theirs).eval()
            entrants = {key: [functools.partial(step, m, x, need_weights)] for key, m in modules.items()}
            for (call,) in entrants.values():
                call()
            times, failures = timing.race(entrants, seconds)
            for error in failures.values():
                raise error
            own, *others = (statistics.median(rounds) * 1e3 for rounds in times.values())
            best, most = min(others), round(1 / _SPEED_UP, 3) if tokens == _LONG and not need_weights else 1
            targets.check(f"  {name}, {own:.3g} over {best:.3g}: {best / own:.2f}x", own / best, most)
    targets.exit()


if __name__ == "__main__":
    typer.run(main)
