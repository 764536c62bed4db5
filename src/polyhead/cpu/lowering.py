"""The graph's operations on the CPU. A node is a scalar, or a vector over keys if it depends on them."""

import math
import operator
from collections.abc import Callable

from polyhead.cpu import lanes, maths
from polyhead.cpu.arguments import CHUNK
from polyhead.cpu.values import BOOL, F32, F64, I32, I64, Value, bits_of

TYPES = {"bool": BOOL, "int32": I32, "int64": I64, "float32": F32}


def _on_vectors(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: function(x) if x.lanes else function(x.splat(CHUNK))[0]


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda *args: args[0].code.intrinsic(name, *args)


def _from_libm(name: str) -> Callable[..., Value]:
    """The C library's function, lane by lane: for what is too rare in scores to have vector code."""

    def function(*args: Value) -> Value:
        code = args[0].code
        values = code.unify(*args)
        count = values[0].lanes
        if count is None:
            return code.call(name, F32, *values)
        slots = [code.array(F32, count) for _ in values]
        for slot, x in zip(slots, values, strict=True):
            slot[0] = x
        with code.loop(0, count) as lane:
            slots[0][lane] = code.call(name, F32, *(slot[lane] for slot in slots))
        return slots[0].load(0, count)

    return function


def _sine(name: str, quarter_turns: int) -> Callable[[Value], Value]:
    def function(x: Value) -> Value:
        usual = (abs(x) <= maths.LARGEST_ANGLE).all()
        return x.code.choose(usual, lambda: maths.sine(x, quarter_turns), lambda: _from_libm(name)(x))

    return function


def _any_power(x: Value, y: Value) -> Value:
    if x.lanes is None and y.lanes is None:
        return _from_libm("powf")(x, y)
    x, y = x.code.unify(x, y)
    usual = ((x.view(I32) >= 0) & (y != 0.0) & (abs(y) < math.inf)).all()
    return x.code.choose(usual, lambda: maths.power(x, y), lambda: _from_libm("powf")(x, y))


def _extreme(name: str) -> Callable[[Value, Value], Value]:
    def function(x: Value, y: Value) -> Value:
        picked = getattr(x.code, name)(x, y)
        return x.code.select(x != x, x, picked) if x.is_float else picked

    return function


def _fits(x: Value, bits: int) -> Value:
    return ((x >= -(2 ** (bits - 1))) & (x < 2 ** (bits - 1))).all()


def _floordiv(x: Value, y: Value) -> Value:
    """By zero it gives some number; the caller reports that."""
    code = x.code
    x, y = code.unify(x, code.select(y == 0, 1, y))

    def exactly() -> Value:
        divisor = code.select(y == -1, 1, y)  # The most negative number over -1 would trap.
        quotient = x // divisor - ((x % divisor != 0) & ((x ^ divisor) < 0)).to(x.element)
        return code.select(y == -1, -x, quotient)

    def in_floats() -> Value:  # No instruction divides vectors of integers.
        return code.intrinsic("floor", x.to(I32).to(F64) / y.to(I32).to(F64)).to(I32).to(x.element)

    return exactly() if x.lanes is None else code.choose(_fits(x, 31) & _fits(y, 31), in_floats, exactly)


def _shift_left(x: Value, by: Value) -> Value:
    width = bits_of(x.element)
    return x.code.select((by < 0) | (by >= width), 0, x << (by & (width - 1)))


def _shift_right(x: Value, by: Value) -> Value:
    width = bits_of(x.element)
    return x >> x.code.select((by < 0) | (by >= width), width - 1, by)


def _whole_power(x: Value, exponent: Value) -> Value:
    """By repeated squaring, for exponents that are not negative."""
    code = x.code
    result = code.variable(code.value(1, x.element, x.lanes or exponent.lanes))
    square, left = code.variable(x), code.variable(exponent)
    with code.repeat(lambda: (left.get() > 0).any()):
        result.set(code.select((left.get() & 1) != 0, result.get() * square.get(), result.get()))
        square.set(square.get() * square.get())
        left.set(left.get() >> 1)
    return result.get()


def _pow(x: Value, y: Value) -> Value:
    code = x.code
    if not x.is_float:
        return code.select((y < 0) & (abs(x) != 1), 0, _whole_power(x, code.select(y < 0, y & 1, y)))
    if y.lanes is not None:
        return _any_power(x, y)

    def other() -> Value:
        return code.choose(y == 0.5, lambda: code.intrinsic("sqrt", x), lambda: _any_power(x, y))

    small = (y >= 0.0) & (y <= 4.0) & (y == code.intrinsic("floor", y))
    return code.choose(small, lambda: _whole_power(x, y.to(I32)), other)


def cast(x: Value, kind: str) -> Value:
    if kind == "bool":
        return x if x.element == BOOL else x != 0
    if kind == "float32" and x.element == I64 and x.lanes and not x.code.isa.scalef:
        # Before AVX-512 only 32-bit integers convert as vectors.
        return x.code.choose(_fits(x, 32), lambda: x.to(I32).to(F32), lambda: x.to(F32))
    return x.to(TYPES[kind])


def rounded_to(x: Value, dtype: str) -> Value:
    return lanes.widen(lanes.narrow(x, lanes.STORED[dtype]))


OPERATIONS: dict[str, Callable[..., Value]] = {
    **{
        op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs", "xor", "lt", "le", "eq", "ne")
    },
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "div": operator.truediv,
    "floordiv": _floordiv,
    "mod": lambda x, y: x - _floordiv(x, y) * y,
    "shl": _shift_left,
    "shr": _shift_right,
    "min": _extreme("min"),
    "max": _extreme("max"),
    "pow": _pow,
    "where": lambda condition, x, y: x.code.select(condition, x, y),
    "detach": lambda x: x,
    "sin": _sine("sinf", 0),
    "cos": _sine("cosf", 1),
    "sqrt": _intrinsic("sqrt"),
    "floor": _intrinsic("floor"),
    "round": _intrinsic("roundeven"),
    **{
        op: _on_vectors(getattr(maths, op))
        for op in ("exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "erf")
    },
    **{op: _from_libm(f"{op}f") for op in ("atan", "fmod")},
}
