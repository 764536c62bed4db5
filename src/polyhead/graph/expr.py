"""Proxy values that record what is done to them, with PyTorch's rules for dtypes.

`torch.compile` runs this code symbolically, so it keeps to plain lists, tuples and strings.
"""

import dataclasses
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from polyhead import modes
from polyhead.graph.nodes import KINDS, Graph, Node

_NARROW_INTEGERS = {torch.uint8: (0, 255), torch.int8: (128, 255), torch.int16: (32768, 65535)}
_HALVES = {torch.bfloat16: "bfloat16", torch.float16: "float16"}
_KIND_OF = {
    **{dtype: kind for kind, dtype in KINDS.items()},
    **dict.fromkeys(_NARROW_INTEGERS, "int32"),
    **dict.fromkeys(_HALVES, "float32"),
}
_NAME_OF = {dtype: str(dtype).removeprefix("torch.") for dtype in _KIND_OF}

# Element-wise functions by their name in PyTorch; `polyhead.graph.functions` fills it.
FUNCTIONS: dict[str, Callable[..., Any]] = {}


class Unfusable(Exception):
    """A function used an operation that the graph lacks. The argument names it."""


class NotScalar(Unfusable):
    """A value has dimensions left. An element-wise function then tries again, one element at a time."""


def not_scalar(shape: torch.Size) -> NotScalar:
    return NotScalar(f"arithmetic on a tensor of shape {tuple([int(size) for size in shape])}")


class Tape:
    """Records nodes. Tensors and numbers are kept beside them, so that they never key a kernel."""

    def __init__(self, device: torch.device | None = None) -> None:
        self.device = device
        self.nodes: list[tuple[str, str, tuple[int, ...], Any]] = []
        self.tensors: list[Tensor] = []
        self.integers: list[Any] = []
        self.reals: list[float] = []
        self.functions: list[Callable[..., Any]] = []
        self.needs_gradients = False  # True while a score function that may be differentiated runs.

    def emit(self, op: str, dtype: torch.dtype, args: Sequence["Expr"] = (), value: Any = None) -> "Expr":
        if dtype not in _KIND_OF:
            raise Unfusable(f"the dtype {dtype}")
        if self.needs_gradients and not torch.is_grad_enabled():
            self.refuse_gradients(args)
        self.nodes.append((op, _KIND_OF[dtype], tuple([arg.index for arg in args]), value))
        return Expr(self, len(self.nodes) - 1, dtype)

    def refuse_gradients(self, values: Sequence["Expr"]) -> None:
        """Where grad mode is off, a value with a gradient loses it or gets one that the tape cannot see."""
        wanted = {x.index for x in values}
        for index in reversed(range(len(self.nodes))):
            op, kind, args, value = self.nodes[index]
            if index in wanted and kind.startswith("float") and op != "detach":
                if op == "input" or (op == "load" and self.tensors[value[0]].requires_grad):
                    raise Unfusable("`torch.no_grad` or a custom `autograd.Function`")
                wanted.update(args)

    def input(self, name: str, dtype: torch.dtype = torch.int64) -> "Expr":
        return self.emit("input", dtype, (), name)

    def const(self, value: float, dtype: torch.dtype) -> "Expr":
        return self.emit("const", dtype, (), value)

    def number(self, value: Any, dtype: torch.dtype) -> "Expr":
        if dtype.is_floating_point:
            self.reals.append(float(value))
            return self.emit("number", dtype, (), len(self.reals) - 1)
        if not -(2**63) <= value < 2**63:
            raise OverflowError(f"a mask or score function uses {value}, which does not fit in 64 bits")
        if type(value) is not int and not isinstance(value, torch.SymInt):
            value = int(bool(value) if dtype == torch.bool else value)
        self.integers.append(value)
        return self.emit("number", torch.int64, (), len(self.integers) - 1).cast(dtype)

    def load(self, tensor: Tensor, indices: Sequence["Expr"]) -> "Expr":
        if tensor.layout != torch.strided or tensor.dtype not in _KIND_OF:
            raise Unfusable(f"a {tensor.layout} tensor of {tensor.dtype}")
        self.tensors.append(tensor)
        return self.emit("load", tensor.dtype, indices, (len(self.tensors) - 1, _NAME_OF[tensor.dtype]))

    def lift(self, x: Any, dtype: torch.dtype | None = None) -> "Expr":
        """`x`, a traced value, a one-element tensor or a number, as a traced value of `dtype`."""
        if isinstance(x, Tensor):
            if x.numel() != 1:
                raise not_scalar(x.shape)
            x = self.load(x, [self.const(0, torch.int64) for _ in x.shape])
        elif not isinstance(x, Expr):
            return self.number(x, dtype or common_dtype([x]))
        return x if dtype is None else x.cast(dtype)

    def text(self, *outputs: "Expr | None") -> str:
        """The graph's shape as a string, which `polyhead.graph.nodes.parse` reads."""
        return repr((tuple(self.nodes), tuple([None if x is None else x.index for x in outputs])))


class Extension(Tape):
    """A tape that adds derived nodes to a finished graph. Its numbers are literals."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph = graph
        self.nodes.extend(graph.nodes)

    def __getitem__(self, index: int) -> "Expr":
        return Expr(self, index, KINDS[self.nodes[index][1]])

    def number(self, value: Any, dtype: torch.dtype) -> "Expr":
        return self.const(value, dtype)

    def graph(self) -> Graph:
        return dataclasses.replace(self._graph, nodes=tuple(Node(*node) for node in self.nodes))


def common_dtype(values: Sequence[Any]) -> torch.dtype:
    """PyTorch's result dtype: a number counts only if it is of a higher class than the tensors."""
    dtype, real, integer = torch.bool, False, False
    for x in values:
        if isinstance(x, (Expr, Tensor)):
            dtype = x.dtype if dtype in (torch.bool, x.dtype) else torch.promote_types(dtype, x.dtype)
        elif isinstance(x, (int, torch.SymInt, numbers.Integral)):
            integer = integer or not isinstance(x, bool)
        elif isinstance(x, (float, torch.SymFloat, numbers.Real)):
            real = True
        else:
            raise Unfusable(f"a value of type {type(x).__name__}")
    if real and not dtype.is_floating_point:
        return torch.float32
    return torch.int64 if integer and dtype == torch.bool else dtype


