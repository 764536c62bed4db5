"""What Python hands to a kernel, described once for both sides. Every field takes eight bytes."""

import struct
from typing import NamedTuple

BLOCK = 128  # Keys in a tile.
CHUNK = 16  # Keys in a word of mask bits, and the grain at which a tile is trimmed to its visible keys.
LINE = 64  # Bytes in a cache line.
PITCH = BLOCK + CHUNK  # Floats from one row of a tile to the next; off a power of two, to spare the cache.
TILE_ROWS = {"prefill": 48, "decode": 16, "backward": 96}
JOB_ROWS = {"prefill": 384, "decode": 16, "backward": 384}  # The most rows that share the staged keys.
LINEAR_CHUNK = 32  # Tokens for which linear attention updates its state once.
SEGMENT = 256  # Tokens from one state that is kept for the backward pass to the next.

ROUTINES = ("seek", "mask", "keep", "score", "gradient")
DIVISION_BY_ZERO = -1  # A kernel's status. A positive one is 1 + the slot of a tensor indexed out of range.


def stats_width(itemsize: int, v_dim: int) -> int:
    """Floats kept of a row for the backward pass: its peak, the inverse of its sum and, in a 16-bit dtype,
    what rounding took from its output. Without that, what all keys have in common would leak into grad_q."""
    return 2 if itemsize == 4 else 2 + -(-v_dim // 2)


class Jobs(NamedTuple):
    team: int  # All of PyTorch's threads start, as OpenMP would end any that a smaller team left out.
    threads: int  # Those that work.
    jobs: int
    counters: int  # Words at the start of the workspace that are zeroed for the jobs to signal with.
    verdicts: int  # Zeroed words after those, in which heads tell each other what they found tiles to be.
    kv_heads: int
    group: int  # Query heads for each of them.
    queries: int
    keys: int
    job_rows: int
    verdict_step: int = 0  # Tiles from one batch row's verdicts to the next's: 0 if they have the same.
    mask_bytes: int = 0  # At the start of the shared memory, for the bits of tiles that are partly seen.


class ForwardJobs(NamedTuple):
    splits: int  # Jobs with the same rows, each with `split_keys` of the keys.
    split_keys: int
    jobs_at_once: int  # How many a thread takes when it asks for work.


class BackwardJobs(NamedTuple):
    slots: int  # K/V heads whose gradients can be in the making at one time.
    abreast: int  # K/V heads whose jobs are handed out in turn.
    follows: int  # If above zero, a job starts once the job so many before it has ended.
    table_size: int  # Of each thread's copy of the tables' gradients. With 0, it adds to the total itself.
    whole_rows: int  # 1 if the kernel works each row's softmax out anew, from the one tile that holds it.


class LinearJobs(NamedTuple):
    """A job is one state: `kv_heads` counts them, and `group` the output heads that read each."""

    q_share: int  # Output heads for each head of q.
    k_share: int  # States for each head of k.


class Layout:
    """Floats, strided tensors and further words, which `pack` takes; then words that many calls share."""

    def __init__(self, floats: str, strided: str, others: str, fixed: tuple[str, ...]) -> None:
        parts = ("", "_batch", "_head", "_row", "_element")  # The last stride is one, and comes along.
        words = [name + part for name in strided.split() for part in parts] + others.split()
        self.floats = floats.split()
        self.names = [*self.floats, *words, *fixed]
        self.pack = struct.Struct(f"{len(self.floats)}d{len(words)}q").pack


FORWARD = Layout(
    "scale keep_scale",
    "q k v out",
    "stats lse pages pages_row page_bits",
    ROUTINES + Jobs._fields + ForwardJobs._fields,
)
BACKWARD = Layout(
    "scale keep_scale",
    "q k v out grad_out grad_q grad_k grad_v",
    "stats grad_lse residue sums tables",
    ROUTINES + Jobs._fields + BackwardJobs._fields,
)

# Linear attention's gates have no last dimension, and 0 for its stride. An absent tensor is all zeros.
_LINEAR_INPUTS = "q k v log_decay beta state checkpoints"
_LINEAR_GRADIENTS = "grad_q grad_k grad_v grad_log_decay grad_beta grad_state"
LINEAR_FORWARD = Layout("scale", f"{_LINEAR_INPUTS} out new_state", "", Jobs._fields + LinearJobs._fields)
LINEAR_BACKWARD = Layout(
    "scale",
    f"{_LINEAR_INPUTS} grad_out grad_new_state {_LINEAR_GRADIENTS}",
    "",
    Jobs._fields + LinearJobs._fields,
)
