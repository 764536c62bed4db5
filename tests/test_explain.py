"""`explain` names the back end and counts its tiles."""

import pytest
import torch
from checks import indices, inputs

import polyhead as ph
from polyhead import dispatch


def test_a_float_mask_skips_the_tiles_that_a_boolean_one_does():
    q, added = torch.randn(1, 2, 600, 16), torch.nn.Transformer.generate_square_subsequent_mask(600)
    assert ph.explain(q, q, q, bias=added).skipped == ph.explain(q, q, q, mask=added == 0).skipped > 0.3
    assert torch.equal(
        ph.attention(q, q, q, bias=added, scale=1.0), ph.attention(q, q, q, mask=added == 0, scale=1.0)
    )


def test_it_counts_tiles_as_their_elements_say():
    q, k, v = inputs(queries=701, keys=1031)
    b, _, i, j = indices(q, k)
    explanation = ph.explain(q, k, v, mask=ph.masks.causal() & ph.masks.padding([1031, 300]))
    seen = ((j <= i + 330) & (j < torch.tensor([1031, 300])[b]))[:, 0]
    height, width = explanation.tile
    tiles = [tile for row in seen for band in row.split(height) for tile in band.split(width, dim=1)]
    full, empty = sum(bool(x.all()) for x in tiles), sum(not x.any() for x in tiles)
    assert explanation.backend == "cpu"
    assert (explanation.full, explanation.empty) == (3 * full, 3 * empty)
    assert explanation.partial == 3 * (len(tiles) - full - empty) > 0
    assert explanation.skipped == empty / len(tiles)
    assert f"{3 * empty} skipped" in str(explanation)


@pytest.mark.parametrize(
    ("mask", "skipped"), [(None, 0), (lambda b, h, i, j: True, 0), (torch.tensor(False), 1)]
)
def test_masks_without_an_edge(mask, skipped):
    explanation = ph.explain(*inputs(queries=301, keys=301), mask=mask)
    assert (explanation.skipped, explanation.partial) == (skipped, 0)


@pytest.mark.parametrize(
    ("tensors", "reason"),
    [
        (inputs(dtype=torch.float64), "float64"),
        (inputs(keys=0), "empty"),
        (inputs(queries=0), "empty"),
        (inputs("meta"), "no kernels for meta"),
    ],
)
def test_it_says_why_a_call_is_not_fused(tensors, reason):
    explanation = ph.explain(*tensors, mask=ph.masks.causal())
    assert explanation.backend == "reference"
    assert reason in explanation.reason


def test_an_unfusable_function():
    with pytest.warns(ph.FallbackWarning, match="asinh"):
        explanation = ph.explain(*inputs(), score_mod=lambda score, *_: score.asinh())
    assert (explanation.backend, explanation.skipped) == ("reference", 0)
    assert "cannot be fused" in explanation.reason


def test_it_runs_nothing_and_draws_nothing(monkeypatch):
    q, k, v = inputs()
    monkeypatch.setattr(dispatch.backend(q), "forward", lambda *args: pytest.fail("a kernel ran"))
    state = torch.get_rng_state()
    ph.explain(q, k, v, dropout=0.5)
    assert torch.equal(torch.get_rng_state(), state)
