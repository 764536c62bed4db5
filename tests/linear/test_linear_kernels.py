"""The CPU kernels: instruction sets, threads and the edges of memory."""

import os
import subprocess
import sys

import llvmlite.binding as llvm
import pytest
import torch
from checks import results
from recurrence import RULES, check, in_pieces, tensors

import polyhead as ph
from polyhead.cpu import isa, jit

HERE, NEON = isa.available(), isa.INSTRUCTION_SETS["neon"]
LIKE_NEON = NEON._replace(name="like_neon", machine=HERE[-1].machine, features=HERE[-1].features)


@pytest.mark.parametrize("record", [*HERE[1:], LIKE_NEON], ids=lambda record: record.name)
def test_the_other_instruction_sets(monkeypatch, record):
    """Those with the best one's lanes differ from it only in how they round results."""
    monkeypatch.setattr(isa, "chosen", lambda: record)
    rule, dtype = ("normalized", torch.float16) if record is LIKE_NEON else ("delta", torch.bfloat16)
    call = tensors(rule, dtype, heads=(4, 2, 2), decay="mixed")
    check(rule, call, in_pieces([42, 3]), gradients=record.lanes != HERE[0].lanes)


def test_neon_compiles_to_vector_code():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(opt=2)
    text = jit.generate(NEON, "linear_forward.build_chunks", "delta", "bfloat16", 6, 6)
    assembly = machine.emit_assembly(jit.optimize(machine, text))
    called = {line.split()[1] for line in assembly.splitlines() if line.startswith("\tbl\t")}
    assert "fmla\tv" in assembly and not any(name.startswith("__") or name.endswith("f") for name in called)


def test_an_older_cpu_gets_plain_pytorch_and_is_told(monkeypatch):
    monkeypatch.setattr(isa, "chosen", lambda: None)
    with pytest.warns(ph.FallbackWarning, match="neither AVX2 nor NEON"):
        check("delta", tensors("delta"), gradients=False)


@pytest.mark.parametrize("rule", RULES)
def test_the_bits_depend_on_neither_threads_nor_earlier_calls(rule):
    call, before, found = tensors(rule, batch=3, length=300), torch.get_num_threads(), []

    def run(*leaves):
        return in_pieces([292, 8])(**dict(zip(call, leaves, strict=True)), normalize=rule == "normalized")

    cotangents = [torch.randn_like(call[name]) for name in ("v", "state")]
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            found.append(results(run, call.values(), cotangents))
            results(run, [x * torch.nan for x in call.values()], cotangents)  # It stays in scratch memory.
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(found[1:], found[:1] * 2, rtol=0, atol=0)


GUARDED = """
import ctypes, mmap, torch, polyhead as ph
from recurrence import tensors
from polyhead.linear import fused

def guarded(x):
    size = -(-x.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.data_ptr() + size), mmap.PAGESIZE, 0) == 0
    return pages[size - x.nbytes : size].view(x.dtype).view(x.shape).copy_(x) if x.numel() else x

def guarding(allocate):
    return lambda *args: [guarded(x) for x in allocate(*args)]

fused._new_results, fused._new_gradients = guarding(fused._new_results), guarding(fused._new_gradients)
for rule, dtype in [("delta", torch.bfloat16), ("normalized", torch.float32)]:
    for length in (3, 45, 257):
        call = {name: guarded(x).requires_grad_() for name, x in tensors(rule, dtype, length=length).items()}
        outputs = ph.linear_attention(**call, normalize=rule == "normalized")
        grads = torch.autograd.grad(outputs, list(call.values()), [guarded(x.detach()) for x in outputs])
        print(int(all(x.isfinite().all() for x in grads)), end="")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="protects pages with mprotect")
def test_inputs_and_results_may_end_at_a_protected_page():
    environment = dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path))
    assert subprocess.check_output([sys.executable, "-c", GUARDED], env=environment, text=True) == "111111"
