"""What the first head to visit a tile found its mask to be, kept for the heads that have the same mask."""

from polyhead.cpu.arguments import BLOCK
from polyhead.cpu.kernel import Worker
from polyhead.cpu.routines import EMPTY, FULL, PARTIAL, WORDS
from polyhead.cpu.values import I8, I16, Pointer, Value

KEPT = 3  # Partly seen, and its bits are in the shared memory. PARTIAL, which is zero, says nothing.


class Verdicts:
    """Threads that come to a tile at the same time all write the same."""

    def __init__(self, worker: Worker, tile_rows: int) -> None:
        self._worker, self._code, self._tile_rows = worker, worker.code, tile_rows
        self._blocks = (worker.keys + (BLOCK - 1)) // BLOCK

    def tile(self, b: Value, first_row: Value, key: Value) -> Value:
        """The number of the tile that starts at this row of a K/V head."""
        return b * self._worker.verdict_step + first_row // self._tile_rows * self._blocks + key // BLOCK

    def _at(self, tile: Value) -> Pointer:
        return (self._worker.progress + self._worker.counters).view(I8) + tile

    def bits(self, tile: Value) -> Pointer:
        return self._worker.shared.view(I16) + tile * (self._tile_rows * WORDS)

    def read(self, tile: Value) -> Value:
        code = self._code
        return code.choose(
            self._worker.verdicts != 0, self._at(tile).acquire, lambda: code.value(PARTIAL, I8)
        )

    def write(self, tile: Value, rows: Value, bits: Pointer, empty: Value, full: Value) -> None:
        code, worker = self._code, self._worker
        with code.when((worker.verdicts != 0) & (empty | full)):
            self._at(tile).release(code.select(full, code.value(FULL, I8), EMPTY))
        with code.when((worker.mask_bytes != 0) & ~(empty | full)):
            with code.loop(0, rows) as row:
                self.bits(tile)[row * WORDS] = bits.load(row * WORDS, WORDS)
            self._at(tile).release(KEPT)
