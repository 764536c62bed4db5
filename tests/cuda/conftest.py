import importlib.util

import pytest
import torch

if importlib.util.find_spec("triton") is None:
    collect_ignore_glob = ["test_*.py"]

_HERE = "cuda" if torch.cuda.is_available() else "interpreter"


@pytest.fixture(params=[pytest.param(_HERE, marks=getattr(pytest.mark, _HERE))])
def backend_name(request):
    """The tests of this folder run on the card if there is one, and otherwise on the interpreter."""
    return request.param


@pytest.fixture
def launches(monkeypatch):
    """The name, number of programs, arguments and spec of every kernel that has been launched."""
    from polyhead.cuda import launch

    found, run = [], launch.run

    def recorded(kernel, programs, args, spec, warps=None):
        run(kernel, programs, args, spec, warps)
        found.append((kernel.__name__.removesuffix("_kernel"), programs, args, spec))

    monkeypatch.setattr(launch, "run", recorded)
    return found


@pytest.fixture
def pretend(monkeypatch):
    """Has the interpreter take a card's tiles and paths. A real card changes only its processors."""
    from polyhead.cuda import hardware

    real = hardware.card

    def choose(card, processors):
        def found(device):
            return (real(device) if device.type == "cuda" else card)._replace(processors=processors)

        monkeypatch.setattr(hardware, "card", found)

    return choose


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True, warn_only=True)  # The formula's own operations need not be.
    yield
    torch.use_deterministic_algorithms(False)
