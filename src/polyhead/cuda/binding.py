"""Turns a call into what its kernels take: a `Spec` to compile for and a `Call` to run with."""

import functools
from typing import Any

import torch
from torch import Tensor

from polyhead.cache.rows import ALIGNMENT, padded
from polyhead.cache.stored import Stored
from polyhead.cuda import faults, hardware, layout, tiles
from polyhead.cuda.kernels.arguments import Aligned, Call, Wide
from polyhead.cuda.lowering import Variant
from polyhead.cuda.spec import Key, Spec, specialise
from polyhead.cuda.widths import SHORT
from polyhead.graph.nodes import Graph
from polyhead.graph.program import Program


@functools.cache
def _quadratic_slots(graph: Graph) -> list[int]:
    """The tensors that have a row for each query, read along the keys: a dense mask or bias."""
    loads = [(index, node) for index, node in enumerate(graph.nodes) if node.op == "load" and node.args]
    return [
        node.value[0]
        for index, node in loads
        if "q" in graph.inputs[index] and graph.nodes[node.args[-1]][::3] == ("input", "k")
    ]


def _aligned_fields(x: Tensor) -> Aligned | None:
    strides = [stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)]
    numbers = (*strides[:-1], x.shape[-1])
    if x.stride(-1) != 1 or x.data_ptr() % 16 or any(n % ALIGNMENT for n in numbers):
        return None
    return Aligned((x, *numbers))


def _is_short(x: Tensor) -> bool:
    extent = sum(size * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return max(extent, x.numel(), *(2 * size for size in x.shape)) < 2**31


def captured_values(program: Program, longest: int, coarse: bool) -> tuple[Variant, tuple[Any, ...]]:
    """What the generated functions may assume, and the `captured` that they read."""
    tensors, integers = program.tensors, tuple(program.integers)
    short = max((longest, *map(abs, integers))) < SHORT and all(map(_is_short, tensors))
    dense = {
        slot: fields for slot in _quadratic_slots(program.graph) if (fields := _aligned_fields(tensors[slot]))
    }
    values = (
        integers,
        tuple(map(float, program.reals)),
        tuple(dense.get(slot) or (x, *x.stride()) for slot, x in enumerate(tensors)),
        tuple(tuple(x.shape) for x in tensors),
    )
    return Variant(short, frozenset(dense), coarse), values if short else Wide(values)


def bind(
    kernel: str, inputs: tuple[Any, ...], program: Program, slots: tuple[int, ...] | None = None
) -> tuple[Spec, Call]:
    """`inputs` are q, k, v and any other tensor that the kernel reads in tiles, all aligned."""
    q, _, v = inputs[:3]
    (batch, heads, queries, dim), (_, kv_heads, keys, v_dim) = q.shape, v.shape
    stored = v.data.dtype if isinstance(v, Stored) else None
    card, coarse = hardware.card(q.device), q.dtype is not torch.float32
    variant, captured = captured_values(program, max(batch, heads, queries, keys), coarse)
    # Decoding is bound by memory either way, and descriptors cost the host time.
    tma = (
        card.hopper
        and coarse
        and not kernel.startswith("decode")
        and stored is None
        and layout.describable(*inputs)
    )
    tf32 = not coarse and torch.backends.cuda.matmul.fp32_precision == "tf32"
    deterministic = slots is not None and torch.are_deterministic_algorithms_enabled()
    by_pages = stored is torch.int8 or (stored is not None and kernel == "prefill")
    sizes = tiles.choose(
        kernel,
        card,
        q.dtype,
        max(dim, v_dim),
        program.graph,
        bool(slots) + deterministic + by_pages,
    )
    spec = specialise(
        Key(
            program.graph,
            variant,
            card,
            q.dtype,
            dim,
            padded(v_dim),
            sizes,
            tma,
            tf32,
            slots,
            deterministic,
            stored,
        )
    )
    scales = float(program.scale), float(program.keep_scale)
    return spec, Call(
        batch,
        heads,
        heads // kv_heads,
        queries,
        keys,
        *scales,
        captured,
        faults.record(),
        faults.new_ticket(),
    )
