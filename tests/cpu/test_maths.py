"""The vector code for elementary functions, value by value against PyTorch in float64."""

import ctypes
import math

import pytest
import torch

from polyhead.cpu import isa, jit, lowering
from polyhead.cpu.arguments import CHUNK
from polyhead.cpu.code import Code
from polyhead.cpu.values import F32

UNARY = ["exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "erf", "sin", "cos"]
EDGES = [0.0, 1.0, 2.0, 0.5, 88.7, 89.0, 127.5, 1e-30, 1e9, 3e38, math.inf, math.nan, math.pi, math.pi / 2]
TINY = torch.finfo(torch.float32).tiny
UNITS = 4  # Of rounding, as in the floor of the accuracy rule.


def define(record, name, count):
    code = Code(record)
    with code.function("apply", count + 2) as (size, out, *args), code.loop(0, size, CHUNK) as at:
        out.pointer(F32)[at] = lowering.OPERATIONS[name](*(x.pointer(F32).load(at, CHUNK) for x in args))
    return str(code.module)


def assert_rounds_well(record, name, *args):
    machine = jit.target_machine(record)
    engine = jit.llvm.create_mcjit_compiler(jit.optimize(machine, define(record, name, len(args))), machine)
    engine.finalize_object()
    args = [x.float().repeat(CHUNK)[: -(-len(x) // CHUNK) * CHUNK].contiguous() for x in args]
    got = torch.empty_like(args[0])
    apply = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (len(args) + 2))(engine.get_function_address("apply"))
    apply(len(got), got.data_ptr(), *(x.data_ptr() for x in args))
    exact = getattr(torch, name)(*(x.double() for x in args)).float()
    torch.testing.assert_close(got, exact, rtol=UNITS * 2.0**-24, atol=TINY, equal_nan=True)
    return got


every_isa = pytest.mark.parametrize("record", isa.available(), ids=lambda record: record.name)


@every_isa
@pytest.mark.parametrize("name", UNARY)
def test_within_a_few_units_of_rounding(record, name):
    sizes = torch.cat([torch.logspace(-30, 12, 4096), torch.linspace(0, 12, 4096), torch.tensor(EDGES)])
    assert_rounds_well(record, name, torch.cat([sizes, -sizes]))


@every_isa
def test_powers(record):
    signed = torch.tensor(EDGES + [-x for x in EDGES])
    pairs = torch.cartesian_prod(signed, signed).repeat_interleave(CHUNK, dim=0)  # Each alone in a vector.
    assert_rounds_well(record, "pow", *pairs.T)
    assert_rounds_well(record, "pow", torch.logspace(-6, 6, 4096), torch.randn(4096) * 3)
    whole = torch.cartesian_prod(torch.arange(1.0, 17), torch.arange(1.0, 6))
    assert assert_rounds_well(record, "pow", *whole.T).tolist() == [x**y for x, y in whole.tolist()]
