"""Typed scalars, vectors and pointers whose operators emit LLVM instructions.

Integers are signed. A Python number takes the type of the other operand, and a scalar beside a vector is
repeated in every lane. Float arithmetic is strict: LLVM reorders none of it.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from llvmlite import ir

if TYPE_CHECKING:
    from polyhead.cpu.code import Code

BOOL, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
ADDRESS, VOID = ir.PointerType(), ir.VoidType()


def vector(element: ir.Type, lanes: int | None) -> ir.Type:
    return element if lanes is None else ir.VectorType(element, lanes)


def bits_of(element: ir.Type) -> int:
    return element.width if isinstance(element, ir.IntType) else {F16: 16, F32: 32}.get(element, 64)


def _binary(
    on_integers: str, on_floats: str = "", reflected: bool = False
) -> Callable[["Value", Any], "Value"]:
    def operator(self: "Value", other: Any) -> "Value":
        x, y = self.code.unify(other, self) if reflected else self.code.unify(self, other)
        return Value(
            self.code, getattr(self.code.builder, on_floats if x.is_float else on_integers)(x.ir, y.ir)
        )

    return operator


def _comparison(symbol: str) -> Callable[["Value", Any], "Value"]:
    def operator(self: "Value", other: Any) -> "Value":
        builder, (x, y) = self.code.builder, self.code.unify(self, other)
        on_floats = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        return Value(self.code, (on_floats if x.is_float else builder.icmp_signed)(symbol, x.ir, y.ir))

    return operator


class Value:
    def __init__(self, code: "Code", value: ir.Value) -> None:
        self.code, self.ir = code, value
        many = isinstance(value.type, ir.VectorType)
        self.element: ir.Type = value.type.element if many else value.type
        self.lanes: int | None = value.type.count if many else None
        self.is_float = not isinstance(self.element, (ir.IntType, ir.PointerType))

    __add__, __radd__ = _binary("add", "fadd"), _binary("add", "fadd", True)
    __sub__, __rsub__ = _binary("sub", "fsub"), _binary("sub", "fsub", True)
    __mul__, __rmul__ = _binary("mul", "fmul"), _binary("mul", "fmul", True)
    __truediv__, __rtruediv__ = _binary("", "fdiv"), _binary("", "fdiv", True)
    __floordiv__, __mod__ = _binary("sdiv"), _binary("srem", "frem")  # As in C: towards zero.
    __and__, __or__, __xor__ = _binary("and_"), _binary("or_"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("ashr")
    __lt__, __le__, __gt__, __ge__ = (_comparison(symbol) for symbol in ("<", "<=", ">", ">="))
    __eq__: Any = _comparison("==")
    __ne__: Any = _comparison("!=")
    __hash__ = object.__hash__

    def __neg__(self) -> "Value":
        return Value(self.code, self.code.builder.fneg(self.ir)) if self.is_float else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        return self.code.intrinsic("fabs", self) if self.is_float else self.code.max(self, -self)

    def __bool__(self) -> bool:
        raise TypeError("a staged value has no truth value while the kernel is built")

    def __getitem__(self, lane: Any) -> "Value":
        return Value(self.code, self.code.builder.extract_element(self.ir, self.code.value(lane).ir))

    def splat(self, lanes: int | None) -> "Value":
        if lanes is None or self.lanes is not None:
            return self
        builder, empty = self.code.builder, vector(self.element, lanes)(ir.Undefined)
        first = builder.insert_element(empty, self.ir, I32(0))
        return Value(self.code, builder.shuffle_vector(first, empty, vector(I32, lanes)(None)))

    def shuffle(self, order: Sequence[int], other: "Value | None" = None) -> "Value":
        """The lanes in `order`, counted through this vector and then `other`."""
        picks = vector(I32, len(order))(list(order))
        return Value(
            self.code, self.code.builder.shuffle_vector(self.ir, (self if other is None else other).ir, picks)
        )

    def to(self, element: ir.Type, signed: bool = True) -> "Value":
        """The same number in another type. A float outside an integer type gives some value of it."""
        if element == self.element:
            return self
        signed, wider = signed and self.element != BOOL, bits_of(element) > bits_of(self.element)
        if isinstance(element, ir.IntType):
            how = "fptosi" if self.is_float else "trunc" if not wider else "sext" if signed else "zext"
        else:
            how = ("fpext" if wider else "fptrunc") if self.is_float else "sitofp" if signed else "uitofp"
        result = getattr(self.code.builder, how)(self.ir, vector(element, self.lanes))
        if how == "fptosi":
            result = ir.Instruction(self.code.builder.block, result.type, "freeze", [result])
            self.code.builder._insert(result)
        return Value(self.code, result)

    def view(self, element: ir.Type) -> "Value":
        """The same bits as lanes of another type."""
        count = bits_of(self.element) * (self.lanes or 1) // bits_of(element)
        return Value(
            self.code, self.code.builder.bitcast(self.ir, vector(element, count if count > 1 else None))
        )

    def any(self) -> "Value":
        return self if self.lanes is None else self.view(ir.IntType(self.lanes)) != 0

    def all(self) -> "Value":
        return ~(~self).any()

    def pointer(self, element: ir.Type) -> "Pointer":
        """This integer as the address of an array."""
        return Pointer(self.code, self.code.builder.inttoptr(self.ir, ADDRESS), element)


class Pointer:
    """An array. Offsets count elements; `p[i]` is one of them, and `p[i] = x` also stores a vector."""

    def __init__(self, code: "Code", value: ir.Value, element: ir.Type) -> None:
        self.code, self.ir, self.element = code, value, element
        self.itemsize = max(bits_of(element) // 8, 1)

    def __add__(self, offset: Any) -> "Pointer":
        if isinstance(offset, int) and offset == 0:
            return self
        moved = self.code.builder.gep(self.ir, [self.code.value(offset).ir], source_etype=self.element)
        return Pointer(self.code, moved, self.element)

    def view(self, element: ir.Type) -> "Pointer":
        return Pointer(self.code, self.ir, element)

    @property
    def address(self) -> Value:
        return Value(self.code, self.code.builder.ptrtoint(self.ir, I64))

    def __getitem__(self, offset: Any) -> Value:
        return self.load(offset, None)

    def load(self, offset: Any, lanes: int | None, count: int | None = None) -> Value:
        """A vector. If `count` is less than `lanes`, only so many elements are read and the rest are zero."""
        kind, at = vector(self.element, lanes), self + offset
        if lanes is None or count is None or count >= lanes:
            return Value(self.code, self.code.builder.load(at.ir, typ=kind, align=self.itemsize))
        zeros = Value(self.code, kind(None))
        name = f"llvm.masked.load.{self.code.suffix(zeros)}.p0"
        return self.code.call(name, kind, at, I32(self.itemsize), self._first(count, lanes), zeros)

    def __setitem__(self, offset: Any, x: Any) -> None:
        self.store(offset, self.code.value(x, self.element))

    def store(self, offset: Any, x: Value, count: int | None = None) -> None:
        at = self + offset
        if x.lanes is None or count is None or count >= x.lanes:
            self.code.builder.store(x.ir, at.ir, align=self.itemsize)
        else:
            name = f"llvm.masked.store.{self.code.suffix(x)}.p0"
            self.code.call(name, VOID, x, at, I32(self.itemsize), self._first(count, x.lanes))

    @staticmethod
    def _first(count: int, lanes: int) -> ir.Value:
        return vector(BOOL, lanes)([lane < count for lane in range(lanes)])

    def prefetch(self, offset: Any = 0, level: int = 2) -> None:
        """Ask for a line in the cache of this level. Any address is harmless."""
        self.code.call("llvm.prefetch.p0", VOID, self + offset, I32(0), I32(4 - level), I32(1))

    def fetch_add(self, amount: int) -> Value:
        return Value(self.code, self.code.builder.atomic_rmw("add", self.ir, self.element(amount), "acq_rel"))

    def acquire(self) -> Value:
        return Value(
            self.code, self.code.builder.load_atomic(self.ir, "acquire", self.itemsize, typ=self.element)
        )

    def release(self, x: Any) -> None:
        self.code.builder.atomic_rmw("xchg", self.ir, self.code.value(x, self.element).ir, "release")
