"""Runs one ONNX Runtime operator on PyTorch's tensors in place."""

from collections.abc import Callable
from typing import Any, TypeAlias

import onnx
import onnxruntime
import torch
from torch import Tensor

onnxruntime.disable_telemetry_events()

Feed: TypeAlias = dict[str, Tensor]
_TYPES = {
    torch.float32: onnx.TensorProto.FLOAT,
    torch.float16: onnx.TensorProto.FLOAT16,
    torch.bfloat16: onnx.TensorProto.BFLOAT16,
    torch.int32: onnx.TensorProto.INT32,
}
_OPSETS = {"": 23, "com.microsoft": 1}
_IR_VERSION = 11
_FATAL_ONLY = 4  # Errors arrive as exceptions as well.


def calls(
    operator: str, inputs: list[str], outputs: list[str], feeds: list[Feed], **attributes: Any
) -> list[Callable[[], None]]:
    """A call for each feed, which holds the tensors of all `inputs` and `outputs`.

    `operator` is written with its domain, if it has one. An input named "" is left out.
    """
    domain, _, name = operator.rpartition(".")
    given = [x for x in inputs if x]

    def declared(names: list[str]) -> list[Any]:
        first = feeds[0]
        return [onnx.helper.make_tensor_value_info(x, _TYPES[first[x].dtype], first[x].shape) for x in names]

    node = onnx.helper.make_node(name, inputs, outputs, domain=domain, **attributes)
    model = onnx.helper.make_model(
        onnx.helper.make_graph([node], name, declared(given), declared(outputs)),
        opset_imports=[onnx.helper.make_opsetid(*opset) for opset in _OPSETS.items()],
        ir_version=_IR_VERSION,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = _FATAL_ONLY
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def bound(feed: Feed) -> Callable[[], None]:
        binding = session.io_binding()
        for bind, names in ((binding.bind_input, given), (binding.bind_output, outputs)):
            for x in names:
                bind(x, "cpu", 0, _TYPES[feed[x].dtype], tuple(feed[x].shape), feed[x].data_ptr())

        def call(alive: Feed = feed) -> None:  # The binding holds only addresses.
            session.run_with_iobinding(binding)

        return call

    return [bound(feed) for feed in feeds]
