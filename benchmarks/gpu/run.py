"""Tests and times the CUDA kernels on this machine's card, and writes the results to a folder as JSON.

    python benchmarks/gpu/run.py FOLDER

Compiling takes most of the time, so the tests run on many processes while others compile the benchmarks.
Timing starts when the card is free. Each stage ends at its deadline and keeps what it has.
"""

import importlib.util
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import board
import torch

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
_TESTS_END, _COMPARE_END, _SWEEP_END = 270, 420, 460  # Seconds from the start.


def _crew(name: str, script: str, argument: str | Path, size: int = 1, **environment: str) -> board.Crew:
    single = {
        "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    return board.Crew(name, [sys.executable, str(HERE / script), str(argument)], size, single | environment)


def main(folder: Path) -> int:
    start = time.monotonic()
    sys.path.insert(0, str(ROOT / "src"))
    import summary

    if not torch.cuda.is_available() or importlib.util.find_spec("triton") is None:
        sys.exit(f"this needs a CUDA card and triton, but {sys.executable} finds no such pair")
    import triton

    cores = len(os.sched_getaffinity(0))
    first = [
        # Launches block, so that an index out of range is raised by its own call.
        _crew(
            "conformance",
            "conformance.py",
            ROOT / "tests/conformance",
            max(cores * 3 // 4, 1),
            CUDA_LAUNCH_BLOCKING="1",
            POLYHEAD_LAST_START=str(time.time() + _TESTS_END - 40),
        ),
        _crew("card", "conformance.py", ROOT / "tests/cuda", max(cores // 4, 1)),
        _crew("warm", "measure.py", "warm", max(cores // 4, 1)),
    ]
    phases = [
        (first, _TESTS_END),
        ([_crew("compare", "measure.py", "compare")], _COMPARE_END),
        ([_crew("sweep", "measure.py", "sweep")], _SWEEP_END),
    ]
    machine = {"card": torch.cuda.get_device_name(), "torch": torch.__version__, "triton": triton.__version__}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "log.txt").write_text("")
    stages = {}
    with tempfile.TemporaryDirectory() as scratch:
        for crews, end in phases:
            print(f"{time.monotonic() - start:3.0f} s: {', '.join(crew.name for crew in crews)}", flush=True)
            stages |= board.work(crews, Path(scratch), folder / "log.txt", start + end)
            stages.pop("warm", None)
            (folder / "results.json").write_text(json.dumps({"machine": machine, **stages}, indent=1))
    text = "\n".join([json.dumps(machine), *summary.lines(stages)])
    (folder / "summary.txt").write_text(text + "\n")
    print(text)
    return 0 if summary.passed(stages) else 1


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    sys.exit(main(Path(sys.argv[1])))
