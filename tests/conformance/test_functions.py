"""Each back end computes every traceable function as PyTorch does. Each head runs one of a family."""

import pytest
import torch
from checks import compare, large, name_of
from elementwise import FLOATS, INTEGERS, SPECIAL, UNDEFINED_AT_INFINITY, function, integer_pairs

import polyhead as ph


def by_head(sources, h, x, y):
    result = function(sources[0])(x, y)
    for head, source in enumerate(sources[1:], start=1):
        result = torch.where(h == head, function(source)(x, y), result)
    return result


def through_a_kernel(sources, finish, *columns):
    """With one key, the log-sum-exp is the score. x arrives as the score, and y from a captured tensor."""
    x, y = (torch.stack(half)[None] for half in (columns[: len(sources)], columns[len(sources) :]))
    q, k = torch.nn.functional.pad(x[..., None], (0, 15)), x.new_ones(1, 1, 1, 16)

    def score_mod(score, b, h, i, j):
        return finish(by_head(sources, h, score, y[b, h, i + j]))

    return ph.attention_with_lse(q, k, k, scale=1.0, score_mod=score_mod)[1][0].unbind()


def directly(sources, finish, *columns):
    return [finish(function(s)(columns[at], columns[len(sources) + at])) for at, s in enumerate(sources)]


def check_family(sources, x, y, finish=lambda x: x, gradients=True):
    compare(
        lambda *columns: through_a_kernel(sources, finish, *columns),
        lambda *columns: directly(sources, finish, *columns),
        *([x] * len(sources) + [y] * len(sources)),
        gradients=gradients,
    )


@pytest.mark.parametrize("family", FLOATS)
def test_floats_and_their_gradients(backend, family):
    domain, sources = FLOATS[family]
    check_family(sources, *domain(torch.randn(2, 61).clamp(-3, 3)).to(backend))


@pytest.mark.parametrize("family", FLOATS)
def test_infinities_nan_and_the_edges_of_domains(backend, family):
    def finite(value):
        return torch.where(value != value, 7, value.clamp(-5, 5))

    sources = [source for source in FLOATS[family][1] if source not in UNDEFINED_AT_INFINITY]
    pairs = torch.cartesian_prod(*[torch.tensor(SPECIAL, device=backend)] * 2)
    check_family(sources, *pairs.T, finish=finite, gradients=False)


@pytest.mark.parametrize("dtype", [torch.int64, large(torch.int32)], ids=name_of)
@pytest.mark.parametrize("family", INTEGERS)
def test_integers(backend, family, dtype):
    sources = [f"({source}).long()" for source in INTEGERS[family]]
    x, y = integer_pairs(dtype)
    expected = torch.stack([function(s)(x[:, None], y).expand(len(x), len(y)) for s in sources]).to(backend)
    x, y = x.to(backend), y.to(backend)

    def differs(b, h, i, j):
        return by_head(sources, h, x[i], y[j]) != expected[h, i, j]

    q, k = (torch.ones(1, len(sources), len(z), 16, device=backend) for z in (x, y))
    wrong = ph.attention(q, k, k, mask=differs)[0].flatten(1).any(dim=1)
    assert not [source for source, bad in zip(sources, wrong, strict=True) if bad]
