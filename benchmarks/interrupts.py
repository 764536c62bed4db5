"""How long a long call goes on after Ctrl-C, at the largest head size."""

import os
import signal
import threading
import time
from collections.abc import Callable

import torch
from harness import Targets, normal

import polyhead as ph

DELAYS = (0.02, 0.09, 0.16)  # Seconds into the call.


def latency(call: Callable[[], object], delay: float) -> float:
    timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))
    start = time.perf_counter()
    timer.start()
    try:
        call()
    except KeyboardInterrupt:
        return time.perf_counter() - start - delay
    timer.cancel()
    raise RuntimeError("the call ended before the signal")


def calls(length: int) -> dict[str, Callable[[], object]]:
    q = (normal(1, length, 256, "float32") / 16).requires_grad_()
    keys, tokens = q[:, :, :1].expand(1, 1, 2**8 * length, 256), q[:, :, :1].expand(1, 1, 16 * length, 256)
    out, linear = ph.attention(q, q, q), ph.linear_attention(tokens, tokens, tokens)[0]
    return {
        "forward": lambda: ph.attention(q, keys, keys),
        "backward": lambda: out.backward(q, retain_graph=True),
        "linear attention": lambda: ph.linear_attention(tokens, tokens, tokens),
        "its backward": lambda: linear.backward(tokens, retain_graph=True),
    }


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for call in calls(32).values():  # It compiles.
        call()
    targets, long = Targets(), calls(12288)
    for threads in sorted({1, torch.get_num_threads()}):
        torch.set_num_threads(threads)
        for name, call in long.items():
            targets.check(f"{name}, threads: {threads}", max(latency(call, x) for x in DELAYS), 0.5, "s")
    targets.exit()