def float_dtype(values: Sequence[Any]) -> torch.dtype:
    dtype = common_dtype(values)
    return dtype if dtype.is_floating_point else torch.float32


def tape_of(values: Sequence[Any]) -> Tape:
    for x in values:
        if isinstance(x, Expr):
            return x.tape
    raise Unfusable("an operation with a traced value in an unusual place")


def apply(op: str, *args: Any, dtype: torch.dtype | None = None, gives: torch.dtype | None = None) -> "Expr":
    """Record `op` on `args`, brought to one dtype."""
    tape, dtype = tape_of(args), dtype or common_dtype(args)
    return tape.emit(op, gives or dtype, [tape.lift(x, dtype) for x in args]).wrapped()


def _operator(name: str, reflected: bool = False) -> Callable[["Expr", Any], "Expr"]:
    def operator(self: "Expr", other: Any) -> "Expr":
        try:
            return FUNCTIONS[name](other, self) if reflected else FUNCTIONS[name](self, other)
        except NotScalar:
            return call(name, (other, self) if reflected else (self, other), {})

    return operator


class Expr:
    """A traced scalar. It stands in for the zero-dimensional tensors that FlexAttention passes."""

    __array_ufunc__ = None  # NumPy's scalars leave their operators to ours.
    shape = torch.Size()
    ndim = 0

    def __init__(self, tape: Tape, index: int, dtype: torch.dtype) -> None:
        self.tape = tape
        self.index = index
        self.dtype = dtype

    @property
    def device(self) -> torch.device | None:
        return self.tape.device

    def cast(self, dtype: torch.dtype) -> "Expr":
        """The value for arithmetic in `dtype`; 16-bit floats are computed in float32."""
        if dtype == self.dtype:
            return self
        if _KIND_OF.get(dtype) == _KIND_OF[self.dtype]:
            return Expr(self.tape, self.index, dtype).wrapped()
        return self.tape.emit("cast", dtype, [self]).wrapped()

    def stored_as(self, dtype: torch.dtype) -> "Expr":
        """The value after `.to(dtype)`."""
        x = self.cast(dtype)
        return self.tape.emit("narrow", dtype, [x], _HALVES[dtype]) if dtype in _HALVES else x

    def wrapped(self) -> "Expr":
        """The value brought into the range of its dtype, where that is narrower than its node."""
        if self.dtype not in _NARROW_INTEGERS:
            return self
        half, bits = (self.tape.const(x, torch.int32) for x in _NARROW_INTEGERS[self.dtype])
        wide = Expr(self.tape, self.index, torch.int32)
        return Expr(self.tape, (((wide + half) & bits) - half).index, self.dtype)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call(name_of(func), args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in FUNCTIONS:
            raise Unfusable(f"`{name}`")
        return lambda *args, **kwargs: call(
            "where_method" if name == "where" else name, (self, *args), kwargs
        )

    def __getitem__(self, key: Any) -> "Expr":
        parts = [x for x in (key if isinstance(key, tuple) else [key]) if x is not Ellipsis]
        if len(parts) > 1 or (parts and parts[0] is not None):
            raise IndexError("too many indices: the arguments of a mask or score function are scalars")
        return FUNCTIONS["unsqueeze"](self, 0) if parts else self

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a mask or score function cannot branch on its arguments with Python's `if`, `and`, `or`, "
            "`not`, `min` or `max`: use torch.where(condition, a, b), `&`, `|`, `~` or torch.minimum"
        )

    def __index__(self) -> NoReturn:
        raise TypeError(
            "the arguments of a mask or score function are not Python numbers: index tensors rather "
            "than lists, and use torch's functions rather than those of `math`"
        )

    __iter__: Any = __index__
    item = tolist = __index__
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("lshift"), _operator("lshift", True)
    __rshift__, __rrshift__ = _operator("rshift"), _operator("rshift", True)
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__: Any = _operator("eq")
    __ne__: Any = _operator("ne")
    __hash__ = object.__hash__

    def __neg__(self) -> "Expr":
        return call("neg", (self,), {})

    def __pos__(self) -> "Expr":
        return self

    def __abs__(self) -> "Expr":
        return call("abs", (self,), {})

    def __invert__(self) -> "Expr":
        return call("bitwise_not", (self,), {})


@modes.constant_when_compiled
def name_of(function: Any) -> str:
    if function is Tensor.where:
        return "where_method"
    name = function.__name__.removesuffix(".default")
    return name.strip("_") if name.startswith("__") else name.removeprefix("special_")


def call(name: str, args: Sequence[Any], kwargs: dict[str, Any], unroll: bool = True) -> Any:
    """Record PyTorch's function `name`."""
    if name not in FUNCTIONS:
        raise Unfusable(f"`{name}`")
    try:
        return FUNCTIONS[name](*args, **kwargs)
    except NotScalar:
        if not unroll or name in ("getitem", "embedding"):
            raise
        return FUNCTIONS["_each"](name, args, kwargs)
    except TypeError as error:  # PyTorch takes arguments that we do not, or will say what is wrong.
        raise Unfusable(f"`{name}` with these arguments") from error
