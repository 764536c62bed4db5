"""Shares work between processes through a folder, so that a crash or a hang loses only one item.

A worker claims an item by creating its file, and later writes the result there. An item left
"unfinished" lost its worker.
"""

import faulthandler
import hashlib
import json
import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

_PATIENCE = 100  # Seconds for one item.


def attempt(name: str, work: Callable[[], dict[str, Any]]) -> None:
    """In a worker: do this item unless another worker has claimed it."""
    path = Path(os.environ["POLYHEAD_BOARD"], hashlib.sha256(name.encode()).hexdigest())
    try:
        with path.open("x") as claim:
            json.dump({"name": name, "outcome": "unfinished"}, claim)
    except FileExistsError:
        return
    faulthandler.dump_traceback_later(_PATIENCE, exit=True, file=2)
    try:
        result = {"outcome": "passed", **work()}
    except Exception as error:
        result = {"outcome": "failed", "error": brief(error)}
    faulthandler.cancel_dump_traceback_later()
    path.write_text(json.dumps({"name": name, **result}))
    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:  # After a fault on the card, every later call in this process would fail.
            os._exit(1)


def announce(total: int) -> None:
    """In a worker: say how many items there are, so that those never reached can be counted."""
    Path(os.environ["POLYHEAD_BOARD"]).with_suffix(".total").write_text(str(total))


def brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:2000]


class Crew(NamedTuple):
    name: str
    command: list[str]
    size: int
    environment: dict[str, str]


def _results(folder: Path, complete: bool) -> dict[str, Any]:
    found = [json.loads(text) for path in folder.iterdir() if (text := path.read_text())]
    announced = folder.with_suffix(".total")
    total = int(announced.read_text() or 0) if announced.exists() else None
    return {"complete": complete, "total": total, "items": sorted(found, key=lambda item: item["name"])}


def work(crews: list[Crew], root: Path, log: Path, deadline: float) -> dict[str, dict[str, Any]]:
    """Run the crews side by side. A worker that dies is replaced, as long as its crew makes progress."""

    def claimed(crew: Crew) -> int:
        return len(list((root / crew.name).iterdir()))

    def start(crew: Crew) -> tuple[Crew, subprocess.Popen[bytes], int]:
        (root / crew.name).mkdir(exist_ok=True)
        environment = {**os.environ, **crew.environment, "POLYHEAD_BOARD": str(root / crew.name)}
        with log.open("a") as output:
            before = claimed(crew)
            return crew, subprocess.Popen(crew.command, env=environment, stdout=output, stderr=output), before

    running, cut_short = [start(crew) for crew in crews for _ in range(crew.size)], set()
    while running and time.monotonic() < deadline:
        time.sleep(0.2)
        for entry in [entry for entry in running if entry[1].poll() is not None]:
            crew, process, before = entry
            running.remove(entry)
            if process.returncode and claimed(crew) > before:
                running.append(start(crew))
            elif process.returncode:
                cut_short.add(crew.name)
    for crew, process, _ in running:
        cut_short.add(crew.name)
        process.kill()
        process.wait()
    return {crew.name: _results(root / crew.name, crew.name not in cut_short) for crew in crews}
