"""The CPU kernels on threads. `tests/cpu` runs them on each instruction set and against guard pages."""

import pytest
import torch
from checks import results
from recurrence import RULES, check, in_pieces, tensors

import polyhead as ph
from polyhead.cpu import isa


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
