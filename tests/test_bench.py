"""The benchmark measures the right thing, and says so when it cannot. No test here depends on speed."""

import importlib.util
import itertools
import json
import math
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from rich.console import Console
from truth import formula
from typer.testing import CliRunner

import polyhead as ph
from polyhead.bench import machine, peers, report, runner, sweep, timing, variants
from polyhead.bench.accuracy import Truth
from polyhead.bench.case import VARIANTS, parse
from polyhead.bench.peers import ours, sdpa
from polyhead.bench.peers.way import Unsupported, torch_run
from polyhead.bench.problem import Problem
from polyhead.bench.results import BEST, BUILT_IN, OURS, Limits, Outcome, Result, Section
from polyhead.bench.suites import SUITES
from polyhead.cli import app

CASES = [case for tables in SUITES.values() for cases in tables.values() for case in cases]
INFERENCE = [
    "2,3,37x53,16",
    "2,6/2,41,16,causal",
    "2,6/2,1x53,16",
    "1,6/2,3x53,16,causal",
    "2,6/2,3x53,16,alibi",
    "1,4/2,41,16,window=7",
    "1,2,41,16,documents",
    "1,2,41,16,softcap",
]
TRAINING = ["2,4/2,41,16,causal,train", "2,2,41,16,causal,bias", "1,2,41,16,dropout"]


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    """Single calls, no waiting, and fixed limits in place of measured ones."""
    monkeypatch.setattr(timing, "_TURN", 0)
    monkeypatch.setattr(timing, "_WARM_UP", 0)
    monkeypatch.setattr(timing, "_MOST_NAPS", 0)
    monkeypatch.setattr(runner, "peak_flops", lambda dtype: 1e12)
    monkeypatch.setattr(runner, "read_bandwidth", lambda: 1e10)


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", "--seconds", "0", *arguments], env={"COLUMNS": "200"})


def measure(spec, rivals, dtype=torch.float32):
    return runner.measure(parse(spec), dtype, rivals, budget=0)


def fake(forward):
    """A peer with one way, which computes `forward(q, k, v)`."""
    return lambda problem: {
        "fake": lambda: [torch_run(problem, x, lambda x=x: forward(*x)) for x in problem.copies]
    }


def text_of(section, width=80):
    console = Console(width=width, color_system=None)
    with console.capture() as capture:
        console.print(report.render(section))
    return capture.get()


def test_every_case_can_be_given_as_a_shape():
    assert [parse(case.spec, case.name) for case in CASES] == CASES


def test_a_sweep_follows_its_seed_and_spans_every_kind():
    cases = sweep.draw(600, "0")
    assert cases[:50] == sweep.draw(50, "0") != sweep.draw(50, "1")
    assert all(parse(case.spec, case.name) == case for case in cases)
    assert {case.variant for case in cases} == {None, *VARIANTS}
    assert {case.through for case in cases} == {None, "built-in", "drop-in", "additive"}
    assert {16, 40, 72, 80, 96, 256} < {case.dim for case in cases}
    assert {1, 32768} < {case.keys for case in cases} and {1, 256} < {case.batch for case in cases}


@pytest.mark.parametrize("variant", [x for x in VARIANTS if x != "window"])
def test_a_variant_is_the_same_through_every_interface(variant):
    problem = Problem(parse(f"2,4/2,20x90,16,strided,{variant}"), torch.float64)
    (q, k, v), outs = problem.copies[0], []
    for mask, score_mod in (variants.plain(problem.case), variants.built_in(problem.case)):
        outs.append(ph.attention(q, k, v, mask=mask, score_mod=score_mod))
    if variant != "softcap":
        outs.append(
            torch.nn.functional.scaled_dot_product_attention(q, k, v, problem.dense_mask, enable_gqa=True)
        )
    assert not q.is_contiguous()
    for out in outs[1:]:
        torch.testing.assert_close(out, outs[0])


