"""Compiles the kernels of a call for a card that is not there, and reads what the compiler made.

Run as a script, without TRITON_INTERPRET, it takes a JSON list of cases and prints a JSON line for each.
"""

import json
import re
import subprocess
import sys
import tempfile
import traceback
from unittest import mock

import torch
import triton

import polyhead as ph
from polyhead.cuda import attend, gradients, hardware, launch
from polyhead.functional import prepare
from polyhead.strides import new_output

CARDS = {80: hardware.A100, 86: hardware.Card(86, 84, 99 * 1024), 90: hardware.H100}
HEADS, KEYS = 8, 2048


def every_operation(score, b, h, q, k):
    n = (q // (h + 1) % 7 << 2 >> 1) ** (h & 3) ^ ~b | -abs(k).int()
    x = torch.maximum(score, n.float()).minimum(score.exp()).half().float()
    y = (h + 1).float()
    for function in (
        "exp2",
        "expm1",
        "log",
        "log2",
        "log1p",
        "sqrt",
        "erf",
        "atan",
        "floor",
        "round",
        "sin",
        "cos",
    ):
        y = getattr(y, function)()
    return torch.where((x != y) & n.bool(), (-x).abs().tanh() / (y**y).fmod(3.0), score.detach())


def features(name, queries, dtype):
    causal = ph.masks.causal()
    return {
        "dense": lambda: {},
        "pages": lambda: {"mask": causal},
        "int8": lambda: {"mask": causal},
        "window": lambda: {"mask": causal & ph.masks.window(512)},
        "documents": lambda: {"mask": causal & ph.masks.documents(torch.arange(KEYS) // 300)},
        "padding": lambda: {"mask": causal & ph.masks.padding([KEYS - 5])},
        "tensor": lambda: {"mask": torch.ones(HEADS, queries, KEYS, dtype=torch.bool)},
        "alibi": lambda: {"mask": causal, "score_mod": ph.scores.alibi()},
        "softcap": lambda: {"mask": causal, "score_mod": ph.scores.softcap(30.0)},
        "dropout": lambda: {"mask": causal, "dropout": 0.1},
        "bias": lambda: {"bias": torch.zeros(HEADS, queries, KEYS, dtype=dtype, requires_grad=True)},
        "t5": lambda: {"score_mod": ph.scores.relative_bias(torch.zeros(32, HEADS, requires_grad=True))},
        "operations": lambda: {"score_mod": every_operation, "mask": ph.masks.neighborhood((32, 64), 7)},
    }[name]()


def cached(k, int8):
    cache = ph.KVCache(int8=int8, window=KEYS // 2)
    cache.append(k.zero_(), k)
    return cache.read()


def facts(compiled):
    """The resources of a kernel and the instructions that matter, from its machine code."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "--dump-resource-usage", file.name], text=True)
    ptx = compiled.asm["ptx"]
    return {
        "shared": compiled.metadata.shared,
        "stages": compiled.metadata.num_stages,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),  # Spilled registers go there.
        "wgmma": "wgmma.mma_async" in ptx,
        "mma": "mma.sync" in ptx,
        "tf32": ".tf32" in ptx,
        "tma": "cp.async.bulk.tensor" in ptx,
        "pipelined": "cp.async." in ptx,
    }


def compile_call(capability, kernel, dtype, dim, feature, tf32, deterministic, everything):
    """The main kernel of such a call, or `everything` that it launches, compiled, by name."""
    dtype, found = getattr(torch, dtype), {}
    queries = {"decode": 2, "decode_many": 8}.get(kernel, KEYS)
    q, k = torch.empty(1, HEADS, queries, dim, dtype=dtype), torch.empty(1, 2, KEYS, dim, dtype=dtype)
    v = k
    if feature in ("pages", "int8"):
        k, v = cached(k, int8=feature == "int8")
    q, k, v, program = prepare(q, k, v, **features(feature, queries, dtype))
    out, stats = new_output(q, v), torch.empty(1, HEADS, queries, 2)

    def build(function, programs, args, spec, warps=None):
        name = function.__name__.removesuffix("_kernel")
        if name not in found and (everything or kernel.startswith(name)):
            found[name] = launch.build(function, args, spec, warps or spec.warps)

    torch.backends.cuda.matmul.fp32_precision = "tf32" if tf32 else "ieee"
    with (
        mock.patch.object(hardware, "card", lambda device: CARDS[capability]),
        mock.patch.object(launch, "run", build),
        mock.patch.object(torch, "are_deterministic_algorithms_enabled", lambda: deterministic),
        torch.no_grad(),
    ):
        if kernel == "backward":
            slots = tuple(n for n, x in enumerate(program.tensors) if x.requires_grad)
            gradients.backward(out, None, q, k, v, out, stats, program, slots)
        else:
            attend.forward(q, k, v, program, out, None, None)
    return found


if __name__ == "__main__":
    for case in json.loads(sys.argv[1]):
        try:
            report = {name: facts(compiled) for name, compiled in compile_call(**case).items()}
        except Exception:
            report = {"error": traceback.format_exc()}
        print(json.dumps(report), flush=True)
