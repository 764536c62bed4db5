"""Ctrl-C during a long call, and handlers that let the call go on."""

import sys
from pathlib import Path

import pytest
from interrupted import LONG


@pytest.mark.skipif(sys.platform == "win32", reason="sends itself SIGINT")
def test_sigint_during_long_calls(start_python):
    script = (Path(__file__).parent / "interrupted.py").read_text()
    found = dict(
        line.split() for line in start_python(script, OMP_WAIT_POLICY="PASSIVE").finish().splitlines()
    )
    assert [name for name, passed in found.items() if passed != "True"] == []
    assert len(found) == len(LONG) + 9, found  # A call that ends by itself reports nothing.
