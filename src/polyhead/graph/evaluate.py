"""The graph's meaning: each node computed by PyTorch on broadcast tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from polyhead import modes
from polyhead.graph.nodes import DIVISIONS, FLOAT_FUNCTIONS, KINDS, Graph
from polyhead.graph.program import Program, division_error, index_error

_SMALL_TABLE = 2**22
_SAME_NAME = "add sub mul div fmod pow neg abs lt le eq ne where detach"
_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **{op: getattr(torch, op) for op in (*_SAME_NAME.split(), *FLOAT_FUNCTIONS)},
    **{op: getattr(torch, f"bitwise_{op}") for op in ("and", "or", "xor", "not")},
    "min": torch.minimum,
    "max": torch.maximum,
    "floordiv": torch.floor_divide,
    "mod": torch.remainder,
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
}


def evaluate(
    graph: Graph, output: int, program: Program, inputs: Mapping[str, Tensor], live: Tensor | None = None
) -> Tensor:
    """The value of node `output`. Where `live` is false, nothing raises and no gradient flows."""
    device = next(iter(inputs.values())).device
    values: dict[int, Tensor] = {}
    for index in graph.needed(output):
        op, kind, arguments, value = graph.nodes[index]
        args, dtype = [values[arg] for arg in arguments], KINDS[kind]
        if op == "input":
            result = inputs[value]
        elif op == "const":
            result = _scalar(value, dtype, device)
        elif op == "number":
            result = _scalar(
                (program.reals if dtype.is_floating_point else program.integers)[value], dtype, device
            )
        elif op == "load":
            result = _load(program.tensors[value[0]], args, live, dtype)
        elif op == "call":
            result = _call_on_scalars(program.functions[value], args, live, dtype)
        elif op == "cast":
            result = args[0].to(dtype)
        elif op == "narrow":
            result = args[0].to(getattr(torch, value)).to(dtype)
        elif op in DIVISIONS:
            _refuse(args[1] == 0, live, division_error)
            result = _OPERATIONS[op](args[0], args[1].masked_fill(args[1] == 0, 1))
        else:
            result = _OPERATIONS[op](*args)
        if live is not None and op in ("input", "load") and result.requires_grad:
            result = torch.where(live, result, result.detach())
        values[index] = result
    return values[output]


def _scalar(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    if dtype.is_floating_point:
        return torch.tensor(value, dtype=dtype, device=device)
    return torch.full((), value, dtype=torch.int64, device=device).to(dtype)


def _refuse(wrong: Tensor, live: Tensor | None, error: Callable[[], Exception]) -> None:
    wrong = wrong if live is None else wrong & live
    if torch.compiler.is_compiling():  # A compiled graph can stop, but not with an error of our choice.
        torch._assert_async(~wrong.any(), "a mask or score function indexes out of range or divides by zero")
    elif _anywhere(wrong):
        raise error()


def _anywhere(flags: Tensor) -> bool:
    flags = torch.func.debug_unwrap(flags)  # Under vmap: in any sample.
    return not modes.without_values(flags) and bool(flags.any())


def _load(tensor: Tensor, indices: Sequence[Tensor], live: Tensor | None, dtype: torch.dtype) -> Tensor:
    safe = []
    for index, size in zip(indices, tensor.shape, strict=True):
        outside = (index < -size) | (index >= size)
        _refuse(outside, live, lambda: index_error(tensor))
        safe.append(torch.atleast_1d(index.masked_fill(outside, 0)))
    return _for_summing(tensor)[tuple(safe)].to(dtype)


def _for_summing(table: Tensor) -> Tensor:
    """A table's gradient is summed one term at a time, so it is indexed in the widest type that fits."""
    if not table.requires_grad:
        return table
    small = table.numel() <= _SMALL_TABLE and table.device.type in ("cpu", "cuda")
    return table.to(torch.promote_types(table.dtype, torch.float64 if small else torch.float32))


class _ScalarIndexing(TorchFunctionMode):
    """Lets `table[i]` work under vmap, where PyTorch would try to read a scalar `i` as a number."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__getitem__:
            return func(*args, **(kwargs or {}))
        tensor: Any = _for_summing(args[0])
        key = args[1]
        key = key if isinstance(key, tuple) else (key,)
        used = [index is not None and index is not Ellipsis for index in key]
        dim, rest = 0, []
        for at, index in enumerate(key):
            if index is Ellipsis:
                dim = tensor.dim() - sum(used[at:])
            if isinstance(index, Tensor) and index.dim() == 0 and index.dtype in (torch.int64, torch.int32):
                tensor = tensor[(*[slice(None)] * dim, index[None])].squeeze(dim)
            else:
                dim += used[at]
                rest.append(index)
        return tensor[tuple(rest)].to(args[0].dtype)


def _call_on_scalars(
    function: Callable[..., Any], args: Sequence[Tensor], live: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """`function` at every position, as if called on scalars: FlexAttention's contract."""
    spread = torch.broadcast_tensors(*args)
    flat = [x.clone(memory_format=torch.contiguous_format).view(-1) for x in spread]  # It may write to them.
    if live is not None:  # A position that is not live repeats one that is, so it cannot raise or give NaN.
        if not _anywhere(live):
            return args[0]
        live = live.reshape(-1)
        flat = [x.where(live, x[live.byte().argmax()[None]]) for x in flat]
    with _ScalarIndexing():
        result = torch.vmap(function, randomness="different")(*flat)
    if result.numel() != spread[0].numel() or (dtype == torch.bool and result.dtype != dtype):
        raise TypeError(
            f"a mask function must return one bool and a score function one number for each position, "
            f"got {result.dtype} of shape {tuple(result.shape[1:])}"
        )
    return result.reshape(spread[0].shape).to(dtype)