def test_a_sweep_reports_its_spread_and_worst_cases(monkeypatch):
    monkeypatch.setattr(
        sweep, "draw", lambda *_: [parse(x, "inference") for x in ("1,2,8,16", "1,2,70,16,drop-in")]
    )
    arguments = "sweep", "--seed", "7", "-d", "f32", "-p", "sdpa", "--seconds", "0"
    text, found = bench(*arguments).output, json.loads(bench(*arguments, "--json").stdout)
    assert "sweep with seed 7" in text and "-d float32 -s 1,2,70,16,drop-in" in text
    ratios = [case["speedups"]["best"] for case in found["tables"][0]["cases"]]
    assert found["sweep"]["all"]["mean"] == pytest.approx(math.sqrt(math.prod(ratios)))
    assert found["sweep"]["64 keys or more"]["percentiles"] == [ratios[1]] * 7


def test_prefill_suite_spans_lengths_and_head_sizes():
    cases = SUITES["prefill"]["prefill"]
    assert len({case.spec for case in cases}) >= 20
    assert {128, 197, 1500, 8192} <= {case.queries for case in cases}
    assert {32, 64, 128, 256} <= {case.dim for case in cases}


@pytest.mark.parametrize(
    ("spec", "pairs", "products"),
    [
        ("2,3,5x7,11", 35, 2),
        ("2,3,5,11,causal", 15, 2),
        ("2,3,2x7,11,causal", 13, 2),
        ("2,3,1x7,11,causal", 7, 2),
        ("2,3/1,300,11,window=2", 599, 2),
        ("2,3,5,11,causal,train", 15, 7),
    ],
)
def test_only_visible_pairs_count_as_work(spec, pairs, products):
    assert Problem(parse(spec), torch.float32).flops() == products * 2 * (2 * 3 * 11) * pairs


def test_cold_cases_rotate_over_more_than_the_cache(monkeypatch):
    monkeypatch.setattr(machine, "cache_bytes", lambda: 2**16)
    warm, cold = (Problem(parse("1,4/2,1x64,16" + word), torch.float32) for word in ("", ",cold"))
    assert (len(warm.copies), warm.memory_bytes()) == (1, 0)
    assert cold.memory_bytes() == 2 * 2 * 64 * 16 * 4
    assert len({x.k.data_ptr() for x in cold.copies}) * cold.memory_bytes() >= 4 * 2**16


def test_truth_is_the_textbook_formula():
    problem = Problem(parse("2,6/2,41x53,16,window=7"), torch.float32)
    distance = torch.arange(12, 53).view(-1, 1) - torch.arange(53)
    out, _ = formula(*(x.double() for x in problem.copies[0]), seen=(distance >= 0) & (distance < 7))
    truth = Truth(problem)
    assert (truth.rows[0], truth.rows[-1]) == (0, 40)
    torch.testing.assert_close(truth.exact[0], out[:, :, truth.rows])


@pytest.mark.parametrize("spec", INFERENCE + TRAINING)
def test_polyhead_and_sdpa_are_right(spec):
    result = measure(spec, peers.load(["sdpa", "rows"]).peers)
    case, expected = result.case, {OURS: "ok", "sdpa": "unsupported" if "softcap" in spec else "ok"}
    expected |= {BUILT_IN: "ok"} if case.variant else {}
    expected |= {"rows": "ok"} if case.group > 1 and not (case.train or case.plainly_causal) else {}
    assert {peer: outcome.status for peer, outcome in result.outcomes.items()} == expected, result.outcomes
    assert len(result.outcomes[OURS].rounds) == 3


def verdicts(name):
    """Whether each way of a peer is right on each case."""
    roster, right = peers.load([name]), {}
    assert roster.missing == {}
    for spec in INFERENCE if name == "ort" else INFERENCE[:-1]:
        problem = Problem(parse(spec), torch.float32)
        for label, way in roster.peers[name](problem).items():
            (run,) = way()
            right[spec, label] = Truth(problem).judge(run.read(run.call())).right
    return right


