"""Moving data across the lanes of vectors, and between float32 and the stored dtypes."""

from collections.abc import Callable, Sequence

from llvmlite import ir

from polyhead.cpu.values import F16, F32, I16, I32, Value, vector

# What an element of each dtype is in memory.
STORED = {"float32": F32, "float16": F16, "bfloat16": I16}


class _BFloat(ir.Type):
    """LLVM's `bfloat`, which llvmlite lacks. Only the signatures of two intrinsics need it."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash("bfloat")


def widen(x: Value) -> Value:
    """Stored elements as float32."""
    return (x.to(I32, signed=False) << 16).view(F32) if x.element == I16 else x.to(F32)


def narrow(x: Value, stored: ir.Type) -> Value:
    """Float32 rounded to stored elements, ties to even."""
    if stored != I16:
        return x.to(stored)
    code = x.code
    if code.isa.pair_dot and x.lanes == code.lanes:
        rounded = code.call("llvm.x86.avx512bf16.cvtneps2bf16.512", vector(_BFloat(), x.lanes), x)
        return Value(code, code.builder.bitcast(rounded.ir, vector(I16, x.lanes)))
    bits = x.view(I32)
    return code.select(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(I16)


def narrow_two(first: Value, second: Value) -> Value:
    """Two registers of float32 as one of bfloat16, where the instruction set has the pair dot product."""
    code, lanes = first.code, 2 * first.code.lanes
    rounded = code.call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", vector(_BFloat(), lanes), second, first)
    return Value(code, code.builder.bitcast(rounded.ir, vector(I16, lanes)))


def pair_dot(x: Value, y: Value, total: Value) -> Value:
    """`total` plus, in each lane, the dot product of the two bfloat16 that `x` and `y` hold there."""
    code = total.code
    pairs = (code.builder.bitcast(z.ir, vector(_BFloat(), 2 * code.lanes)) for z in code.unify(x, y))
    return code.call("llvm.x86.avx512bf16.dpbf16ps.512", total.ir.type, total, *pairs)


def zip_order(count: int, first: int, second: int) -> list[int]:
    """The shuffle that takes `count` lanes from each of two places in turn."""
    return [start + lane for lane in range(count) for start in (first, second)]


def _exchange(x: Value, y: Value, span: int) -> tuple[Value, Value]:
    """Swaps the odd runs of `span` lanes of `x` with the even runs of `y`."""
    n = x.lanes or 1
    low = [n + lane - span if lane & span else lane for lane in range(n)]
    high = [n + lane if lane & span else lane + span for lane in range(n)]
    return x.shuffle(low, y), x.shuffle(high, y)


def transpose(rows: Sequence[Value]) -> list[Value]:
    """The columns of a square of vectors."""
    rows, span = list(rows), len(rows) // 2
    while span:
        for row in range(len(rows)):
            if not row & span:
                rows[row], rows[row + span] = _exchange(rows[row], rows[row + span], span)
        span //= 2
    return rows


def fold_each(rows: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """For a square of vectors, the vector whose lane i combines all the lanes of row i."""
    while len(rows) > 1:
        half = len(rows) // 2
        rows = [combine(*_exchange(rows[row], rows[row + half], half)) for row in range(half)]
    return rows[0]


def fold(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """The scalar that combines all the lanes of `x`."""
    while x.lanes is not None and x.lanes > 1:
        half = x.lanes // 2
        x = combine(x.shuffle(range(half)), x.shuffle(range(half, 2 * half)))
    return x if x.lanes is None else x[0]


def tree(values: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Combines values lane by lane, in a tree so that the steps do not wait for one another."""
    half = len(values) // 2
    return combine(tree(values[:half], combine), tree(values[half:], combine)) if half else values[0]
