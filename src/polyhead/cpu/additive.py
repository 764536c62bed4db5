"""Kernels for additive scores, `vector . tanh(q_i + k_j)`, whose hidden features never leave the registers.

All tensors are contiguous float32: q is (batch, queries, hidden), k is (batch, keys, hidden), and the scores
are (batch, queries, keys).
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from polyhead.cpu import kernel, lanes, launch, maths, memory
from polyhead.cpu.arguments import LINE, Layout
from polyhead.cpu.code import Code
from polyhead.cpu.threads import TEAM
from polyhead.cpu.values import F32, I8, Value

_SLAB = 128  # Hidden features in a job of the backward pass.
_WORK_OF_A_THREAD = 2**15  # Fewer tanhs than this take less time than waking one.
_COMMON = "team threads counters verdicts jobs queries keys q k vector"
_ARGUMENTS = {
    "forward": Layout("", "", f"{_COMMON} scores seen seen_batch seen_query seen_key", ()),
    "backward": Layout("", "", f"{_COMMON} grad grad_q grad_k grad_vector", ()),
}


def build(code: Code, direction: str, hidden: int) -> None:
    body = _forward if direction == "forward" else _backward
    kernel.define(code, _ARGUMENTS[direction], functools.partial(body, hidden=hidden))


def _each_register(code: Code, features: int, body: Callable[[Any, int], None]) -> None:
    code.in_steps(0, features, [code.lanes], body)


def _forward(work: kernel.Worker, hidden: int) -> None:
    """A job is one query."""
    code, vector = work.code, work.vector.pointer(F32)
    with work.each_job() as row:
        b, q = row // work.queries, work.q.pointer(F32) + row * hidden
        seen = work.seen.pointer(I8) + (b * work.seen_batch + row % work.queries * work.seen_query)
        with code.loop(0, work.keys) as key:
            k, total = work.k.pointer(F32) + (b * work.keys + key) * hidden, code.variable(code.floats(0))

            def add(at: Any, count: int) -> None:
                x, y, weight = (array.load(at, code.lanes, count) for array in (q, k, vector))
                total.set(code.fma(maths.tanh(x + y), weight, total.get()))

            with code.when(seen[key * work.seen_key] != 0):
                _each_register(code, hidden, add)
            work.scores.pointer(F32)[row * work.keys + key] = lanes.fold(total.get(), Value.__add__)


def _backward(work: kernel.Worker, hidden: int) -> None:
    """A job is a slab of one batch row's features, so no two jobs add to the same gradient."""
    code, slabs = work.code, -(-hidden // _SLAB)
    with work.each_job() as job:
        b, first = job // slabs, job % slabs * _SLAB
        whole, last = (
            functools.partial(_slab, work, hidden, b, first, width) for width in (_SLAB, hidden % _SLAB)
        )
        if hidden < _SLAB or hidden % _SLAB == 0:
            (last if hidden < _SLAB else whole)()
        else:
            code.choose(first + _SLAB <= hidden, whole, last)


def _slab(work: kernel.Worker, hidden: int, b: Value, first: Value, width: int) -> None:
    code, vector = work.code, work.vector.pointer(F32) + first

    def rows(index: Value, *addresses: Value) -> list[Any]:
        return [address.pointer(F32) + (index * hidden + first) for address in addresses]

    def clear(array: Any) -> None:
        _each_register(code, width, lambda at, count: array.store(at, code.floats(0), count))

    keys = b * work.keys
    with code.loop(keys, keys + work.keys) as key:
        clear(*rows(key, work.grad_k))
    with work.long_loop(b * work.queries, (b + 1) * work.queries) as row:
        q, grad_q, grad_vector = rows(row, work.q, work.grad_q, work.grad_vector)
        clear(grad_q)
        clear(grad_vector)
        with code.loop(0, work.keys) as key:
            k, grad_k = rows(keys + key, work.k, work.grad_k)
            grad = work.grad.pointer(F32)[row * work.keys + key]

            def add(at: Any, count: int) -> None:
                x, y, weight = (array.load(at, code.lanes, count) for array in (q, k, vector))
                t = maths.tanh(x + y)
                inner = code.fma(-t, t, 1.0) * (weight * grad)
                for array, part in ((grad_q, inner), (grad_k, inner), (grad_vector, t * grad)):
                    array.store(at, array.load(at, code.lanes, count) + part, count)

            with code.when(grad != 0.0):  # That skips the keys that the query does not see.
                _each_register(code, width, add)


@functools.lru_cache(maxsize=launch.MOST_KERNELS)
def _kernel(direction: str, hidden: int) -> Any:
    return launch.load_kernel("additive.build", direction, hidden)[0]


def _launch(direction: str, jobs: int, q: Tensor, k: Tensor, vector: Tensor, *own: int) -> None:
    size, queries, keys = torch.get_num_threads(), q.shape[1], k.shape[1]
    threads = max(min(size, jobs, q.numel() * keys // _WORK_OF_A_THREAD), 1)
    addresses = q.data_ptr(), k.data_ptr(), vector.data_ptr()
    arguments = _ARGUMENTS[direction].pack(size, threads, 0, 0, jobs, queries, keys, *addresses, *own)
    workspace = memory.borrow(LINE)
    _kernel(direction, q.shape[2])(TEAM, workspace[1], arguments, b"")
    memory.give_back(workspace)


def forward(q: Tensor, k: Tensor, vector: Tensor, seen: Tensor | None) -> Tensor:
    """The scores, with zeros where `seen`, which broadcasts to them, is False."""
    batch, queries, _ = q.shape
    scores = q.new_empty(batch, queries, k.shape[1])
    seen = (q.new_ones((), dtype=torch.bool) if seen is None else seen).expand_as(scores)
    _launch("forward", batch * queries, q, k, vector, scores.data_ptr(), seen.data_ptr(), *seen.stride())
    return scores


def backward(grad: Tensor, q: Tensor, k: Tensor, vector: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and the vector."""
    grad_q, grad_k, by_query = (torch.empty_like(x) for x in (q, k, q))
    addresses = [x.data_ptr() for x in (grad, grad_q, grad_k, by_query)]
    _launch("backward", q.shape[0] * -(-q.shape[2] // _SLAB), q, k, vector, *addresses)
    return grad_q, grad_k, by_query.sum(dim=(0, 1))
