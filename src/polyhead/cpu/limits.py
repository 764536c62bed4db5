"""Measures what this machine can do at best, on PyTorch's threads, to hold the kernels against."""

import ctypes
import operator
import time

import torch

from polyhead.cpu import isa, jit, lanes, system
from polyhead.cpu.code import Code
from polyhead.cpu.operands import Format
from polyhead.cpu.threads import TEAM
from polyhead.cpu.values import F32, I64

_STEPS = 2**17  # In a job of arithmetic.
_PIECE, _STREAMS = 2**18, 4  # Floats in a job of reading, and the runs of them that it reads side by side.
_BYTES = 2**30  # Far more than any cache holds.
_TRIES = 12


def _accumulators(chosen: isa.InstructionSet) -> int:
    return chosen.tile[0] * chosen.tile[1]


def build(code: Code, dtype: str) -> None:
    """`multiply` and `read`. Each takes the address of: the next job, the job count, an array, a result."""
    form = Format(code, dtype)
    for name in ("multiply", "read"):
        with code.function(name, 1) as (address,):
            words = address.pointer(I64)
            data, count = words[2].pointer(F32), _accumulators(code.isa) if name == "multiply" else _STREAMS
            sums = [code.variable(data.load(n * code.lanes, code.lanes)) for n in range(count)]
            job = code.variable(words.fetch_add(1))
            with code.repeat(lambda: job.get() < words[1]):  # noqa: B023
                if name == "multiply":
                    x, y = data.load(0, code.lanes), data.load(code.lanes, code.lanes)
                    with code.loop(0, _STEPS):
                        for total in sums:
                            total.set(form.dot(x, y, total.get()))
                else:
                    piece = data + job.get() * _PIECE
                    with code.loop(0, _PIECE // _STREAMS, code.lanes) as at:
                        for n, total in enumerate(sums):
                            total.set(total.get() + piece.load(at + n * (_PIECE // _STREAMS), code.lanes))
                job.set(words.fetch_add(1))
            (words + 3).view(F32)[0] = lanes.fold(
                lanes.tree([x.get() for x in sums], operator.add), operator.add
            )
    with code.function("run", 4) as (team, work, address, threads):
        system.in_team(code, team, work, address, threads, threads)


def _best_seconds(name: str, dtype: str, jobs: int, data: torch.Tensor) -> float:
    code = jit.load(isa.required(), "limits.build", dtype)
    run, work = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(code.address("run")), code.address(name)
    times = []
    for _ in range(_TRIES):
        words, start = (ctypes.c_int64 * 4)(0, jobs, data.data_ptr(), 0), time.perf_counter()
        run(TEAM, work, words, torch.get_num_threads())
        times.append(time.perf_counter() - start)
    return min(times)


def peak_flops(dtype: torch.dtype) -> float:
    """FLOP/s of the multiply-add that the kernels use for `dtype`, with every operand in a register."""
    chosen, name, jobs = isa.required(), str(dtype).removeprefix("torch."), 32 * torch.get_num_threads()
    products = Format(Code(chosen), name).per_word * chosen.lanes * _accumulators(chosen)
    data = torch.randn(1024, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    return 2 * products * _STEPS * jobs / _best_seconds("multiply", name, jobs, data)


def read_bandwidth() -> float:
    """Bytes a second read from memory."""
    data = torch.ones(_BYTES // 4, dtype=torch.float32)
    return _BYTES / _best_seconds("read", "float32", data.numel() // _PIECE, data)
