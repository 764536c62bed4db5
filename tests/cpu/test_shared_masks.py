"""Heads that have the same mask share its tiles' bits."""

import pytest
import torch
from checks import check

from polyhead.cpu import launch, schedule


@pytest.mark.parametrize("room", [0, 2**22])
@pytest.mark.parametrize("queries", [3, 130])
@pytest.mark.parametrize("axes", [(1, 1), (3, 1), (1, 4), (3, 4)])
def test_whatever_the_mask_is_shared_along(monkeypatch, axes, queries, room):
    monkeypatch.setattr(schedule, "_MOST_MASK_BYTES", room)
    launch._forward_launch.cache_clear(), launch._backward_launch.cache_clear()
    q, (k, v) = torch.randn(3, 4, queries, 16), torch.randn(2, 3, 2, 1100, 16)
    mask = torch.rand(*axes, queries, 1100) < 0.5
    mask[..., 128:512], mask[..., 640:768] = False, True
    check(q, k, v, mask=mask)
