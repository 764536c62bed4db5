"""Writes nodes of the graph as lines of Triton. Values broadcast, so the lines suit a tile of any shape.

The lines read `captured`, which holds the call's integers, its reals, each tensor's pointer and strides, and
each tensor's sizes. Reads outside a tensor are masked, and noted as faults, as are divisions by zero.
"""

from typing import NamedTuple

from polyhead.cuda import widths
from polyhead.cuda.faults import DIVISION, FIRST_SLOT
from polyhead.graph.nodes import DIVISIONS, FLOAT_FUNCTIONS, Graph

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_ON_INTEGERS = {
    **{op: f"{{}} {symbol} {{}}" for op, symbol in (_SYMBOLS | _COMPARISONS).items()},
    **{op: f"{op}({{}}, {{}})" for op in ("floordiv", "mod", "shl", "shr")},
    "pow": "power({}, {})",
    "min": "tl.minimum({}, {})",
    "max": "tl.maximum({}, {})",
    "neg": "-{}",
    "not": "~{}",
    "abs": "tl.abs({})",
    "where": "tl.where({}, {}, {})",
    "detach": "{}",
    "least": "tl.min(along({}), 1)",
    "most": "tl.max(along({}), 1)",
}
_ON_FLOATS = {
    **_ON_INTEGERS,
    **{op: f"libdevice.{op}({{}})" for op in FLOAT_FUNCTIONS},
    "round": "libdevice.rint({})",
    "sqrt": "libdevice.sqrt_rn({})",
    "div": "libdevice.div_rn({}, {})",
    "pow": "libdevice.pow({}, {})",
    "fmod": "libdevice.fmod({}, {})",
    "min": "tl.minimum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "max": "tl.maximum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "neg": "{} * -1.0",
}
# For what is made from the scores of 16-bit inputs, which are no more precise than this themselves.
_ON_COARSE_FLOATS = {**_ON_FLOATS, "tanh": "fast_tanh({})", "div": "{} / {}", "exp": "tl.exp({})"}


class Variant(NamedTuple):
    """What the lines may assume about a call."""

    short: bool  # See `widths.SHORT`. Offsets into its tensors fit in 32 bits too.
    aligned: frozenset[int]  # The tensors whose rows are dense and aligned.
    coarse: bool  # Its inputs have 16 bits.


class Fault(NamedTuple):
    node: int
    condition: str
    code: int


class Lines:
    """The body of one function. Node n is the variable `x{n}`."""

    def __init__(self, graph: Graph, variant: Variant, *outputs: int) -> None:
        self.graph, self.variant = graph, variant
        self.bounds = widths.bounds(graph, variant.short)
        self.lines: list[str] = []
        self.faults: list[Fault] = []
        for index in graph.needed(*outputs):
            self.lines.append(f"x{index} = {self._value(index)}")

    def _type(self, index: int) -> str:
        kind = self.graph.nodes[index].kind
        if kind == "int64" and widths.fits_32_bits(self.bounds[index]):
            return "tl.int32"
        return "tl.int1" if kind == "bool" else f"tl.{kind}"

    def _as(self, index: int, dtype: str) -> str:
        return f"x{index}" if self._type(index) in (dtype, "tl.int1") else f"x{index}.to({dtype})"

    def _value(self, index: int) -> str:
        (op, kind, args, value), dtype = self.graph.nodes[index], self._type(index)
        if op == "input":
            return value
        if op == "const":
            literal = f"float('{float(value)}')" if kind == "float32" else int(value)
            return f"tl.full([], {literal}, {dtype})"
        if op == "number":
            number = f"captured[{int(kind == 'float32')}][{value}]"
            return f"{number} != 0" if kind == "bool" else f"{number}.to({dtype})"
        if op == "load":
            return self._load(index)
        if op == "cast":
            return (
                f"x{args[0]} != 0"
                if kind == "bool" and self._type(args[0]) != dtype
                else f"x{args[0]}.to({dtype})"
            )
        if op == "narrow":
            return f"convert(convert(x{args[0]}, tl.{value}), tl.float32)"
        if self.graph.nodes[args[-1]].kind == "float32":
            coarse = self.variant.coarse and "score" in self.graph.inputs[index]
            return (_ON_COARSE_FLOATS if coarse else _ON_FLOATS)[op].format(*(f"x{arg}" for arg in args))

        if op in DIVISIONS and self.bounds[args[1]][0] <= 0 <= self.bounds[args[1]][1]:
            self.faults.append(Fault(args[1], f"(x{args[1]} == 0)", DIVISION))
        widest = "tl.int64" if "tl.int64" in [self._type(x) for x in (index, *args)] else "tl.int32"
        text = _ON_INTEGERS[op].format(*(self._as(arg, widest) for arg in args))
        return text if dtype in (widest, "tl.int1") else f"({text}).to({dtype})"

    def _load(self, index: int) -> str:
        """Also defines `i{n}_{dim}`, each index counted from the front, and `inside{n}`."""
        _, kind, args, (slot, _) = self.graph.nodes[index]
        tensor, rank = f"captured[2][{slot}]", len(args)
        pointer, checks = [f"{tensor}[0]"], []
        for dim, arg in enumerate(args):
            at, size, signed = f"i{index}_{dim}", self.size(index, dim), self.bounds[arg][0] < 0
            self.lines.append(
                f"{at} = tl.where(x{arg} < 0, x{arg} + {size}, x{arg})" if signed else f"{at} = x{arg}"
            )
            checks.append(f"({at} >= 0) & ({at} < {size})" if signed else f"({at} < {size})")
            dense = slot in self.variant.aligned and dim == rank - 1
            pointer.append(at if dense else f"{at} * {tensor}[{1 + dim}]")
        self.lines.append(f"inside{index} = {' & '.join(checks) or 'tl.full([], 1, tl.int1)'}")
        if args:
            self.faults.append(Fault(index, f"~inside{index}", FIRST_SLOT + slot))
        loaded = f"tl.load({' + '.join(pointer)}, inside{index}, other=0)"
        return f"convert({loaded}, tl.float32)" if kind == "float32" else f"{loaded}.to({self._type(index)})"

    def size(self, load: int, dim: int) -> str:
        """A size of a load's tensor. An aligned one's last size takes the place of its last stride."""
        _, _, args, (slot, _) = self.graph.nodes[load]
        if slot in self.variant.aligned and dim == len(args) - 1:
            return f"captured[2][{slot}][{len(args)}]"
        return f"captured[3][{slot}][{dim}]"
