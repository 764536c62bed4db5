"""One record for each instruction set that the kernels are written for."""

import functools
import os
import platform
from typing import NamedTuple

import llvmlite.binding as llvm


class InstructionSet(NamedTuple):
    name: str
    machine: str
    features: tuple[str, ...]  # Those that the CPU must have, by LLVM's names. No others are used.
    lanes: int  # Floats in a register.
    tile: tuple[int, int]  # The GEMM's accumulators: rows, and registers a row.
    unroll: int = 1  # Steps of its sum in one turn of the loop. A small tile's loop would crowd the decoder.
    scalef: bool = False  # Instructions that split off a fraction and multiply by a power of two.
    pair_dot: bool = False  # Dot products of bfloat16 pairs, and of 16-bit integer pairs.


LACKING = "this CPU has neither AVX2 nor NEON"
_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512dq", "avx512bw", "avx512vl")

# The best first.
INSTRUCTION_SETS = {
    isa.name: isa
    for isa in (
        InstructionSet(
            "avx512_bf16",
            "x86_64",
            (*_AVX512, "avx512bf16", "avx512vnni"),
            16,
            (6, 4),
            scalef=True,
            pair_dot=True,
        ),
        InstructionSet("avx512", "x86_64", _AVX512, 16, (6, 4), scalef=True),
        InstructionSet("avx2", "x86_64", _AVX2, 8, (6, 2), unroll=4),
        InstructionSet("neon", "aarch64", (), 4, (6, 4)),
    )
}


def available() -> list[InstructionSet]:
    """Those that this CPU has, the best first."""
    machine = platform.machine().lower()
    machine = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)
    features = llvm.get_host_cpu_features() if machine == "x86_64" else {}
    found = (isa for isa in INSTRUCTION_SETS.values() if isa.machine == machine)
    return [isa for isa in found if all(features.get(name) for name in isa.features)]


@functools.cache
def chosen() -> InstructionSet | None:
    """The best one here, or the one that POLYHEAD_ISA names."""
    choices, name = {isa.name: isa for isa in available()}, os.environ.get("POLYHEAD_ISA")
    if name and name not in choices:
        raise ValueError(f"POLYHEAD_ISA is {name!r}, expected one that this CPU has: {', '.join(choices)}")
    return choices[name] if name else next(iter(choices.values()), None)


def required() -> InstructionSet:
    found = chosen()
    if found is None:
        raise RuntimeError(LACKING)
    return found
