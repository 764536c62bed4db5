"""Cuts a call into jobs.

Whatever decides the order of a sum is chosen from the shapes alone, never from the number of threads.
"""

from typing import NamedTuple

from polyhead.cpu.arguments import BLOCK, CHUNK, JOB_ROWS, TILE_ROWS, BackwardJobs, ForwardJobs, Jobs
from polyhead.graph.nodes import Graph

_WORK_PER_THREAD = 2**20  # Multiply-adds below which another thread costs more than it saves.
_WORK_PER_CLAIM = 2**22  # Small jobs are taken several at once: each claim moves a line between cores.
_JOBS_PER_THREAD = 6  # Enough that threads finish together.
_SPLIT_ROWS, _SPLIT_KEYS, _SPLIT_JOBS = 128, 512, 64  # So few rows split their keys, at most so finely.
_BACKWARD_JOBS, _TABLE_HEADS = 16, 4
_TABLE_PER_SCORE, _SMALL_TABLE = 4, 2**12
_MOST_VERDICTS, _MOST_MASK_BYTES = 2**22, 2**22


class Sizes(NamedTuple):
    batch: int
    kv_heads: int
    group: int
    queries: int
    keys: int
    dim: int
    v_dim: int

    @staticmethod
    def of(q_shape: tuple[int, ...], v_shape: tuple[int, ...]) -> "Sizes":
        (batch, heads, queries, dim), (_, kv_heads, keys, v_dim) = q_shape, v_shape
        return Sizes(batch, kv_heads, heads // kv_heads, queries, keys, dim, v_dim)

    @property
    def rows(self) -> int:
        """Those that share a K/V head."""
        return self.group * self.queries

    @property
    def units(self) -> int:
        """K/V heads in all."""
        return self.batch * self.kv_heads

    @property
    def layout(self) -> str:
        return "decode" if self.rows <= JOB_ROWS["decode"] else "prefill"

    @property
    def whole_rows(self) -> bool:
        """Whether the backward pass needs statistics of its own, and one tile holds all that they take."""
        return self.layout == "decode" and self.keys <= BLOCK

    @property
    def work(self) -> int:
        """In multiply-adds. Reading a key counts as 8 more rows, and a row costs at least a chunk of keys."""
        return self.units * (self.rows + 8) * max(self.keys, CHUNK) * (self.dim + self.v_dim)

    def threads_worth_using(self, threads: int) -> int:
        return min(threads, 1 + self.work // _WORK_PER_THREAD)

    def job_rows(self, layout: str, jobs: int) -> int:
        """Whole tiles, as many as still leave about so many jobs."""
        cuts = max(_ceil(self.rows, JOB_ROWS[layout]), _ceil(jobs, self.units))
        return _ceil(self.rows, cuts * TILE_ROWS[layout]) * TILE_ROWS[layout]

    def jobs(self, team: int, threads: int, count: int, counters: int, job_rows: int) -> Jobs:
        return Jobs(
            team,
            min(threads, count),
            count,
            counters,
            0,
            self.kv_heads,
            self.group,
            self.queries,
            self.keys,
            job_rows,
        )


def _ceil(x: int, y: int) -> int:
    return -(-x // y)


def forward(sizes: Sizes, layout: str, team: int) -> tuple[Jobs, ForwardJobs]:
    threads, units, keys = sizes.threads_worth_using(team), sizes.units, sizes.keys
    if sizes.rows <= _SPLIT_ROWS and keys >= 2 * _SPLIT_KEYS and units < _SPLIT_JOBS:
        split_keys = max(_SPLIT_KEYS, _ceil(keys * units, _SPLIT_JOBS * BLOCK) * BLOCK)
        splits = _ceil(keys, split_keys)
        at_once = _ceil(units * splits, 4 * threads)  # Neighbouring splits make one long stream.
        jobs = sizes.jobs(team, threads, units * splits, units, sizes.rows)
        return jobs, ForwardJobs(splits, split_keys, at_once)
    job_rows = sizes.job_rows(layout, _JOBS_PER_THREAD * (threads - 1))
    count = units * _ceil(sizes.rows, job_rows)
    at_once = max(min(count // (_JOBS_PER_THREAD * threads), _WORK_PER_CLAIM * count // sizes.work), 1)
    return sizes.jobs(team, threads, count, 0, job_rows), ForwardJobs(1, keys, at_once)


def backward(sizes: Sizes, team: int, shared_along: str, table_size: int) -> tuple[Jobs, BackwardJobs]:
    """`shared_along` holds the axes, "b" and "h", along which several jobs add to one bias' gradient."""
    threads, job_rows = sizes.threads_worth_using(team), sizes.job_rows("backward", _BACKWARD_JOBS)
    if "h" in shared_along and sizes.group <= job_rows < sizes.rows:
        job_rows -= job_rows % sizes.group  # Then one job of a K/V head has all the rows of a query.
    if table_size > _TABLE_PER_SCORE * job_rows * sizes.keys + _SMALL_TABLE:
        threads, table_size = 1, 0  # Merging a copy would outlast the job, so one thread sums in place.
    per_head = _ceil(sizes.rows, job_rows)
    count, follows = sizes.units * per_head, 0
    if "h" in shared_along and sizes.kv_heads * sizes.group > 1:
        follows = 1 if job_rows % sizes.group else per_head
    elif "b" in shared_along:
        follows = per_head * sizes.kv_heads
    jobs = sizes.jobs(team, threads, count, count, job_rows)
    # Neighbouring jobs of a head wait for each other, so heads are dealt out side by side. That is also the
    # order of the sums into tables.
    abreast = 1 if 0 < follows <= per_head else _TABLE_HEADS if table_size else jobs.threads
    return jobs, BackwardJobs(
        min(sizes.units, abreast + jobs.threads), abreast, follows, table_size, sizes.whole_rows
    )


def with_verdicts(jobs: Jobs, sizes: Sizes, layout: str, graph: Graph) -> Jobs:
    """Lets K/V heads share what they find out about tiles, if the mask is the same for several."""
    if graph.mask is None or "h" in graph.inputs[graph.mask]:
        return jobs
    if jobs.job_rows < sizes.rows and jobs.job_rows % TILE_ROWS[layout]:
        return jobs  # Tiles are numbered by their first row, so they must lie on one grid.
    step = _ceil(sizes.rows, TILE_ROWS[layout]) * _ceil(sizes.keys, BLOCK)
    masks = sizes.batch if "b" in graph.inputs[graph.mask] else 1
    if masks == sizes.units or masks * step > _MOST_VERDICTS:
        return jobs
    mask_bytes = masks * step * TILE_ROWS[layout] * BLOCK // 8
    return jobs._replace(
        verdicts=_ceil(masks * step, 8),
        verdict_step=step if masks > 1 else 0,
        mask_bytes=mask_bytes if mask_bytes <= _MOST_MASK_BYTES else 0,
    )
