"""`import polyhead` loads no extra and compiles nothing."""

import os
import subprocess
import sys

SCRIPT = """
import sys, torch
before = set(sys.modules)
import polyhead
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
print(*{"torch._dynamo", "torch._inductor", "polyhead.cpu", "polyhead.cuda"} & set(sys.modules))
"""


def test_import_is_light(tmp_path):
    environment = dict(os.environ, POLYHEAD_CACHE=str(tmp_path), PYTHONPATH=os.pathsep.join(sys.path))
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, text=True)
    assert output.split() == ["polyhead"]
    assert not list(tmp_path.iterdir())
