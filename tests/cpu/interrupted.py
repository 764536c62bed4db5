"""Long calls that meet SIGINT. `test_interrupts` runs this in a process of its own, and reads the lines."""

import asyncio
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

import polyhead as ph
from polyhead.cpu import additive, linear_launch, threads

ENDLESS = 2**30  # So many tokens take no memory when they are expanded.


def tokens(length, dim=16, batch=1):
    return (torch.randn(1, 1, 1, dim) / 4).expand(batch, 1, length, dim)


def prefill(length):
    return ph.attention(tokens(200), tokens(length), tokens(length))


def decoding(length):
    return ph.attention(tokens(1), tokens(length), tokens(length))


def lopsided(length, row):
    """One job is long, so the main thread may have nothing left to do."""
    k, mine = tokens(length, batch=64), torch.arange(64) == row
    return ph.attention(tokens(48, batch=64), k, k, mask=lambda b, h, i, j: mine[b])


def backward(length):
    """The jobs of one head wait for each other. The mask opens only after the forward pass."""
    q, reach = tokens(min(length, 2**17)).requires_grad_(), torch.tensor([1])
    out = ph.attention(q, q, q, mask=lambda b, h, i, j: j < reach[b])
    reach.data.fill_(length)
    return lambda: out.backward(out.detach())


def linear(length, run=linear_launch.forward):
    """One job. Its results are expanded too, which the public function would not allow."""
    x, state = tokens(length), tokens(16)
    tensors = [x, x, x, None, None, None, tokens(length), x, state]
    return run(tensors + ([] if run is linear_launch.forward else [x, x, x, None, None, state]), 1.0, False)


def additive_backward(length):
    q = torch.randn(1, min(length, 2**12), 128)
    grad = torch.ones(1, q.shape[1], q.shape[1])
    return lambda: additive.backward(grad, q, q, q[0, 0])


def now(call, *args):
    return lambda length: lambda: call(length, *args)


LONG = {
    "prefill": now(prefill),
    "decoding": now(decoding),
    "long_first_job": lambda length: lambda: lopsided(min(length, 2**26), 0),
    "long_second_job": lambda length: lambda: lopsided(min(length, 2**26), 1),
    "backward": backward,
    "linear": now(linear),
    "linear_backward": now(linear, linear_launch.backward),
    "additive_backward": additive_backward,
}


@contextmanager
def sigint_after(seconds):
    """Gives a list that gets the process' CPU time when the signal is sent."""
    sent = []

    def send():
        sent.append(time.process_time())
        os.kill(os.getpid(), signal.SIGINT)

    timer = threading.Timer(seconds, send)
    timer.start()
    yield sent
    timer.join()


def report(name, passed):
    print(name, bool(passed), flush=True)


def interrupt(name, prepare):
    prepare(64)()  # It compiles.
    call, expected = prepare(ENDLESS), prefill_result()
    with sigint_after(0.03) as sent:
        try:
            call()
        except KeyboardInterrupt:
            prompt = time.process_time() - sent[0] < torch.get_num_threads() * 0.5
            report(name, prompt and torch.equal(prefill_result(), expected))


def prefill_result():
    q, k = torch.randn(2, 1, 2, 5000, 16, generator=torch.Generator().manual_seed(0))
    return ph.attention(q[:, :, :200], k, k)


def idle():
    before = time.process_time()
    time.sleep(0.1)
    return time.process_time() - before < 0.05


def with_handlers():
    """The mask shuts when the handler runs, which shows that it ran during the call, and ends it."""
    k, reach, seen, expected = tokens(2**26), torch.tensor([2**26]), [], prefill_result()

    def handler(*_):
        seen.append(torch.equal(prefill_result(), expected) and sys.float_info.min / 4 > 0)
        reach.fill_(1)

    signal.signal(signal.SIGINT, handler)
    with sigint_after(0.03):
        _, lse = ph.attention_with_lse(tokens(200) * 0, k, k, mask=lambda b, h, i, j: j < reach[b])
    report("a_handler_runs_during_the_call", seen == [True] and lse.exp().max() < 0.9 * 2**26)


def whole_results():
    q = torch.randn(1, 2, 2**13, 16, requires_grad=True)

    def work():
        out = ph.attention(q, q, q)
        return torch.cat([out, *torch.autograd.grad(out, q, out)])

    expected, count = work(), []
    signal.signal(signal.SIGINT, lambda *_: count.append(1))
    with sigint_after(0.01):
        got = work()
    report("a_handler_that_returns", torch.equal(got, expected) and count == [1])

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with ThreadPoolExecutor(1) as pool, sigint_after(0.01):
        try:
            other = pool.submit(work)
            prefill(ENDLESS)
        except KeyboardInterrupt:
            report("a_call_on_another_thread", torch.equal(other.result(), expected))

    async def in_loop():
        came = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, came.set)
        with sigint_after(0.01):
            got = work()
        await came.wait()
        return got

    report("an_event_loop", torch.equal(asyncio.run(in_loop()), expected))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits an ignored SIGINT.
    openmp = threads.team.parallel
    for team, count, parallel in (("one_thread", 1, openmp), ("own_threads", 3, 0), ("openmp", 2, openmp)):
        torch.set_num_threads(count)
        threads.team.parallel = parallel
        for name, prepare in LONG.items():
            if team == "openmp" or name in ("prefill", "backward"):
                interrupt(f"{name}_on_{team}", prepare)
    report("no_thread_runs_on", idle())
    with_handlers()
    whole_results()
