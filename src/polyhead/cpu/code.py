"""A module of LLVM functions under construction: constants, calls and control flow."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from polyhead.cpu.isa import InstructionSet
from polyhead.cpu.values import ADDRESS, BOOL, F32, I64, VOID, Pointer, Value, bits_of, vector


class _Splat(ir.Constant):
    """A constant vector in LLVM's short form, which is much quicker to print and parse."""

    def __init__(self, scalar: ir.Constant, lanes: int) -> None:
        self.type, self.constant = vector(scalar.type, lanes), scalar

    def _get_reference(self) -> str:
        return f"splat ({self.constant})"


class Variable:
    """A value that changes as the kernel runs. LLVM keeps it in a register."""

    def __init__(self, code: "Code", first: Value) -> None:
        self._slot, self._lanes = code.array(first.element, first.lanes or 1), first.lanes
        self.set(first)

    def get(self) -> Value:
        return self._slot.load(0, self._lanes)

    def set(self, x: Any) -> None:
        self._slot[0] = self._slot.code.value(x, self._slot.element).splat(self._lanes)


class Code:
    def __init__(self, isa: InstructionSet) -> None:
        self.isa, self.lanes, self.module = isa, isa.lanes, ir.Module()
        self.builder: ir.IRBuilder = None
        self._entry: ir.IRBuilder = None

    @contextmanager
    def function(self, name: str, count: int, returns: ir.Type = VOID) -> Iterator[list[Value]]:
        """Defines a function of `count` 64-bit integers, which may hold addresses."""
        function = ir.Function(self.module, ir.FunctionType(returns, [I64] * count), name)
        function.attributes.add("noinline")
        function.attributes.add("nounwind")
        outer = self.builder, self._entry
        self._entry, self.builder = (ir.IRBuilder(function.append_basic_block()) for _ in range(2))
        body = self.builder.block
        yield [Value(self, arg) for arg in function.args]
        if not self.builder.block.is_terminated:
            self.builder.ret_void()
        self._entry.branch(body)
        self.builder, self._entry = outer

    def give(self, result: Any) -> None:
        """Returns from the function."""
        self.builder.ret(self.value(result, self.builder.function.ftype.return_type).ir)

    def call(self, callee: str | Value, returns: ir.Type, *args: Any) -> Value:
        """Calls a function by its name or its address."""
        values = [I64(x) if isinstance(x, int) else getattr(x, "ir", x) for x in args]
        kind = ir.FunctionType(returns, [x.type for x in values])
        if isinstance(callee, str):
            function = self.module.globals.get(callee) or ir.Function(self.module, kind, callee)
        else:
            function = self.builder.inttoptr(callee.ir, kind.as_pointer())
        return Value(self, self.builder.call(function, values))

    def address_of(self, name: str) -> Value:
        return Value(self, self.builder.ptrtoint(self.module.globals[name], I64))

    @staticmethod
    def suffix(x: Value) -> str:
        return f"{f'v{x.lanes}' if x.lanes else ''}{'f' if x.is_float else 'i'}{bits_of(x.element)}"

    def intrinsic(self, name: str, *args: Any) -> Value:
        """One of LLVM's element-wise intrinsics, whose arguments and result have one type."""
        values = self.unify(*args)
        return self.call(f"llvm.{name}.{self.suffix(values[0])}", values[0].ir.type, *values)

    def value(self, x: Any, element: ir.Type | None = None, lanes: int | None = None) -> Value:
        """A Python number as a constant, by default of 64 bits if whole and of 32 if not."""
        if isinstance(x, Value):
            return x.splat(lanes)
        element = element or (BOOL if isinstance(x, bool) else I64 if isinstance(x, int) else F32)
        scalar = element(int(x) if isinstance(element, ir.IntType) else float(x))
        if lanes is None:
            return Value(self, scalar)
        return Value(self, _Splat(scalar, lanes))

    def unify(self, *args: Any) -> list[Value]:
        staged = [x for x in args if isinstance(x, Value)]
        lanes = next((x.lanes for x in staged if x.lanes), None)
        return [self.value(x, staged[0].element if staged else None, lanes) for x in args]

    def floats(self, x: float) -> Value:
        """A register full of `x`."""
        return self.value(x, F32, self.lanes)

    def iota(self, lanes: int) -> Value:
        return Value(self, vector(I64, lanes)(list(range(lanes))))

    def select(self, condition: Value, x: Any, y: Any) -> Value:
        x, y = (value.splat(condition.lanes) for value in self.unify(x, y))
        return Value(self, self.builder.select(condition.ir, x.ir, y.ir))

    def max(self, x: Any, y: Any) -> Value:
        """The larger one; `y` if either is NaN."""
        x, y = self.unify(x, y)
        return self.select(x > y, x, y)

    def min(self, x: Any, y: Any) -> Value:
        x, y = self.unify(x, y)
        return self.select(x < y, x, y)

    def fma(self, x: Any, y: Any, z: Any) -> Value:
        return self.intrinsic("fma", x, y, z)

    def array(self, element: ir.Type, count: int) -> Pointer:
        """Room on the stack."""
        slot = self._entry.alloca(ir.ArrayType(element, count))
        slot.type, slot.align = ADDRESS, 64 if count > 1 else 8
        return Pointer(self, slot, element)

    def variable(self, first: Any) -> Variable:
        return Variable(self, self.value(first))

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """A `while` loop."""
        head, body, done = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(head)
        self.builder.position_at_end(head)
        self.builder.cbranch(condition().ir, body, done)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(head)
        self.builder.position_at_end(done)

    @contextmanager
    def loop(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
        index = self.variable(start)
        with self.repeat(lambda: index.get() < stop):
            current = index.get()
            yield current
            index.set(current + step)

    def when(self, condition: Value, likely: bool | None = None) -> Any:
        return self.builder.if_then(condition.ir, likely)

    def choose(self, condition: Value, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """Runs one of two pieces of code, and gives its value if they have one."""
        arms = []
        with self.builder.if_else(condition.ir) as branches:
            for branch, piece in zip(branches, (then, otherwise), strict=True):
                with branch:
                    arms.append((piece(), self.builder.block))
        if arms[0][0] is None:
            return None
        merged = self.builder.phi(arms[0][0].ir.type)
        for value, block in arms:
            merged.add_incoming(value.ir, block)
        return Value(self, merged)

    def in_steps(self, start: Any, stop: Any, sizes: Sequence[int], body: Callable[[Any, int], None]) -> None:
        """Covers a range with `body(first, size)`, taking the largest of `sizes` that still fits.

        In a range that is known while building, a lone step and the leftover get a known `first`.
        """
        if isinstance(start, int) and isinstance(stop, int):
            whole = (stop - start) // sizes[0] * sizes[0]
            if whole == sizes[0]:
                body(start, whole)
            elif whole:
                with self.loop(start, start + whole, sizes[0]) as first:
                    body(first, sizes[0])
            if start + whole < stop:
                body(start + whole, stop - start - whole)
            return
        at = self.variable(start)
        for size in sizes:
            with self.repeat(functools.partial(lambda size: at.get() + size <= stop, size)):
                first = at.get()
                body(first, size)
                at.set(first + size)
