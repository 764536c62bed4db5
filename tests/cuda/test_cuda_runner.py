"""The parts of `make gpu` that need no card: sharing work among processes, and the verdicts."""

import importlib
import sys
import time
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "benchmarks" / "gpu"
SUITE = """
import os, pytest
pytestmark = pytest.mark.cuda
def test_passes(): assert 1
def test_fails(): assert 0, "as planned"
def test_crashes(): os._exit(9)
def test_skips(): pytest.skip()
"""


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    return importlib.import_module


def test_a_crash_or_a_failure_hides_no_other_test(script, tmp_path):
    board = script("board")
    (tmp_path / "test_suite.py").write_text(SUITE)
    crew = board.Crew("tests", [sys.executable, str(SCRIPTS / "conformance.py"), str(tmp_path)], 1, {})
    stage = board.work([crew], tmp_path, tmp_path / "log.txt", time.monotonic() + 200)["tests"]
    outcomes = {item["name"].split("::test_")[1]: item["outcome"] for item in stage["items"]}
    assert outcomes == {"passes": "passed", "fails": "failed", "crashes": "unfinished", "skips": "skipped"}
    assert stage["complete"] and stage["total"] == 4


def test_a_stage_ends_at_its_deadline(script, tmp_path):
    board = script("board")
    crew = board.Crew("slow", [sys.executable, "-c", "import time; time.sleep(600)"], 1, {})
    stages = board.work([crew], tmp_path, tmp_path / "log.txt", time.monotonic() + 0.1)
    assert not script("summary").passed(stages)


def test_the_summary_names_missed_targets_and_wrong_results(script):
    def case(name, **entrants):
        return {"name": name, "outcome": "passed", "entrants": {"polyhead": {"ms": 1.0}, **entrants}}

    items = [
        {"name": "copy", "outcome": "passed", "bytes_per_second": 2**30 * 1e3},
        case("16,32/8,1x16384,128,causal"),
        case("1,16,4096,64,alibi,train", flex={"ms": 1.4, "distance": float("nan")}),
        case("1,16,4096,64,train", sdpa={"error": "no kernel"}),
    ]
    stages = {
        name: {"complete": True, "total": len(x), "items": x}
        for name, x in (("compare", items), ("sweep", []))
    }
    one_token, alibi, dense, *_ = script("summary").lines(stages)
    assert one_token.endswith("1.00x copy bandwidth, target 0.85")
    assert alibi.endswith("1.40x flex, target 1.5 MISSED  DIFFERS FROM ['flex']")
    assert dense.endswith("no sdpa")
