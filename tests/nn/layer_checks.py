"""Holds modules and their parameters' gradients to the accuracy rule, and defines rotary positions."""

import copy
import math

import torch
from checks import compare
from torch import nn
from truth import assert_accurate


def randomized(module):
    """`module` with every parameter drawn anew, so that no bias of zero or gain of one hides a mistake."""
    with torch.no_grad():
        for x in module.parameters():
            x.normal_(std=x.shape[-1] ** -0.5 if x.dim() == 2 else 0.5)
    return module


class _Caller(nn.Module):
    def __init__(self, module, function):
        super().__init__()
        self.module, self.function = module, function

    def forward(self, *inputs):
        return self.function(self.module, *inputs)


def compare_modules(module, ours, truth, *inputs, true_module=None, gradients=True):
    """Holds `ours(module, *inputs)` to `truth(true_module, *inputs)`. Both get the parameters of `module`."""
    names, parameters = zip(*module.named_parameters(prefix="module"), strict=True)

    def of_tensors(caller):
        def run(*tensors):
            given = dict(zip(names, tensors[len(inputs) :], strict=True))
            with torch.set_grad_enabled(gradients):
                return torch.func.functional_call(caller, given, tensors[: len(inputs)])

        return run

    callers = _Caller(module, ours), _Caller(true_module or module, truth)
    compare(*map(of_tensors, callers), *inputs, *parameters, gradients=gradients)


def assert_like(got, module, function, *inputs):
    """Holds `got` to `function(module, *inputs)`, run in float64 and as it is."""
    with torch.no_grad():
        exact = function(copy.deepcopy(module).double(), *[x.double() for x in inputs])
        assert_accurate(got, exact, function(module, *inputs))


def turned(x, positions, dim, base=10_000.0, interleaved=False):
    """Each pair as a complex number, times a phase from Python's own arithmetic."""
    out = x.double().clone()
    for i in range(dim // 2):
        a, b = (2 * i, 2 * i + 1) if interleaved else (i, i + dim // 2)
        angles = [n / base ** (2 * i / dim) for n in positions.flatten().tolist()]
        phases = torch.tensor([complex(math.cos(t), math.sin(t)) for t in angles], dtype=torch.complex128)
        z = torch.complex(x[..., a].double(), x[..., b].double()) * phases.view(-1, 1, x.shape[2])
        out[..., a], out[..., b] = z.real, z.imag
    return out.to(x.dtype)
