"""The time that the command takes to print its help, and that `import polyhead` adds to `import torch`."""

import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time

import typer
from harness import Targets

from polyhead.cli import app

IMPORT = """
import time, torch
start = time.perf_counter()
import polyhead
print(time.perf_counter() - start)
"""


def main(rounds: int = 5) -> None:
    """Medians over fresh processes. A first, untimed one writes the bytecode, as an installer would."""
    script = shutil.which("polyhead", path=sysconfig.get_path("scripts"))
    if script is None:
        raise SystemExit("the polyhead command is not installed beside this Python")
    commands = {"polyhead": [script], "python -m polyhead": [sys.executable, "-m", "polyhead"]}
    for name in (command.callback.__name__ for command in app.registered_commands):
        commands[f"polyhead {name}"] = [script, name]

    with tempfile.TemporaryDirectory() as bytecode:
        environment = dict(os.environ, PYTHONPYCACHEPREFIX=bytecode, PYTHONDONTWRITEBYTECODE="")

        def help_seconds(command: list[str]) -> float:
            start = time.perf_counter()
            subprocess.check_output([*command, "--help"], env=environment)
            return time.perf_counter() - start

        targets = Targets()
        for label, command in commands.items():
            seconds = [help_seconds(command) for _ in range(rounds + 1)]
            targets.check(f"{label} --help", statistics.median(seconds[1:]), 0.5, "s")
        importing = [sys.executable, "-c", IMPORT]
        seconds = [float(subprocess.check_output(importing, env=environment)) for _ in range(rounds + 1)]
        targets.check("import polyhead, after torch", 1000 * statistics.median(seconds[1:]), 100, "ms")
    targets.exit()


if __name__ == "__main__":
    typer.run(main)
