"""The backward kernel's side of the keys: sums that the jobs of a head add to in turn."""

from typing import Any

from polyhead.cpu.arguments import BLOCK, CHUNK
from polyhead.cpu.operands import Matrix
from polyhead.cpu.tiles import Block, Job
from polyhead.cpu.values import F32, Pointer, Value

DONE = 2**62  # A job's progress is the first key that it or any job before it may still add to.


class KeyGradients:
    """The gradients of K and V: a job's part for one block, and the float32 sums of a whole head.

    Heads take turns in a ring of `slots` such sums. A head's first job clears them and its last one writes
    them out.
    """

    def __init__(self, job: Job, dim: int, v_dim: int) -> None:
        self.job, self.code, self.worker, self.sizes = job, job.code, job.worker, (dim, v_dim)
        self.k, self.v = (Matrix(job.worker, BLOCK, size) for size in self.sizes)
        self._pitch = self.k.pitch + self.v.pitch

    def _sums(self, key: Any) -> tuple[Pointer, Pointer]:
        row = self._head_sums + key * self._pitch
        return row, row + self.k.pitch

    def start(self, index: Value, real: Value) -> None:
        job, code, worker = self.job, self.code, self.worker
        self._head_sums = worker.sums.pointer(F32) + job.head % worker.slots * worker.keys * self._pitch
        with code.when(real & (job.turn == 0)):
            with code.when(job.head >= worker.slots):
                worker.wait(index - (worker.slots - 1) * job.per_head - 1, DONE)
            with code.loop(0, worker.keys * self._pitch, code.lanes) as at:
                self._head_sums[at] = code.floats(0.0)

    def clear(self, first: Value) -> None:
        with self.code.loop(first, first + CHUNK) as key:
            self.k.clear(key)
            self.v.clear(key)

    def reach(self, index: Value, key: Value) -> None:
        """Lets the next job add to the keys before `key`, as far as the jobs before this one do."""
        code, progress = self.code, self.worker.progress
        before = code.choose(self.job.turn > 0, (progress + (index - 1)).acquire, lambda: key)
        (progress + index).release(code.min(before, key))

    def add(self, index: Value, block: Block) -> None:
        code = self.code
        with code.when(self.job.turn > 0):
            self.worker.wait(index - 1, block.key + BLOCK)
        with code.loop(0, block.count) as key, code.when(block.was_staged(key // CHUNK)):
            for part, sums in zip((self.k, self.v), self._sums(block.key + key), strict=True):
                for column in range(part.registers):
                    at = column * code.lanes
                    sums[at] = sums.load(at, code.lanes) + part.get(key, column)

    def finish(self, index: Value) -> None:
        job, code, worker = self.job, self.code, self.worker
        self.reach(index, code.value(DONE - 1))
        with code.when(job.turn > 0):
            worker.wait(index - 1, DONE)
        with code.when(job.turn == job.per_head - 1), code.loop(0, worker.keys) as key:

            def write(name: str, sums: Pointer, size: int, factor: Value) -> None:
                row = worker.row(name, job.form.stored, job.b, job.kv_head, key)
                job.form.store_floats(row, size, lambda d: sums.load(d, code.lanes) * factor)

            write("grad_k", self._sums(key)[0], self.sizes[0], worker.scale)
            write("grad_v", self._sums(key)[1], self.sizes[1], worker.keep_scale)
