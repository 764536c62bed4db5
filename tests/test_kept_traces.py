"""A trace is used again where it cannot be stale, and nowhere else."""

import gc
import math
import types
import weakref

import pytest
import torch
from checks import check, inputs
from torch.nn.attention.flex_attention import and_masks

import polyhead as ph
from polyhead import trace

WIDTH = 5
SETTINGS = types.ModuleType("settings")


@pytest.fixture
def traces(monkeypatch):
    """Grows by one with each trace."""
    made, record = [], trace._record
    monkeypatch.setattr(trace, "_kept", {})
    monkeypatch.setattr(trace, "_record", lambda *args: made.append(1) or record(*args))
    return made


def near(i, j):
    return (i - j).abs() < WIDTH


def by_ids(ids):
    return lambda b, h, i, j: ids[i] == ids[j]


def new_ids():
    return torch.randint(3, (37,))


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"mask": by_ids(new_ids())},
        lambda: {"mask": and_masks(by_ids(new_ids()), lambda b, h, i, j: near(i, j))},
        lambda: {"mask": ph.masks.causal() & ph.masks.padding(torch.randint(1, 37, (2,)))},
        lambda: {"mask": torch.rand(19, 37) < 0.5, "bias": torch.randn(3, 1, 37)},
        lambda: {"score_mod": ph.scores.chain(ph.scores.alibi(torch.rand(3)), ph.scores.softcap(5.0))},
        lambda: {"score_mod": lambda score, b, h, i, j: torch.where(near(i, j), score, math.pi)},
    ],
)
def test_new_rules_of_one_form_are_traced_once_and_read_their_own_tensors(traces, options):
    q, k, v = inputs("cpu", queries=19)
    for _ in range(3):
        given = options()
        with torch.no_grad():
            before, out = len(traces), ph.attention(q, k, v, **given)
            assert len(traces) == before + (not before)
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(trace, "_kept", {})
                assert torch.equal(out, ph.attention(q, k, v, **given))


class Holder:
    max = 5  # The name of an operation.


def ways_to_change():
    """Pairs of a mask and a change to what it reads."""
    tensor, holder, numbers, table = torch.tensor(5), Holder(), [5], {"n": 5}

    def with_default(b, h, i, j, n=5):
        return j < n

    def with_keyword(b, h, i, j, *, n=5):
        return j < n

    def with_attribute(b, h, i, j):
        return j < marked.max

    def marked():
        pass

    def rebind_global():
        global WIDTH
        WIDTH += 7

    def grow():
        tensor.add_(7)

    marked.max = SETTINGS.max = 5
    return {
        "global": (lambda b, h, i, j: near(i, j), rebind_global),
        "nested": (lambda b, h, i, j: (lambda: j < WIDTH)(), rebind_global),
        "item": (lambda b, h, i, j: j < tensor.item(), grow),
        "int": (lambda b, h, i, j: j < int(tensor), grow),
        "math": (lambda b, h, i, j: j < math.sqrt(tensor) * 4, grow),
        "branch": (lambda b, h, i, j: j < 20 if tensor > 6 else j < 3, grow),
        "index": (lambda b, h, i, j: j < range(99)[tensor], grow),
        "computed": (lambda b, h, i, j: j < tensor * 2, grow),
        "object": (lambda b, h, i, j: j < holder.max, lambda: setattr(holder, "max", 12)),
        "module": (lambda b, h, i, j: j < SETTINGS.max, lambda: setattr(SETTINGS, "max", 12)),
        "function": (with_attribute, lambda: setattr(marked, "max", 12)),
        "list": (lambda b, h, i, j: j < numbers[-1], lambda: numbers.append(12)),
        "dict": (lambda b, h, i, j: j < table["n"], lambda: table.update(n=12)),
        "default": (with_default, lambda: setattr(with_default, "__defaults__", (12,))),
        "keyword": (with_keyword, lambda: with_keyword.__kwdefaults__.update(n=12)),
    }


@pytest.mark.parametrize("name", ways_to_change())
def test_a_change_is_seen_however_it_is_read(name):
    q, k, v = inputs("cpu")
    mask, change = ways_to_change()[name]
    for step in (lambda: None, lambda: None, change):
        step()
        check(q, k, v, mask=mask, gradients=False)


def test_shapes_and_sharing_of_tensors_count():
    q, k, v = inputs("cpu")

    def rule(x, y):
        return lambda b, h, i, j: (x[i] == y[j]) | (j < len(x) - 37)

    one, other, longer = new_ids(), new_ids(), torch.randint(3, (50,))
    for x, y in ((one, one), (one, other), (other, other), (longer, other)):
        check(q, k, v, mask=rule(x, y), gradients=False)


def test_a_function_with_effects_runs_on_every_call():
    count, tally = 0, torch.tensor(0)

    def counting(b, h, i, j):
        nonlocal count
        count = 1
        return j >= 0

    def tallying(b, h, i, j):
        total = tally
        total += 1
        return j >= 0

    for _ in range(3):
        count = 0
        ph.attention(*inputs("cpu"), mask=counting), ph.attention(*inputs("cpu"), mask=tallying)
        assert count == 1
    assert tally == 3


def test_alibi_follows_the_number_of_heads():
    for heads in (4, 8, 4):
        slopes = torch.exp2(-8 * torch.arange(1, heads + 1) / heads)
        q = torch.randn(1, heads, 20, 16)
        ours, given = (ph.attention(q, q, q, score_mod=ph.scores.alibi(x)) for x in (None, slopes))
        torch.testing.assert_close(ours, given)


def test_a_kept_trace_holds_no_tensor():
    ids = new_ids()
    ph.attention(*inputs("cpu"), mask=by_ids(ids))
    alive = weakref.ref(ids)
    del ids
    gc.collect()
    assert alive() is None


def test_a_rebinding_during_the_trace_spoils_no_later_call(monkeypatch):
    (q, k, v), width, record = inputs("cpu"), 5, trace._record

    def mask(b, h, i, j):
        return j < width

    def as_another_thread_might(*args):
        nonlocal width
        width = 20
        return record(*args)

    with monkeypatch.context() as patch, torch.no_grad():
        patch.setattr(trace, "_record", as_another_thread_might)
        ph.attention(q, k, v, mask=mask)
    width = 5
    with torch.no_grad():
        assert torch.equal(ph.attention(q, k, v, mask=mask), ph.attention(q, k, v, mask=torch.arange(37) < 5))


def test_a_rule_of_ones_own_may_read_the_shape():
    half = ph.masks.Mask(lambda s: s[5] < s.shape[3] // 2, fixed=False)
    for keys in (37, 20):
        check(*inputs("cpu", keys=keys), mask=half, seen=torch.arange(keys) < keys // 2, gradients=False)


def test_a_value_that_is_read_unobserved_is_not_kept():
    (q, k, v), width = inputs("cpu"), torch.tensor(5)
    for _ in range(2):
        width.add_(7)
        with torch._C.DisableTorchFunction():
            out = ph.attention(q, k, v, mask=lambda b, h, i, j: j < int(width))
        assert torch.equal(out, ph.attention(q, k, v, mask=torch.arange(37) < width))
