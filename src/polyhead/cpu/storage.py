"""Where the rows of K and V lie, in tensors or in the pages of a cache, and how they are read."""

from typing import Any

from polyhead.cache import rows
from polyhead.cpu import lanes
from polyhead.cpu.arguments import CHUNK
from polyhead.cpu.kernel import Worker
from polyhead.cpu.operands import Format
from polyhead.cpu.values import F32, I8, I32, Pointer, Value


class Storage:
    def __init__(self, worker: Worker, form: Format, dim: int, v_dim: int, kind: str = "") -> None:
        self._worker, self._form, self._paged, self._int8 = worker, form, bool(kind), kind == "int8"
        self.element, self.dims = I8 if self._int8 else form.stored, {"k": dim, "v": v_dim}
        self.itemsize = 1 if self._int8 else form.itemsize
        self.tail = rows.TAIL if self._int8 else 0  # Elements after a row that belong to it.

    def row(self, name: str, b: Value, kv_head: Value, key: Value) -> Pointer:
        """The rest of its chunk follows at the row stride. Past the last key, it is good only to prefetch."""
        worker = self._worker
        if self._paged:
            entry = worker.code.min(key >> worker.page_bits, worker.pages_row - 1)
            b = worker.pages.pointer(I32)[b * worker.pages_row + entry].to(key.element)
            key = key & ((worker.code.value(1) << worker.page_bits) - 1)
        return worker.row(name, self.element, b, kv_head, key)

    def addresses(self, name: str, b: Value, kv_head: Value, key: Value) -> Value:
        """Those of a chunk of rows."""
        step = getattr(self._worker, f"{name}_row") * self.itemsize
        return self.row(name, b, kv_head, key).address + self._worker.code.iota(CHUNK) * step

    def open(self, name: str, address: Value) -> Any:
        """The row at `address`, to load from."""
        row = address.pointer(self.element)
        if not self._int8:
            return row
        return _Scaled(self._form, row, (row + rows.padded(self.dims[name])).view(F32)[0])


class _Scaled:
    """A row of integers that loads as the floats that they stand for."""

    def __init__(self, form: Format, row: Pointer, step: Value) -> None:
        self._form, self.integers, self.step = form, row, step

    def __add__(self, offset: Any) -> "_Scaled":
        return _Scaled(self._form, self.integers + offset, self.step)

    def load(self, offset: Any, width: int, count: int) -> Value:
        code = self._form.code
        parts = [
            self.integers.load(offset + at, code.lanes, count - at).to(F32) * self.step
            for at in range(0, width, code.lanes)
        ]
        return lanes.narrow_two(*parts) if self._form.pairs else parts[0]
