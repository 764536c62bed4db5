"""What `import polyhead` and the command load, and what they say when an extra is missing."""

import os
import subprocess
import sys

import pytest

import polyhead

LIBRARY = """
import sys, torch
before = set(sys.modules)
import polyhead
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
print(*{"torch._dynamo", "torch._inductor", "polyhead.cpu", "polyhead.cuda"} & set(sys.modules))
print(torch.ops.polyhead.attention, *set(polyhead.__all__) - set(vars(polyhead)))
"""

EVERY_HELP = """
import sys
from polyhead.cli import app
for command in app.registered_commands:
    app([command.callback.__name__, "--help"], standalone_mode=False)
app(["--help"], standalone_mode=False)
print("torch" in sys.modules)
"""

WITH_NO_EXTRA = """
import sys
from importlib.machinery import PathFinder
find, absent = PathFinder.find_spec, ("numpy", "transformers", "accelerate", "safetensors", "PIL")
PathFinder.find_spec = lambda name, *rest: None if name in absent else find(name, *rest)
from polyhead.cli import app
for line in ("generate m hi", "heads m", "explore", "convert m --kv-heads 1 -o n", "uptrain n --teacher m"):
    assert app(line.split(), standalone_mode=False) == 1
"""


def python(*arguments, **variables):
    environment = dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path), **variables)
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, env=environment, text=True, stderr=subprocess.STDOUT)


def test_import_is_light_and_defines_the_operators(tmp_path):
    assert python("-c", LIBRARY, POLYHEAD_CACHE=str(tmp_path)).split() == ["polyhead", "polyhead.attention"]
    assert not list(tmp_path.iterdir())


def test_no_help_of_the_script_imports_torch(tmp_path):
    script = tmp_path / "polyhead"
    script.write_text(EVERY_HELP)
    output = python(str(script))
    assert "--kv-heads" in output
    assert output.split()[-1] == "False"


def test_the_help_of_the_module_does_not_import_torch():
    words = python("-X", "importtime", "-m", "polyhead", "bench", "--help").split()
    assert "typer" in words
    assert "torch" not in words


@pytest.mark.parametrize(
    ("line", "argv", "expected"),
    [
        ("python /bin/polyhead bench", "/bin/polyhead bench", True),
        ("python -I -m polyhead bench -m x", "-m bench -m x", True),
        ("python -mpolyhead", "-m", True),
        ("python -m app -m polyhead", "-m -m polyhead", False),
        ("python -m polyhead.cli.demo_prompt", "-m", False),
        ("python polyhead/train.py polyhead", "polyhead/train.py polyhead", False),
        ("python -c code polyhead", "-c polyhead", False),
        ("", "", False),
        ("", "-m", False),
    ],
)
def test_only_the_command_puts_off_its_imports(monkeypatch, line, argv, expected):
    monkeypatch.setattr(sys, "orig_argv", line.split())
    monkeypatch.setattr(sys, "argv", argv.split())
    assert polyhead._is_the_command() == expected


@pytest.mark.parametrize("name", polyhead.__all__)
def test_a_name_that_was_put_off_loads_on_first_use(monkeypatch, name):
    expected = getattr(polyhead, name)
    monkeypatch.delattr(polyhead, name)
    assert getattr(polyhead, name) is expected


def test_with_no_extra_each_command_names_its_own_and_nothing_warns(tmp_path):
    script = tmp_path / "polyhead"
    script.write_text(WITH_NO_EXTRA)
    lines = python(str(script)).splitlines()
    extras = ("transformers", "inspect", "inspect", "transformers", "transformers")
    assert lines == [
        f'error: the {x} extra is missing: run `pip install ".[{x}]"` in a clone of polyhead' for x in extras
    ]
