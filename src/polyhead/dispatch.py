"""Chooses the back end for a call."""

import functools
import importlib
import warnings
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor

from polyhead import modes
from polyhead.cache.stored import Keys
from polyhead.fallback import FallbackWarning
from polyhead.graph.program import Program


class Backend(Protocol):
    """A module of fused kernels. Its inputs are validated, not empty, and have a last stride of one."""

    def refusal(self, device: torch.device) -> str | None:
        """Why this machine cannot run the kernels, if it cannot."""

    def describe(self, q: Tensor, k: Tensor, v: Tensor, program: Program) -> tuple[str, str, tuple[int, int]]:
        """For `explain`: the back end's name, how it runs the call, and its tile in queries and keys."""

    def stats_width(self, v: Tensor) -> int:
        """How many numbers `forward` keeps of each query for `backward`."""

    def forward(
        self,
        q: Tensor,
        k: Keys,
        v: Keys,
        program: Program,
        out: Tensor,
        lse: Tensor | None,
        stats: Tensor | None,
    ) -> None:
        """Fill `out` and, each if given, the contiguous float32 `lse` and `stats`.

        `stats` is for `backward`, in a form of the back end's choice. The log-sum-exp alone would not do:
        beside a peak as large as `finfo.min` it loses the sum.
        """

    def backward(
        self,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        stats: Tensor,
        program: Program,
        slots: tuple[int, ...],
    ) -> list[Tensor]:
        """The gradients of q, k and v, each laid out as `new_output(x, x)`, then the contiguous ones of the
        tensors in `slots`, each in its tensor's dtype. `grad_lse` is None if the log-sum-exp went unused."""


# The back end for each type of device.
BACKENDS = {"cpu": "polyhead.cpu", "cuda": "polyhead.cuda"}
_CPU = torch.device("cpu")


@functools.cache
def _load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(name))


def backend(q: Tensor) -> Backend:
    return _load(BACKENDS["cpu" if q.is_cpu else q.device.type])


class Refusal(NamedTuple):
    reason: str
    surprising: bool = False  # Whether the user could expect a kernel, and has not been warned yet.

    def warn(self, stacklevel: int) -> None:
        if self.surprising and not torch.compiler.is_compiling():
            message = f"attention runs on the slower reference: {self.reason}"
            warnings.warn(message, FallbackWarning, stacklevel=stacklevel + 1)


def refusal(q: Tensor, v: Tensor, program: Program) -> Refusal | None:
    """Why the call must run on the reference, if it must."""
    if q.dtype is torch.float64:
        return Refusal("float64 is not fused")
    if program.functions:
        return Refusal("a mask or score function uses an operation that cannot be fused")
    if not (q.numel() and v.numel()):
        return Refusal("a tensor is empty")
    if not q.is_cpu and q.device.type not in BACKENDS:
        return Refusal(f"there are no kernels for {q.device.type} devices")
    if "float64" in program.text:
        return Refusal("a mask or score function computes in float64", surprising=True)
    if modes.forward_mode():
        return Refusal("forward-mode derivatives are not fused")
    reason = (
        unsupported(BACKENDS["cpu"], _CPU) if q.is_cpu else unsupported(BACKENDS[q.device.type], q.device)
    )
    return None if reason is None else Refusal(reason, surprising=True)


@modes.constant_when_compiled
def unsupported(name: str, device: torch.device) -> str | None:
    return _load(name).refusal(device)
