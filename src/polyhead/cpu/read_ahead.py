"""Prefetches K and V at the pace of the arithmetic, so that memory and the core work side by side."""

from typing import Any

from polyhead.cpu.arguments import LINE
from polyhead.cpu.tiles import Block, Job
from polyhead.cpu.values import I8


class ReadAhead:
    """Two steady streams, a row of K and a row of V in turn, which is what the memory system serves best."""

    def __init__(self, job: Job, dim: int, v_dim: int, level: int) -> None:
        code, itemsize = job.code, job.form.itemsize
        self._code, self._level, self.row_bytes = code, level, (dim * itemsize, v_dim * itemsize)
        self._strides = [stride * itemsize for stride in (job.worker.k_row, job.worker.v_row)]
        self._rows, self._credit = [code.variable(0), code.variable(0)], code.variable(0)

    def start(self, block: Block, k_lead: int, v_lead: int, work_per_key: Any) -> None:
        """Begins so many rows past the block's first, and moves on by one for each `work_per_key`."""
        for row, name, lead in zip(self._rows, "kv", (k_lead, v_lead), strict=True):
            row.set(block.addresses(name, lead)[0])
        self._cost = work_per_key
        self._credit.set(0)

    def advance(self, work: int) -> None:
        self._credit.set(self._credit.get() + work)
        with self._code.repeat(lambda: self._credit.get() >= self._cost):
            for offset in range(0, max(self.row_bytes), LINE):
                for row, size in zip(self._rows, self.row_bytes, strict=True):
                    if offset < size:
                        row.get().pointer(I8).prefetch(offset, self._level)
            for row, stride in zip(self._rows, self._strides, strict=True):
                row.set(row.get() + stride)
            self._credit.set(self._credit.get() - self._cost)
