"""The plan never calls a tile empty or full unless it is."""

import pytest
from tiles import verdicts
from truth import grid

pytest.importorskip("hypothesis")
import expressions
from hypothesis import given, settings
from hypothesis import strategies as st


@settings(max_examples=120)
@given(expressions.masks, st.sampled_from([(1, 32, 32), (2, 23, 41), (3, 64, 16)]))
def test_the_plan_is_sound(source, tile):
    mask, shape = expressions.function("b, h, i, j", source), (1, 2, 59, 71)
    for (some, every), (any_seen, all_seen) in verdicts(mask, mask(*grid(*shape)).expand(shape), tile):
        assert some >= any_seen
        assert every <= all_seen
