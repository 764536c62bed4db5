"""Compiling: when it happens, and that the cache on disk changes nothing but the time."""

import ctypes
from pathlib import Path

import pytest
import torch
from checks import inputs

import polyhead as ph
from polyhead.cpu import isa, jit
from polyhead.functional import prepare

CALL = """
import hashlib, sys, torch, polyhead as ph
torch.manual_seed(0)
q = torch.randn(1, 2, 40, 16)
out = ph.attention(q, q, q, mask=ph.masks.causal())
print(hashlib.sha256(out.numpy()).hexdigest(), "polyhead.cpu.code" in sys.modules)
"""


@pytest.fixture
def compiles(monkeypatch):
    """What has been compiled since the test began."""
    built, generate = [], jit.generate
    monkeypatch.setattr(jit, "generate", lambda *args: built.append(args[1:]) or generate(*args))
    return built


@pytest.fixture
def seek(monkeypatch, tmp_path):
    """Loads a small routine as a new process would, with the cache in `tmp_path`, and checks that it runs."""
    monkeypatch.setenv("POLYHEAD_CACHE", str(tmp_path / "cache"))
    text = prepare(*inputs(), mask=lambda b, h, i, j: j > i)[3].text

    def load(record=None):
        monkeypatch.setattr(jit, "_engines", {})
        code = jit.load(record or isa.required(), "routines.build", text)
        values, status, head, query = ((ctypes.c_int64 * 4)(n) for n in (0, 0, 0, 300))
        routine = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 8)(code.address("seek"))
        assert routine(values, 0, 1, 0, 1000, status, head, query) == 256  # The block with key 301.

    return load


def test_a_second_start_compiles_nothing(seek, compiles):
    seek()
    seek()
    assert len(compiles) == 1


@pytest.mark.parametrize(
    "damage",
    [lambda x: b"", lambda x: x[:20], lambda x: x[:-9], lambda x: x[:200] + bytes([x[200] ^ 1]) + x[201:]],
    ids=["empty", "short", "truncated", "flipped_bit"],
)
def test_a_damaged_file_is_replaced(seek, compiles, tmp_path, damage):
    seek()
    (path,) = (tmp_path / "cache").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    seek()
    seek()
    assert len(compiles) == 2


def test_a_folder_that_cannot_be_made(seek, compiles, tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    seek()
    seek()
    assert len(compiles) == 2


def test_a_read_only_folder(seek, compiles, monkeypatch, tmp_path):
    def refuse(*args):  # Permission bits would not stop a test run as root.
        raise PermissionError

    monkeypatch.setattr(Path, "write_bytes", refuse)
    seek()
    assert len(compiles) == 1
    assert not list((tmp_path / "cache").iterdir())


def test_the_key_holds_the_source_the_features_and_llvm(seek, compiles, monkeypatch):
    seek()
    monkeypatch.setattr(jit, "_generator_digest", lambda: "edited")
    seek()
    monkeypatch.setattr(jit.llvm, "llvm_version_info", (1, 0, 0))
    seek()
    seek(isa.available()[-1]._replace(name="another"))
    assert len(compiles) == 4


def test_processes_share_a_cache(start_python, tmp_path):
    racing = [start_python(CALL, POLYHEAD_CACHE=tmp_path) for _ in range(2)]
    digests = {process.finish().split()[0] for process in racing}
    digest, compiled = start_python(CALL, POLYHEAD_CACHE=tmp_path).finish().split()
    assert digests == {digest}
    assert compiled == "False"
    assert [path.suffix for path in tmp_path.iterdir()] == [".kernel"] * 2


def test_new_sizes_strides_and_captured_values_compile_nothing(compiles):
    def call(batch, heads, kv_heads, queries, keys, reach, transposed=False):
        q, k, v = inputs(batch=batch, heads=heads, kv_heads=kv_heads, queries=queries, keys=keys)
        if transposed:
            q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v))
        slopes = torch.rand(heads, requires_grad=True)
        ph.attention(
            q,
            k,
            v,
            mask=ph.masks.causal() & (lambda b, h, i, j: j < reach),
            score_mod=lambda score, b, h, i, j: score + slopes[h] * (i - j) / reach,
            scale=1 / reach,
        ).sum().backward()

    call(1, 2, 2, 33, 47, 9)
    call(1, 2, 2, 1, 47, 9)  # Decoding has a kernel of its own.
    compiles.clear()
    for sizes in [(3, 6, 2, 131, 131, 50), (1, 1, 1, 17, 2053, 1), (2, 4, 1, 2, 1500, 7), (1, 5, 5, 1, 1, 2)]:
        call(*sizes)
        call(*sizes, transposed=True)
    assert compiles == []
