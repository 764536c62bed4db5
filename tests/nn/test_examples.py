"""Each example runs, and learns its task."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example_learns(path):
    assert runpy.run_path(str(path))["main"]() >= 0.8  # Untrained, the best of them gets a quarter right.
