"""The kernels for 64-bit Arm: run under QEMU for Linux, and compiled for macOS."""

import os
import re
import shutil

import pytest
import torch
import workloads
from checks import check, inputs
from emulated import LINKER, NEON, QEMU, ROOT, Emulated, compiling_for

import polyhead as ph
from polyhead.cpu import jit


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    if not (shutil.which(QEMU) and shutil.which(LINKER) and os.path.exists(f"{ROOT}/lib/libc.so.6")):
        pytest.skip("needs the programs that `make emulator` installs")
    return Emulated(tmp_path_factory.mktemp("arm"))


@pytest.fixture
def arm(machine, set_threads):
    set_threads(3)
    with machine.in_use():
        yield


@pytest.mark.parametrize("name", workloads.ALL)
def test_each_kernel_is_accurate(arm, name):
    workloads.ALL[name]()


def test_threads_start_and_wait_for_each_other(arm):
    q, k, v = inputs(batch=1, heads=1, queries=500, keys=530, dim=13, v_dim=17)
    assert "neon, on 3 of 3 threads" in ph.explain(q, k, v).reason
    check(q, k, v)


def test_a_fault_is_reported(arm):
    table = torch.zeros(5)
    with pytest.raises(IndexError):
        ph.attention(*inputs(dim=13, v_dim=17), score_mod=lambda score, b, h, i, j: score + table[j])


def test_code_for_macos_is_vector_code_that_needs_only_the_system():
    with compiling_for("arm64-apple-darwin23.0.0"):
        target = jit.target_machine(NEON)
    text = jit.generate(NEON, "forward_kernel.build", "decode", "float16", 13, 17)
    assembly = target.emit_assembly(jit.optimize(target, text))
    assert re.search(r"fmla(\.4s)?\tv", assembly)
    outside = set(re.findall(r"\b_(\w+)(?:@GOTPAGE\b|$)", assembly, re.M)) - set(
        re.findall(r"^_(\w+):", assembly, re.M)
    )
    system = {"bzero", "memcpy", "memset", "pthread_create", "pthread_join", "sched_yield", "timespec_get"}
    assert "pthread_create" in outside and {name for name in outside if not name.startswith("Py")} <= system
