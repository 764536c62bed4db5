"""Choosing an instruction set. `test_guard_pages` and `test_neon` hold each one to the accuracy rule."""

import pytest
import torch
from checks import check, inputs

import polyhead as ph
from polyhead.cpu import isa, limits

HERE = isa.available()


@pytest.mark.parametrize("record", HERE, ids=lambda record: record.name)
def test_a_call_says_which_one_it_uses(use_isa, record):
    use_isa(record)
    assert f"for {record.name}," in ph.explain(*inputs()).reason


def test_the_environment_names_an_instruction_set(monkeypatch):
    monkeypatch.setenv("POLYHEAD_ISA", HERE[-1].name)
    assert isa.chosen.__wrapped__() == HERE[-1]
    monkeypatch.setenv("POLYHEAD_ISA", "mmx")
    with pytest.raises(ValueError, match=f"POLYHEAD_ISA is 'mmx'.*{HERE[0].name}"):
        isa.chosen.__wrapped__()


def test_an_older_cpu_gets_the_reference_and_is_told(use_isa):
    use_isa(None)
    with pytest.warns(ph.FallbackWarning, match="neither AVX2 nor NEON"):
        check(*inputs(), gradients=False)


def test_limits_are_measured(monkeypatch):
    monkeypatch.setattr(limits, "_TRIES", 1)
    monkeypatch.setattr(limits, "_BYTES", 2**24)
    assert 0 < limits.peak_flops(torch.bfloat16) < 1e15
    assert 0 < limits.read_bandwidth() < 1e14
