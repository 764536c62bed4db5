"""What Python hands to a kernel, described once for both sides. Every field takes eight bytes."""

import struct

BLOCK = 128  # Keys in a tile.
CHUNK = 16  # Keys in a word of mask bits, and the grain at which a tile is trimmed to its visible keys.
LINE = 64  # Bytes in a cache line.
PITCH = BLOCK + CHUNK  # Floats from one row of a tile to the next; off a power of two, to spare the cache.
TILE_ROWS = {"prefill": 48, "decode": 16, "backward": 96}
JOB_ROWS = {"prefill": 384, "decode": 16, "backward": 384}  # The most rows that share the staged keys.

ROUTINES = ("seek", "mask", "keep", "score", "gradient")
DIVISION_BY_ZERO = -1  # A kernel's status. A positive one is 1 + the slot of a tensor indexed out of range.


def _strided(*names: str) -> list[str]:
    return [f"{name}{part}" for name in names for part in ("", "_batch", "_head", "_row", "_unused")]


class Layout:
    """Two floats, `scale` and `keep_scale`, between integers that all kernels take and those of one."""

    def __init__(self, *own: str) -> None:
        launch = ["parallel", "threads", "workspace", "counters", "jobs", *ROUTINES]
        self.floats = ["scale", "keep_scale"]
        call = [
            *_strided("q", "k", "v", "out"),
            "stats",
            "kv_heads",
            "group",
            "queries",
            "keys",
            "job_rows",
            *own,
        ]
        self.names = [*launch, *self.floats, *call]
        self.pack = struct.Struct(f"{len(launch)}q2d{len(call)}q").pack


FORWARD = Layout("lse", "splits", "split_keys", "jobs_at_once")
BACKWARD = Layout(
    *_strided("grad_out", "grad_q", "grad_k", "grad_v"),
    "grad_lse",
    "sums",
    "slots",
    "abreast",
    "follows",
    "tables",
    "table_size",
)
