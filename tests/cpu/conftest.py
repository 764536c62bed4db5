import os
import subprocess
import sys

import pytest
import torch

from polyhead.cpu import isa, launch


def _forget_kernels():
    for cached in (launch._kernel, launch._routines, launch._forward_launch):
        cached.cache_clear()


@pytest.fixture
def use_isa(monkeypatch):
    """Makes calls run on code for the given instruction set."""

    def use(record):
        monkeypatch.setattr(isa, "chosen", lambda: record)
        _forget_kernels()

    yield use
    _forget_kernels()


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def start_python():
    """Starts a script in a process of its own. The result's `finish()` gives what it printed."""

    def start(script, **environment):
        process = subprocess.Popen(
            [sys.executable, "-c", script],
            env={**os.environ, **{name: str(value) for name, value in environment.items()}},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

        def finish():
            try:
                out, err = process.communicate(timeout=240)
            finally:
                process.kill()
            assert process.returncode == 0, err
            return out.strip()

        process.finish = finish
        return process

    return start
