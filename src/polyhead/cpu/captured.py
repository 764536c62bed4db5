"""Reading captured tensors and adding to their gradients, never out of bounds."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from polyhead.cpu import lanes
from polyhead.cpu.arguments import BLOCK, CHUNK
from polyhead.cpu.values import BOOL, F32, F64, I8, I16, I32, I64, Pointer, Value

_STORED = {**lanes.STORED, "bool": I8, "uint8": I8, "int8": I8, "int16": I16, "int32": I32, "int64": I64}


class Place(NamedTuple):
    """An offset into a tensor, and whether an index that went into it was out of range."""

    offset: Value
    outside: Value


class Ramp(NamedTuple):
    """An index that moves by `step`, 1 or -1, from each key to the next."""

    first: Value
    step: int


class Strided:
    """A tensor as the call describes it: an address, then sizes, then strides."""

    def __init__(self, words: Pointer, rank: int) -> None:
        self.code, self.address = words.code, words[0]
        self.sizes, self.strides = ([words[1 + part * rank + dim] for dim in range(rank)] for part in (0, 1))

    def place(self, indices: dict[int, Value], start: Place | None = None) -> Place:
        """`start` moved by these indices, given by dimension."""
        offset, outside = start or (self.code.value(0), self.code.value(False))
        for dim, index in indices.items():
            index = self.code.select(index < 0, index + self.sizes[dim], index)
            offset, outside = (
                offset + index * self.strides[dim],
                outside | (index < 0) | (index >= self.sizes[dim]),
            )
        return Place(offset, outside)

    def visit(
        self,
        start: Place,
        indices: dict[int, Value],
        ramp: Ramp | None,
        run: Callable[[Value, int], Any],
        scattered: Callable[[Place], Any],
    ) -> Any:
        """Visits a chunk's elements: by `run(lowest offset, step)` if they are in range and one and the same
        or side by side, else by `scattered`. `ramp` describes the only index, if it is one."""
        code = self.code

        def any_indices() -> Any:
            place = self.place(indices, start)
            first, inside = place.offset[0], ~place.outside.any()

            def apart() -> Any:
                adjacent = inside & (place.offset == first + code.iota(CHUNK)).all()
                return code.choose(adjacent, lambda: run(first, 1), lambda: scattered(place))

            return code.choose(inside & (place.offset == first).all(), lambda: run(first, 0), apart)

        if ramp is None:
            return any_indices()
        (dim,) = indices
        lowest = ramp.first if ramp.step > 0 else ramp.first - (CHUNK - 1)
        whole = (
            ~start.outside & (lowest >= 0) & (lowest <= self.sizes[dim] - CHUNK) & (self.strides[dim] == 1)
        )
        return code.choose(whole, lambda: run(start.offset + lowest, ramp.step), any_indices)


def _in_order(x: Value, step: int) -> Value:
    return x.shuffle(range(CHUNK - 1, -1, -1)) if step < 0 else x


def read(
    tensor: Strided, dtype: str, start: Place, indices: dict[int, Value], ramp: Ramp | None
) -> tuple[Value, Value]:
    """The elements, and where they lay outside the tensor. Those hold its first element instead."""
    code, stored = tensor.code, _STORED[dtype]
    data = tensor.address.pointer(stored)
    if not indices:
        return _computed(data[code.select(start.outside, 0, start.offset)], dtype), start.outside
    outside = code.variable(code.value(0, I16))

    def run(offset: Value, step: int) -> Value:
        if step == 0:
            return data[offset].splat(CHUNK)
        if ramp is not None:
            data.prefetch(offset + step * BLOCK)
        return _in_order(data.load(offset, CHUNK), step)

    def scattered(place: Place) -> Value:
        offsets, found = code.array(I64, CHUNK), code.array(stored, CHUNK)
        offsets[0] = code.select(place.outside, 0, place.offset)
        outside.set(place.outside.view(I16))
        with code.loop(0, CHUNK) as lane:
            found[lane] = data[offsets[lane]]
        return found.load(0, CHUNK)

    return _computed(tensor.visit(start, indices, ramp, run, scattered), dtype), outside.get().view(BOOL)


def _computed(x: Value, dtype: str) -> Value:
    if dtype in lanes.STORED:
        return lanes.widen(x)
    return x != 0 if dtype == "bool" else x if dtype == "int64" else x.to(I32, signed=dtype != "uint8")


def add(
    tensor: Strided,
    data: Pointer,
    start: Place,
    indices: dict[int, Value],
    ramp: Ramp | None,
    x: Value,
    live: Value,
) -> None:
    """Adds the live lanes of `x` to the elements of `data`, which is laid out as `tensor`."""
    code = tensor.code
    x = code.select(live, x, 0.0)

    def add_at(offset: Value, part: Value) -> None:
        old = data.load(offset, part.lanes)
        data[offset] = (
            old + part.to(F64) if old.element == F64 else lanes.narrow(lanes.widen(old) + part, old.element)
        )

    def run(offset: Value, step: int) -> None:
        add_at(offset, _in_order(x, step) if step else lanes.fold(x, operator.add))
        if step:
            data.prefetch(offset + step * BLOCK)

    def scattered(place: Place) -> None:
        offsets, parts = code.array(I64, CHUNK), code.array(F32, CHUNK)
        offsets[0], parts[0] = code.select(live & ~place.outside, place.offset, -1), x
        with code.loop(0, CHUNK) as lane, code.when(offsets[lane] >= 0):
            add_at(offsets[lane], parts[lane])

    if indices:
        tensor.visit(start, indices, ramp, run, scattered)
    else:
        with code.when(~start.outside):
            run(start.offset, 0)
