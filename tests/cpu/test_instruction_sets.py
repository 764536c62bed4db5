"""The one kernel source, on every instruction set."""

import llvmlite.binding as llvm
import pytest
import torch
from caches import as_stored
from checks import assert_formula, check, every_dtype, indices, inputs, randn

import polyhead as ph
from polyhead.cpu import isa, jit, limits
from polyhead.functional import prepare

HERE = isa.available()
NEON = isa.INSTRUCTION_SETS["neon"]
# NEON's lanes and register tile, compiled for this machine: its arithmetic runs even where NEON cannot.
LIKE_NEON = NEON._replace(name="like_neon", machine=HERE[-1].machine, features=HERE[-1].features)


def bumpy(score, b, h, i, j, table):
    return (
        torch.tanh(score / 4) * 4 + table[h, (i - j) // 3] - (1 + (i - j).abs()).log() + (-score.abs()).exp()
    )


@every_dtype
@pytest.mark.parametrize("record", [*HERE, LIKE_NEON], ids=lambda record: record.name)
def test_each_instruction_set_is_accurate(use_isa, record, dtype):
    use_isa(record)
    for queries, keys in [(101, 149), (3, 1153)]:
        q, k, v = inputs(dtype=dtype, heads=4, kv_heads=2, queries=queries, keys=keys, dim=24, v_dim=19)
        assert record.name in ph.explain(q, k, v).reason
        _, _, i, j = indices(q, k, keys - queries)
        mask, seen = ph.masks.causal() & ph.masks.window(1100), (j <= i) & (i - j < 1100)
        check(q, k, v, mask=mask, seen=seen, gradients=False)
        check(q, k, v, mask=mask, seen=seen, score_mod=bumpy, captured=[randn(4, 400, like=q)])


@pytest.mark.parametrize(
    "build",
    [
        ("forward_kernel.build", "prefill", "bfloat16", 40, 40),
        ("forward_kernel.build", "decode", "float16", 40, 40),
        ("backward_kernel.build", "float32", 40, 40),
        ("routines.build",),
    ],
    ids=lambda build: "-".join(build[:2]),
)
def test_neon_compiles_to_vector_code(build):
    if build == ("routines.build",):
        options = {"mask": ph.masks.causal(), "score_mod": ph.scores.softcap(5), "dropout": 0.1}
        build = (*build, prepare(*inputs(), **options)[3].text)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(opt=2)
    assembly = machine.emit_assembly(jit.optimize(machine, jit.generate(NEON, *build)))
    assert "fmla\tv" in assembly
    called = {line.split()[1] for line in assembly.splitlines() if line.startswith("\tbl\t")}
    assert not any(name.startswith("__") or name.endswith("f") for name in called)  # Library arithmetic.


def test_the_environment_names_an_instruction_set(monkeypatch):
    monkeypatch.setenv("POLYHEAD_ISA", HERE[-1].name)
    assert isa.chosen.__wrapped__() == HERE[-1]
    monkeypatch.setenv("POLYHEAD_ISA", "mmx")
    with pytest.raises(ValueError, match=f"POLYHEAD_ISA is 'mmx'.*{HERE[0].name}"):
        isa.chosen.__wrapped__()


def test_an_older_cpu_gets_the_reference_and_is_told(use_isa):
    use_isa(None)
    with pytest.warns(ph.FallbackWarning, match="neither AVX2 nor NEON"):
        check(*inputs(), gradients=False)


def test_limits_are_measured(monkeypatch):
    monkeypatch.setattr(limits, "_TRIES", 1)
    monkeypatch.setattr(limits, "_BYTES", 2**24)
    assert 0 < limits.peak_flops(torch.bfloat16) < 1e15
    assert 0 < limits.read_bandwidth() < 1e14


@pytest.mark.parametrize("record", [*HERE, LIKE_NEON], ids=lambda record: record.name)
@pytest.mark.parametrize("queries", [3, 20])
def test_each_instruction_set_reads_int8(use_isa, record, queries):
    use_isa(record)
    q, k, v = inputs(dtype=torch.bfloat16, heads=4, kv_heads=2, queries=queries, keys=149, dim=37, v_dim=70)
    out = ph.attention(q, *ph.KVCache(int8=True, page_size=16).append(k, v))
    assert_formula(out, q, as_stored(k, True), as_stored(v, True))
