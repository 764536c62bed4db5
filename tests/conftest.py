"""The `backend` fixture, which runs a test once on each back end, and settings for the whole run.

Choose back ends by their marks: `pytest -m cpu`, `pytest -m "not interpreter"`.
"""

import collections
import importlib
import importlib.util
import os
import shutil
import tempfile

import pytest
import torch

CARD = torch.cuda.is_available()
MODULES = {"cpu": "polyhead.cpu", "interpreter": "polyhead.cuda", "cuda": "polyhead.cuda"}
BACKENDS = ["reference", "cpu"]
if importlib.util.find_spec("triton"):
    BACKENDS.append("cuda" if CARD else "interpreter")
if not CARD:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported.

if importlib.util.find_spec("hypothesis"):
    import hypothesis

    hypothesis.settings.register_profile(
        "polyhead",
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("polyhead")

pytest.register_assert_rewrite("checks")


def pytest_configure(config):
    cache = os.environ["POLYHEAD_CACHE"] = tempfile.mkdtemp(prefix="polyhead-tests-")
    config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))
    config.addinivalue_line("filterwarnings", "error::polyhead.FallbackWarning")
    for name in ("reference", *MODULES):
        config.addinivalue_line("markers", f"{name}: runs on that back end")
    config.addinivalue_line("markers", "large: too slow for Triton's interpreter")
    config.addinivalue_line("markers", "no_kernel: the call is expected to end without a fused kernel")


def pytest_collection_modifyitems(items):
    items[:] = [
        x for x in items if not (x.get_closest_marker("large") and x.get_closest_marker("interpreter"))
    ]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[pytest.param(name, marks=getattr(pytest.mark, name)) for name in BACKENDS])
def backend_name(request):
    return request.param


@pytest.fixture
def backend(backend_name, request, monkeypatch):
    """The device on which calls reach the back end. The test fails if they ran on any other."""
    from polyhead import dispatch, reference

    calls = collections.Counter()

    def count(module, function, name):
        original = getattr(module, function)

        def counted(*args, **kwargs):
            calls[name] += 1
            return original(*args, **kwargs)

        monkeypatch.setattr(module, function, counted)

    device = torch.device("cuda" if backend_name == "cuda" else "cpu")
    count(reference, "attend", "reference")
    if backend_name == "reference":
        monkeypatch.setattr(dispatch, "refusal", lambda *args: dispatch.Refusal("the test chose it"))
    else:
        monkeypatch.setitem(dispatch.BACKENDS, device.type, MODULES[backend_name])
        count(importlib.import_module(MODULES[backend_name]), "forward", backend_name)
    yield device
    if not request.node.get_closest_marker("no_kernel"):
        assert set(calls) == {backend_name}, f"expected only {backend_name} to run, got {dict(calls)}"
