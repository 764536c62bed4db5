"""Intel's OpenVINO, reading and writing PyTorch's tensors in place.

This is the stateless operation. OpenVINO decodes language models with another kernel, which owns its cache
and lengthens it with every call, and so cannot repeat one case.
"""

import functools
from typing import Any

import openvino as ov
import torch
from openvino import opset13
from torch import Tensor

from polyhead.bench.peers import layouts
from polyhead.bench.peers.way import Run, Way, require_inference
from polyhead.bench.problem import Inputs, Problem

_TYPES = {torch.float32: ov.Type.f32, torch.bfloat16: ov.Type.bf16, torch.float16: ov.Type.f16}
_core = functools.cache(ov.Core)


def ways(problem: Problem) -> dict[str, Way]:
    require_inference(problem)
    return layouts.ways(problem, ["native", layouts.ungrouped(problem)], _runs, "ScaledDotProductAttention")


def _runs(problem: Problem, arranged: layouts.Arranged) -> list[Run]:
    feeds = [_feed(inputs, arranged.mask) for inputs in layouts.contiguous(arranged).copies]
    parameters = [opset13.parameter(list(x.shape), _TYPES[x.dtype]) for x in feeds[0]]
    node = opset13.scaled_dot_product_attention(*parameters, causal=arranged.is_causal)
    config = {
        "INFERENCE_PRECISION_HINT": _precision(problem.dtype),
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_HYPER_THREADING": True,  # Or it may take fewer threads than the others.
        "ENABLE_CPU_PINNING": False,
    }
    model = _core().compile_model(ov.Model([node], parameters), "CPU", config)
    out = torch.empty_like(feeds[0][0])

    def run(feed: list[Tensor]) -> Run:
        request = model.create_infer_request()
        for index, x in enumerate(feed):
            request.set_input_tensor(index, _shared(x))
        request.set_output_tensor(_shared(out))

        def call(alive: object = (feed, out)) -> None:  # The request holds only addresses.
            request.infer(share_outputs=True)

        return Run(call, lambda _: [out.view(problem.copies[0].q.shape)])

    return [run(feed) for feed in feeds]


def _precision(dtype: torch.dtype) -> Any:
    """OpenVINO would compute in bfloat16 by default, and in place of a float16 that the CPU lacks."""
    native = _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    name = {torch.bfloat16: "BF16", torch.float16: "FP16"}.get(dtype)
    return _TYPES[dtype] if name in native else ov.Type.f32


def _feed(inputs: Inputs, mask: Tensor | None) -> list[Tensor]:
    """The operation knows no groups, but broadcasts a single KV head, so KV heads move into the batch."""
    (batch, heads), kv_heads = inputs.q.shape[:2], inputs.k.shape[1]
    tensors = [*inputs]
    if heads != kv_heads:
        tensors = [x.view(batch * kv_heads, -1, *x.shape[2:]) for x in inputs]
        if mask is not None and mask.shape[:2] != (1, 1):
            mask = mask.expand(batch, max(mask.shape[1], kv_heads), -1, -1)
            mask = mask.reshape(batch * kv_heads, -1, *mask.shape[2:]).contiguous()
    return tensors if mask is None else [*tensors, mask]


def _shared(x: Tensor) -> Any:
    return ov.Tensor(x.flatten().view(torch.uint8).numpy(), ov.Shape(list(x.shape)), _TYPES[x.dtype])
