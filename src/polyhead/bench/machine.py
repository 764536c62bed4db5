"""What the benchmark needs to know about the computer."""

import contextlib
import functools
import math
import os
import platform
import re
from pathlib import Path

_ASSUMED_CACHE = 64 * 2**20  # Where the system does not tell.


def cpu_name() -> str:
    try:
        found = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    except OSError:
        found = None
    return found[1] if found else platform.processor() or platform.machine()


@functools.cache
def cache_bytes() -> int:
    """The size of all last-level caches together."""
    sizes: dict[int, dict[str, int]] = {}
    try:
        for cache in Path("/sys/devices/system/cpu").glob("cpu*/cache/index*"):
            level, cores, size = ((cache / name).read_text() for name in ("level", "shared_cpu_list", "size"))
            sizes.setdefault(int(level), {})[cores] = int(size.rstrip("K\n")) * 1024
    except (OSError, ValueError):
        return _ASSUMED_CACHE
    return sum(sizes[max(sizes)].values()) if sizes else _ASSUMED_CACHE


def seconds_kept_waiting() -> float:
    """How long this process's threads have been ready to run but without a core. Only Linux tells."""
    total = 0
    for thread in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):
            total += int((thread / "schedstat").read_text().split()[1])
    return total / 1e9


def check_fits(what: str, size: int) -> None:
    """Refuse to take more than half of the memory: the system would end the whole run, with no message."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
    if size > memory / 2:
        raise MemoryError(
            f"{what} would take {size / 1e9:,.1f} GB, over half of the {memory / 1e9:.1f} GB here"
        )
