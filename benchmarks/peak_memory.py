"""The peak resident memory of long causal calls. It reads Linux's counters."""

import re
import sys
from pathlib import Path
from typing import Annotated

import torch
import typer
from harness import DTYPES, Targets, in_fresh_process, normal

import polyhead as ph

_WARM_UP_TOKENS = 256


def resident(counter: str) -> int:
    return int(re.findall(rf"{counter}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def peak(heads: int, tokens: int, dim: int, dtype: str, train: bool) -> tuple[int, int]:
    """The bytes taken from before the inputs are made, and those of inputs, output and gradients."""

    def step(length: int) -> int:
        q, k, v = (normal(heads, length, dim, dtype).requires_grad_(train) for _ in range(3))
        tensors = [q, k, v, out := ph.attention(q, k, v, mask=ph.masks.causal())]
        if train:
            grad_out = torch.randn_like(out)
            tensors += [grad_out, *torch.autograd.grad(out, (q, k, v), grad_out)]
        return sum(x.nbytes for x in tensors)

    step(_WARM_UP_TOKENS)  # The compiler's memory does not depend on the length, and is left out.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = resident("VmRSS")
    own = step(tokens)
    return resident("VmHWM") - before, own


def main(
    tokens: Annotated[int, typer.Option(min=2, help="For the forward pass; training takes half.")] = 65536,
    heads: Annotated[int, typer.Option(min=1)] = 8,
    dim: Annotated[int, typer.Option(min=1, max=512)] = 64,
) -> None:
    """Measure the peak memory of the forward pass and of a training step, each in a fresh process."""
    if sys.platform != "linux":
        raise SystemExit("this script reads the peak memory from /proc, so it needs Linux")
    targets = Targets()
    print(f"{heads} heads of size {dim}, causal. Tensors are inputs, output and gradients.")
    for dtype in DTYPES:
        used, own = in_fresh_process(peak, heads, tokens, dim, dtype, False)
        targets.check(f"{dtype} forward, {tokens:,}: beyond tensors", (used - own) / 1e6, 100, "MB")
        used, own = in_fresh_process(peak, heads, tokens // 2, dim, dtype, True)
        targets.check(f"{dtype} training, {tokens // 2:,}: over tensors", used / own, 2, "x")
    targets.exit()


if __name__ == "__main__":
    typer.run(main)
