"""The bounds on compiled code, in memory and on disk."""

import functools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from checks import assert_formula, indices, inputs

import polyhead as ph
from polyhead.cpu import disk_cache, jit, launch

MASKS = [
    lambda b, h, i, j: j > i,
    lambda b, h, i, j: j < i,
    lambda b, h, i, j: j != i,
    lambda b, h, i, j: j > h,
    lambda b, h, i, j: j > b,
]


@pytest.fixture
def keep(monkeypatch):
    """Starts with nothing loaded, and keeps only so many kernels, graphs and launches."""

    def bound(count):
        monkeypatch.setattr(jit, "_engines", {})
        for name in ("_kernel", "_routines", "_forward_launch"):
            monkeypatch.setattr(launch, name, functools.lru_cache(count)(getattr(launch, name).__wrapped__))

    return bound


def attend(mask, q, k, v):
    assert_formula(ph.attention(q, k, v, mask=mask), q, k, v, seen=mask(*indices(q, k)))


def executable(address):
    regions = (line.split()[:2] for line in Path("/proc/self/maps").read_text().splitlines())
    spans = ([int(x, 16) for x in span.split("-")] for span, rights in regions if "x" in rights)
    return any(start <= address < stop for start, stop in spans)


def test_code_past_the_bound_is_freed_and_comes_back(keep):
    keep(2)
    engines = []
    for mask in MASKS * 2:
        attend(mask, *inputs())
        engines += [engine for _, engine in jit._engines.values()]
        assert sum(not engine.closed for engine in {id(x): x for x in engines}.values()) <= 4
    assert engines[1].closed and not engines[0].closed  # The first mask, and the kernel that all use.


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_kept_launch_holds_its_code_and_no_longer(keep):
    keep(8)
    attend(MASKS[0], *inputs())
    ((holder, _), _) = jit._engines.values()
    address = holder().address("run")
    attend(MASKS[1], *inputs())
    kept = launch._routines(ph.functional.prepare(*inputs(), MASKS[1])[3].text, None)[2]
    launch._kernel.cache_clear()
    launch._routines.cache_clear()
    attend(MASKS[2], *inputs())  # A load frees what nothing holds.
    attend(MASKS[0], *inputs())
    assert executable(address)
    for cached in (launch._kernel, launch._routines, launch._forward_launch):
        cached.cache_clear()
    (record, builder, args) = next(key for key, (holder, _) in jit._engines.items() if holder() is kept[0])
    jit.load(record, builder, *args)  # It is loaded still, so nothing new takes the freed place.
    assert not executable(address) and len(jit._engines) == 1


def test_threads_keep_the_code_that_they_run(keep):
    """With nothing kept, each call frees all code but that of the calls in flight."""
    keep(0)
    cases = [(mask, *inputs(queries=queries, keys=700)) for mask in MASKS for queries in (2, 300)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda case: attend(*case), cases * 4))
    assert len(jit._engines) <= 2 * 4


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("POLYHEAD_CACHE", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize(("limit", "value"), [("MOST_BYTES", 3500), ("MOST_FILES", 3)])
def test_the_files_longest_unused_go_first(folder, monkeypatch, limit, value):
    monkeypatch.setattr(disk_cache, limit, value)
    paths = [disk_cache.path_of(name) for name in "abcd"]
    for age, path in enumerate(paths[:3]):
        disk_cache.write(path, bytes(1000))
        os.utime(path, (age, age))
    assert disk_cache.read(paths[0]) == bytes(1000)
    disk_cache.write(paths[3], bytes(1000))
    assert set(folder.iterdir()) == {paths[0], paths[2], paths[3]}


def test_only_our_own_files_are_deleted(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_FILES", 0)
    for name in ("notes.txt", "linux.kernel", f"{'a' * 32}.kernel.bak"):
        (folder / name).write_text("mine")
    (folder / f"{'b' * 32}.kernel").mkdir()
    (folder / f"{'b' * 32}.kernel" / f"{'c' * 32}.kernel").write_text("mine")
    (folder / f"{'d' * 32}.kernel").symlink_to(folder / "notes.txt")
    theirs = set(folder.rglob("*"))
    (folder / f"{'e' * 32}.{'f' * 16}.draft").write_text("what a killed process left")
    disk_cache.write(disk_cache.path_of("a"), b"code")
    assert set(folder.rglob("*")) == theirs


def test_writers_prune_side_by_side(folder, monkeypatch):
    """The folder has no lock, so threads meet in it just as processes do."""
    monkeypatch.setattr(disk_cache, "MOST_FILES", 5)

    def use(number):
        path, code = disk_cache.path_of(str(number % 23)), bytes([number % 23]) * 5000
        disk_cache.write(path, code)
        assert disk_cache.read(path) in (code, None)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(use, range(300)))
    assert 0 < len(list(folder.iterdir())) <= 5
