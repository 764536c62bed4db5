"""What the CUDA back end says when it cannot run, and how it reports a kernel's fault."""

import importlib.util

import pytest
import torch
import triton

from polyhead import cuda
from polyhead.cuda import faults, hardware

refusal = cuda.refusal.__wrapped__
CPU = torch.device("cpu")


def test_a_missing_triton_is_named_with_its_install_command(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert refusal(CPU) == "the CUDA kernels need triton: pip install 'triton>=3.6'"


@pytest.mark.parametrize(("version", "enough"), [("3.5.1", False), ("3.6.0", True), ("3.10.0+git", True)])
def test_triton_must_be_recent(monkeypatch, version, enough):
    monkeypatch.setattr(triton, "__version__", version)
    assert (refusal(CPU) is None) == enough


def test_a_card_before_ampere_is_refused(monkeypatch):
    monkeypatch.setattr(hardware, "card", lambda device: hardware.Card(75, 40, 64 * 1024))
    assert "found sm_75" in refusal(CPU)


@pytest.mark.parametrize(
    ("code", "error"), [(faults.DIVISION, ZeroDivisionError), (faults.FIRST_SLOT, IndexError)]
)
def test_a_late_fault_is_raised_once_and_called_late(code, error):
    faults.record()[0] = 7 << 32 | code
    with pytest.raises(error, match="earlier call"):
        cuda.synchronize()
    assert faults.record().item() == 0
