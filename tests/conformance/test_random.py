"""Calls drawn by Hypothesis: shapes, strides, dtypes, built-in masks, and whole expressions."""

import pytest
import torch
from checks import check, indices, inputs, randn

from conformance.test_shapes import LAYOUTS
from polyhead import masks

pytest.importorskip("hypothesis")
import expressions
from hypothesis import Phase, given, settings
from hypothesis import strategies as st


def lengths(longest):
    edges = [n + off for n in (16, 32, 64, 128, 256, 512) for off in (-1, 0, 1) if n + off <= longest]
    return st.integers(1, 20) | st.sampled_from(edges) | st.integers(1, longest)


def sizes(longest):
    return st.builds(
        lambda group, kv_heads, **rest: {"heads": group * kv_heads, "kv_heads": kv_heads, **rest},
        batch=st.integers(1, 3),
        group=st.integers(1, 3),
        kv_heads=st.integers(1, 2),
        queries=lengths(longest // 2),
        keys=lengths(longest),
    )


def run(test, backend_name, examples, **strategies):
    """Runs `test` on drawn sizes and arguments; on the interpreter, on fewer and smaller ones."""
    slow = backend_name == "interpreter"
    drawn = given(seed=st.integers(0, 2**16), size=sizes(70 if slow else 700), **strategies)

    # A failure is not shrunk: each step would compile a kernel.
    @settings(max_examples=max(examples // 8, 3) if slow else examples, phases=[Phase.generate])
    @drawn
    def example(**arguments):
        torch.manual_seed(arguments.pop("seed"))
        test(**arguments)

    example()


def test_shapes_strides_dtypes_and_masks(backend, backend_name):
    def example(size, head, layouts, kind, number, offset):
        tensors = inputs(backend, head[0], dim=head[1], v_dim=head[2], **size)
        q, k, v = (LAYOUTS[name](x) if name else x for name, x in zip(layouts, tensors, strict=True))
        b, _, i, j = indices(q, k, k.shape[2] - q.shape[2] if offset is None else offset)
        real = torch.randint(k.shape[2] + 1, q.shape[:1]).to(backend)
        table = randn(q.shape[1], q.shape[2], k.shape[2], like=q) > 1
        mask, seen = {
            "none": (None, None),
            "causal": (masks.causal(), j <= i),
            "window": (
                masks.causal() & masks.window(number) & masks.padding(real),
                (j <= i) & (j > i - number) & (j < real[b]),
            ),
            "tensor": (table, table),
        }[kind]
        check(q, k, v, mask=mask, seen=seen, q_offset=offset)

    run(
        example,
        backend_name,
        60,
        head=st.sampled_from([(torch.float32, 16, 16), (torch.bfloat16, 7, 13), (torch.float16, 16, 16)]),
        layouts=st.tuples(
            *[st.sampled_from([None, "tokens_first", "transposed", "inside_nans", "one_head"])] * 3
        ),
        kind=st.sampled_from(["none", "causal", "window", "tensor"]),
        number=st.integers(1, 400),
        offset=st.none() | st.integers(-20, 300),
    )


def test_mask_expressions(backend, backend_name):
    def example(size, source):
        mask = expressions.function("b, h, i, j", source, backend)
        check(*inputs(backend, **size), mask=mask, gradients=False)

    run(example, backend_name, 30, source=expressions.masks)


def test_score_expressions_and_all_their_gradients(backend, backend_name):
    def example(size, score, mask):
        q, k, v = inputs(backend, **size)
        check(
            *(q, k, v),
            mask=expressions.function("b, h, i, j", mask, backend),
            score_mod=expressions.function("s, b, h, i, j, t", score, backend),
            captured=[randn(expressions.TABLE, like=q)],
            bias=randn(q.shape[1], 1, k.shape[2], like=q),
        )

    run(example, backend_name, 20, score=expressions.scores, mask=expressions.masks)
