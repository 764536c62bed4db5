"""On each instruction set, kernels are accurate and touch nothing outside a tensor: here the page before it,
and then the one after, is protected."""

import os
import sys

import pytest
import workloads

from polyhead.cpu import isa

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="protects pages with mprotect")

SCRIPT = """
import faulthandler, os, resource, signal, torch, workloads
from arena import Arena
from polyhead.cpu import isa

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
faulthandler.enable()
torch.manual_seed(0)
for side, slip in [("before", -4), ("after", 4)]:
    arena = Arena(side)
    for name, workload in {cases}:
        with arena.in_use(isa.INSTRUCTION_SETS[name]):
            workloads.ALL[workload]()
    if not (child := os.fork()):  # The guards do catch a slip of one float.
        faulthandler.disable()
        torch.set_num_threads(1)
        arena.data_ptr = lambda x, exact=arena.data_ptr: exact(x) + slip
        with arena.in_use(isa.required()):
            workloads.additive()
        os._exit(0)
    print(side, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGSEGV)
"""


def test_every_tensor_may_lie_against_a_guard_page(start_python):
    """Instruction sets with the same lanes have the same code for all but bfloat16."""
    cases, widths = [], set()
    for record in isa.available():
        cases += [(record.name, x) for x in workloads.ALL if record.lanes not in widths or "bfloat16" in x]
        widths.add(record.lanes)
    process = start_python(SCRIPT.format(cases=cases), PYTHONPATH=os.pathsep.join(sys.path))
    assert process.finish().split() == ["before", "True", "after", "True"]
