"""Kernels on PyTorch's threads, on Python's and in forked workers."""

import ctypes
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checks import check, every_dtype, inputs, randn, results

import polyhead as ph
from polyhead.cpu import memory, threads


def everything(q, k, v, bias, table):
    torch.manual_seed(1)
    return ph.attention_with_lse(
        q,
        k,
        v,
        mask=ph.masks.causal() & ph.masks.window(700),
        bias=bias,
        score_mod=lambda score, b, h, i, j: score + table[(i - j) % 11],
        dropout=0.2,
    )


def all_results(tensors):
    q = tensors[0]
    outputs, grads = results(everything, tensors, [q.flip(2), q[..., 0].float()])
    return [*outputs, *grads]


def assert_same_bits(got, expected):
    for x, y in zip(got, expected, strict=True):
        assert torch.equal(x, y)


@pytest.mark.parametrize(
    ("sizes", "bias_shape"),
    [
        ({"batch": 1, "heads": 1, "queries": 1201, "keys": 1201}, (1, 1)),
        ({"batch": 3, "heads": 10, "kv_heads": 2, "queries": 211, "keys": 307}, (1, 1)),
        ({"batch": 5, "heads": 3, "queries": 409, "keys": 409}, (1, 3)),
        ({"batch": 2, "heads": 6, "kv_heads": 2, "queries": 2, "keys": 4099}, (2, 1)),
    ],
    ids=["one_head", "bias_for_all_heads", "bias_for_all_rows", "decoding"],
)
def test_the_bits_do_not_depend_on_the_threads(set_threads, sizes, bias_shape):
    q, k, v = inputs(**sizes)
    tensors = (q, k, v, randn(*bias_shape, q.shape[2], k.shape[2], like=q), randn(11, like=q))
    set_threads(1)
    expected = all_results(tensors)
    for count in (2, 3, 7):
        set_threads(count)
        assert_same_bits(all_results(tensors), expected)


@every_dtype
@pytest.mark.parametrize(("queries", "keys"), [(53, 141), (1, 1100), (7, 9)])
def test_what_an_earlier_call_left_in_scratch_has_no_effect(monkeypatch, dtype, queries, keys):
    q, k, v = inputs(dtype=dtype, heads=3, kv_heads=1, queries=queries, keys=keys, dim=13, v_dim=13)
    tensors, borrow = (q, k, v, randn(queries, keys, like=q), randn(11, like=q)), memory.borrow

    def with_scratch_of(byte):
        def filled(size):
            workspace = borrow(size)
            ctypes.memset(workspace[1], byte, size)
            return workspace

        monkeypatch.setattr(memory, "borrow", filled)
        return all_results(tensors)

    assert_same_bits(with_scratch_of(0xFF), with_scratch_of(0))  # NaN in every float type.


@pytest.mark.parametrize("count", [1, 2, 5])
def test_the_team_has_pytorchs_size(set_threads, monkeypatch, count):
    teams = []

    @ctypes.CFUNCTYPE(
        None, ctypes.CFUNCTYPE(None, ctypes.c_void_p), ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    )
    def recorded(work, context, size, flags):
        teams.append(size)
        work(context)

    monkeypatch.setattr(threads.team, "parallel", ctypes.cast(recorded, ctypes.c_void_p).value)
    set_threads(count)
    q, k, v = inputs(batch=1, heads=1, queries=1024, keys=1024)  # One head keeps all busy in both passes.
    ph.attention(q.requires_grad_(), k, v).sum().backward()
    assert teams == ([count, count] if count > 1 else [])


def test_the_callers_floating_point_mode_is_restored():
    ph.attention(*inputs())
    assert torch.tensor(1e-38) / 4 > 0


def test_calls_from_several_python_threads():
    cases = [inputs(queries=3 + 37 * n, keys=1100 - 50 * n, dim=16 + n % 2) for n in range(8)]

    def call(tensors):
        outputs, grads = results(lambda *x: ph.attention(*x, mask=ph.masks.causal()), tensors, tensors[:1])
        return [*outputs, *grads]

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(call, cases * 3))
    for got, tensors in zip(together, cases * 3, strict=True):
        assert_same_bits(got, call(tensors))


FORKS = """
import os, torch, polyhead as ph
from torch.utils.data import DataLoader

torch.set_num_threads(2)
q = torch.randn(1, 2, 300, 16)
expected = ph.attention(q, q, q)  # OpenMP's threads now exist, and will not be in any child.

def work(index):
    new_mask = lambda b, h, i, j: j >= 0  # It compiles in the worker.
    return ph.attention(q, q, q, mask=new_mask if index else None)

loader = DataLoader(range(4), batch_size=None, collate_fn=work, num_workers=2, multiprocessing_context="fork")
print(sum(torch.equal(out, expected) for out in loader))
child = os.fork()
if not child:  # Unlike a loader's worker, this one keeps its two threads.
    os._exit(int(ph.attention(q, q, q).tolist() != expected.tolist()))
print(os.waitpid(child, 0)[1])
"""


def test_calls_from_forked_processes(start_python):
    assert start_python(FORKS).finish().split() == ["4", "0"]


def test_a_table_far_larger_than_a_job_gets_its_gradient():
    q, k, v = inputs(batch=3, heads=5, queries=41, keys=43)
    table = randn(3, 5, 48, 43, like=q)
    check(q, k, v, q_offset=7, score_mod=lambda score, b, h, i, j, t: score + t[b, h, i, j], captured=[table])


FIRST_CALL_IN_A_CHILD = """
import os, signal, torch, polyhead as ph

torch.set_num_threads(2)
q = torch.randn(1, 2, 300, 16)
torch.ones(2**22).sum()  # Starts OpenMP's threads.
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(int(ph.attention(q, q, q).shape != q.shape))
print(os.waitpid(child, 0)[1])
"""


def test_a_first_call_in_a_forked_process(start_python):
    assert start_python(FIRST_CALL_IN_A_CHILD).finish() == "0"


@pytest.mark.skipif(sys.platform != "linux", reason="lists threads through /proc")
def test_a_call_with_little_work_leaves_pytorchs_threads_alive(set_threads):
    set_threads(6)
    q, k, v = inputs(batch=1, heads=2, queries=128, keys=128)
    assert "on 2 of 6 threads" in ph.explain(q, k, v).reason
    torch.ones(2**22).sum()
    before = set(os.listdir("/proc/self/task"))
    ph.attention(q, k, v)
    torch.ones(2**22).sum()
    assert set(os.listdir("/proc/self/task")) <= before
