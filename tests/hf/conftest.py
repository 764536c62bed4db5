import pytest

import polyhead as ph


@pytest.fixture(scope="session", autouse=True)
def registered():
    ph.hf.register()


@pytest.fixture
def backend_name():
    """With `backend`, a test fails unless `polyhead.cpu.forward` ran and the reference did not."""
    return "cpu"
