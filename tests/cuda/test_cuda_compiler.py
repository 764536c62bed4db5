"""Every kernel compiled for the A100 and the H100, which needs no card, and held to their limits."""

import concurrent.futures
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import triton

from polyhead.cuda import hardware

SHARED_MEMORY = {80: hardware.A100.shared_memory, 86: 99 * 1024, 90: hardware.H100.shared_memory}


class Case(NamedTuple):
    capability: int
    kernel: str
    dim: int
    feature: str
    dtype: str = "bfloat16"
    tf32: bool = False
    deterministic: bool = False
    everything: bool = False  # The light kernels around the main one too.

    def __str__(self):
        flags = [name for name in ("tf32", "deterministic") if getattr(self, name)]
        return "-".join(
            [f"sm_{self.capability}", self.kernel, str(self.dim), self.feature, self.dtype, *flags]
        )


PASSES, KERNELS = ("prefill", "backward"), ("prefill", "backward", "decode", "decode_many")
FORWARD, CACHED = ("prefill", "decode", "decode_many"), ("pages", "int8")
CASES = [
    *(Case(sm, kernel, 128, "documents", everything=True) for sm in (80, 90) for kernel in KERNELS),
    *(Case(sm, kernel, 64, "window", "float16") for sm in (80, 90) for kernel in PASSES),
    *(Case(sm, kernel, 256, "window") for sm in (80, 90) for kernel in KERNELS),
    *(Case(sm, kernel, 512, "dense") for sm in (80, 90) for kernel in KERNELS[:3]),
    *(
        Case(90, kernel, 128, feature)
        for kernel in PASSES
        for feature in ("window", "alibi", "softcap", "bias")
    ),
    *(Case(90, kernel, 64, feature) for kernel in PASSES for feature in ("tensor", "dropout", "t5")),
    *(Case(80, kernel, 64, "window", "float32") for kernel in KERNELS),
    *(Case(80, kernel, 512, "dense", "float32") for kernel in PASSES),
    *(Case(90, kernel, 128, "dense", "float32") for kernel in PASSES),
    *(Case(90, kernel, 64, "dense", "float32", tf32=True) for kernel in PASSES),
    *(Case(sm, "backward", 64, "t5", deterministic=True) for sm in (80, 90)),
    *(Case(86, kernel, 128, "dense") for kernel in PASSES),
    *(Case(sm, kernel, 128, x) for sm in (80, 90) for kernel in FORWARD for x in CACHED),
    Case(90, "decode", 72, "operations", "float16"),
]
# The kernels that do spill, as docs/gpu.md lists them, and how many bytes a thread they may.
SPILLS = {
    "sm_80-backward-128-documents-bfloat16": 88,
    "sm_80-backward-512-dense-bfloat16": 48,
    "sm_80-backward-512-dense-float32": 2048,
    "sm_90-decode-72-operations-float16": 32,  # No spill, but the table that `sin` and `cos` keep there.
}
if triton.__version__.startswith("3.6."):
    SPILLS |= {
        "sm_80-backward-64-t5-bfloat16-deterministic": 8,
        "sm_90-backward-128-documents-bfloat16": 8,
        "sm_90-backward-128-alibi-bfloat16": 16,
        "sm_90-backward-128-softcap-bfloat16": 24,
        "sm_90-decode_many-128-documents-bfloat16": 16,
        "sm_90-decode_many-128-pages-bfloat16": 16,
    }
if triton.__version__.startswith("3.8."):
    SPILLS |= {f"sm_{sm}-prefill-128-int8-bfloat16": 8 for sm in (80, 90)}


def compile_all(cases, cache):
    environment = {name: x for name, x in os.environ.items() if name != "TRITON_INTERPRET"}
    environment = {"TRITON_CACHE_DIR": str(cache), **environment, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [
        sys.executable,
        Path(__file__).with_name("compiling.py"),
        json.dumps([x._asdict() for x in cases]),
    ]
    lines = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    return dict(zip(cases, map(json.loads, lines), strict=True))


@pytest.fixture(scope="module")
def compiled(request, tmp_path_factory):
    """The selected cases, compiled by two processes: this one may have Triton in its interpreter mode."""
    cases = [x.callspec.params["case"] for x in request.session.items if x.path == Path(__file__)]
    cache = tmp_path_factory.mktemp("triton")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        first, second = pool.map(compile_all, (cases[::2], cases[1::2]), (cache, cache))
    return first | second


@pytest.mark.parametrize("case", CASES, ids=str)
def test_compiled_kernels_suit_their_card(compiled, case):
    kernels = compiled[case]
    assert "error" not in kernels, kernels["error"]
    main, half = kernels[case.kernel.removesuffix("_many")], case.dtype != "float32"
    for name, facts in kernels.items():
        assert facts["shared"] <= SHARED_MEMORY[case.capability], name
        assert facts["stack"] <= (SPILLS.get(str(case), 0) if facts is main else 0), f"{name} spills"

    assert main["tf32"] == case.tf32
    assert (main["mma"] or main["wgmma"]) == (half or case.tf32)
    if half and case.capability == 90 and case.kernel != "decode" and case.dim <= 128:
        assert main["wgmma"] and not main["mma"]
    assert main["tma"] == (
        half and case.capability == 90 and case.kernel in PASSES and case.feature not in CACHED
    )
    if half and case.capability != 86 and case.dim <= 128 and case.feature != "operations":
        assert main["pipelined"] and main["stages"] == 3