@pytest.mark.parametrize("name", ["ort", "ov", "zen"])
def test_every_way_of_an_installed_peer_is_right(name):
    if not all(importlib.util.find_spec(package) for package in peers.SOURCES[name].packages):
        pytest.skip("the peer is not installed")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # Importing peers has effects.
        right = pool.submit(verdicts, name).result()
    assert right
    assert [way for way in right if not right[way]] == []


def test_a_bad_peer_is_named_and_hides_no_other():
    attend, calls = torch.nn.functional.scaled_dot_product_attention, []

    def refuses(problem):
        raise Unsupported("no such thing")

    def tires(q, k, v):
        calls.append(None)
        if len(calls) > 2:
            raise RuntimeError("worn out")
        return attend(q, k, v, is_causal=True)

    rivals = {
        "refuses": refuses,
        "raises": fake(lambda q, k, v: 1 / 0),
        "tires": fake(tires),
        "unmasked": fake(attend),
        "nan": fake(lambda q, k, v: q * math.nan),
        "rounds": fake(lambda *x: attend(*(y.bfloat16() for y in x), is_causal=True).float()),
        "widens": fake(lambda *x: attend(*x, is_causal=True).double()),
        "sdpa": sdpa.ways,
    }
    result = measure("1,2,41,16,causal", rivals)
    statuses = ["ok", "unsupported", "failed", "failed", "wrong", "wrong", "wrong", "wrong", "ok"]
    assert [outcome.status for outcome in result.outcomes.values()] == statuses
    assert result.outcomes["tires"].note == "RuntimeError: worn out"
    assert result.best_peer == "sdpa"


def test_bfloat16_does_not_pass_for_float16():
    def rounds(*inputs):
        return torch.nn.functional.scaled_dot_product_attention(*(x.bfloat16() for x in inputs)).half()

    result = measure("1,2,41,16", {"rounds": fake(rounds), "sdpa": sdpa.ways}, torch.float16)
    assert [outcome.status for outcome in result.outcomes.values()] == ["ok", "wrong", "ok"]


def test_a_wrong_gradient_is_noticed():
    def doubles_the_gradient_of_k(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, 2 * k - k.detach(), v)

    result = measure("1,2,41,16,train", {"peer": fake(doubles_the_gradient_of_k)})
    assert result.outcomes["peer"].status == "wrong"


def test_entrants_take_turns_and_never_share_a_copy_in_a_row():
    log = []
    entrants = {(x, ""): [lambda x=x, n=n: log.append((x, n)) for n in range(4)] for x in "ab"}
    timing.race(entrants, budget=0)
    assert "".join(x for x, _ in log) == "abbaab"
    assert [n for _, n in log] == [0, 1, 2, 3, 0, 1]


def test_figures_follow_from_the_times():
    def result(ours, **theirs):
        outcomes = {peer: Outcome("ok", seconds=x) for peer, x in {OURS: ours, **theirs}.items()}
        return Result(CASES[0], outcomes, flops=50, memory_bytes=8 * ours, limits=Limits(100, 20))

    section = Section(
        "t", "float32", [result(1, sdpa=2, ort=4), result(2, sdpa=16, ort=1, **{BUILT_IN: 0.1})]
    )
    assert section.mean_speedup("sdpa") == pytest.approx(4)
    assert section.speedups(BEST) == [2, 0.5]
    assert section.worst_speedup("ort") == 0.5
    assert [x.share() for x in section.results] == [(0.5, "flops"), (0.4, "memory")]


@pytest.mark.parametrize("extra", ["rows", "flex"])
def test_tables_lose_nothing_at_80_columns(extra):
    outcomes = dict.fromkeys([OURS, "sdpa", extra, "ort", "ov", "zen"], Outcome("ok", "", 0.1234, 3e-7))
    text = text_of(Section("all", "float32", [Result(case, outcomes, 1, 0, Limits(9, 1)) for case in CASES]))
    assert "…" not in text
    assert text.count("3e-07") == 6 * len(CASES)
    assert all(case.sizes in text for case in CASES)


