import os
import subprocess
import sys

import pytest
import torch
from arena import forget_kernels

from polyhead.cpu import isa


@pytest.fixture
def use_isa(monkeypatch):
    """Makes calls run on code for the given instruction set."""

    def use(record):
        monkeypatch.setattr(isa, "chosen", lambda: record)
        forget_kernels()

    yield use
    forget_kernels()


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