@pytest.mark.parametrize("wait", [0, 1e6])
def test_a_busy_machine_is_reported(monkeypatch, wait):
    monkeypatch.setattr(machine, "seconds_kept_waiting", itertools.count(0, wait).__next__)
    text = text_of(Section("t", "float32", [measure("1,2,41,16", {})]))
    assert ("wait for cores" in text) == bool(wait)


def test_a_peers_message_stays_text():
    outcomes = {OURS: Outcome("ok", seconds=1), "ort": Outcome("failed", note="[/bold] \x1b[2J gone")}
    text = text_of(Section("t", "float32", [Result(CASES[0], outcomes)]))
    assert "[/bold]" in text
    assert "\x1b" not in text


def test_json_with_no_peer_installed(monkeypatch):
    find = importlib.util.find_spec
    absent = ("onnxruntime", "openvino", "zentorch")
    monkeypatch.setattr(importlib.util, "find_spec", lambda x, *rest: None if x in absent else find(x, *rest))
    run = bench("-s", "1,2,41,16,causal", "-d", "f32,bf16", "--json")
    assert run.exit_code == 0, run.output
    document = json.loads(run.stdout)
    assert set(document["missing"]) == {"ort", "ov", "zen"}
    assert [table["dtype"] for table in document["tables"]] == ["float32", "bfloat16"]
    (case,) = document["tables"][0]["cases"]
    seconds = {peer: outcome["seconds"] for peer, outcome in case["outcomes"].items()}
    assert case["speedups"]["sdpa"] == seconds["sdpa"] / seconds[OURS]


def test_the_exit_status_tells_when_polyhead_is_wrong(monkeypatch):
    monkeypatch.setattr(ours, "attention", lambda q, k, v, **options: q)
    run = bench("-s", "1,2,41,16", "-d", "f32", "-p", "sdpa")
    assert run.exit_code == 1
    assert "differs from float64" in run.stdout


def test_a_case_too_large_for_memory_is_refused():
    outcome = measure("1000,1000,1000000,64", {}).outcomes[OURS]
    assert outcome.status == "failed"
    assert "GB" in outcome.note


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["prefil"], "got 'prefil', expected quick, prefill"),
        (["-d", "int8"], "got 'int8'"),
        (["-p", "sdpa,[/b]"], "got '[/b]'"),
        (["-k", "no such model"], "no case has"),
        (["--seconds", "nan"], "expected a finite time"),
        (["-s", "1,2,3"], "expected BATCH,HEADS"),
        (["-s", "1,0,3,4"], "a size of 0"),
        (["-s", "1,6/4,8,16"], "expected a divisor of its 6 heads"),
        (["-s", "1,2,9x8,16,causal"], "no more queries (9) than keys (8)"),
        (["-s", "1,2,8,16,casual"], "the word 'casual'"),
        (["-s", "1,2,8,16,alibi,softcap"], "at most one"),
    ],
)
def test_bad_input_names_its_cause(arguments, cause):
    run = bench(*arguments)
    assert run.exit_code == 2
    assert cause in " ".join(run.output.replace("│", " ").split())


def test_telemetry_is_off_before_a_peer_is_imported(tmp_path):
    (tmp_path / "openvino_telemetry.py").touch()
    (tmp_path / "onnx.py").touch()
    (tmp_path / "onnxruntime.py").write_text("import os; raise OSError(os.getenv('ORT_DISABLE_TELEMETRY'))")
    (tmp_path / "openvino.py").write_text("import openvino_telemetry; raise OSError('reported')")
    code = "from polyhead.bench import peers; print(peers.load(['ort', 'ov']).missing)"
    env = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]),
        "ORT_DISABLE_TELEMETRY": "0",
    }
    printed = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True).stdout
    assert "OSError: 1" in printed
    assert "import of openvino_telemetry halted" in printed
