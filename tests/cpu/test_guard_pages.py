"""Kernels read nothing past the end of a tensor: here the next page is unreadable."""

import sys

import pytest

from polyhead.cpu import isa

SCRIPT = """
import ctypes, mmap, torch, polyhead as ph
from polyhead.cpu import isa

def guarded(*shape, dtype):
    x = torch.randn(shape).to(dtype)
    size = -(-x.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.data_ptr() + size), mmap.PAGESIZE, 0) == 0
    return pages[size - x.nbytes : size].view(dtype).view(shape).copy_(x)

# Head sizes that end inside the last register of a product's block, and just past a block.
block = isa.required().lanes * isa.required().tile[1]
cases = [(torch.float32, block - 3), (torch.bfloat16, 2 * block - 7), (torch.float16, block + 1)]
for dtype, dim in cases:
    for queries in (1, 51):
        q, k, v, grad = (guarded(1, 1, n, dim, dtype=dtype) for n in (queries, 131, 131, queries))
        bias = guarded(queries, 131, dtype=dtype)
        out = ph.attention(q.requires_grad_(dtype == torch.bfloat16), k, v, bias=bias)
        if out.requires_grad:
            out.backward(grad)
        print(int(out.isfinite().all()), end="")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="protects pages with mprotect")
def test_tensors_may_end_at_an_unreadable_page(start_python):
    ends = {isa.available()[0].name, isa.available()[-1].name}
    processes = [start_python(SCRIPT, POLYHEAD_ISA=name) for name in ends]
    assert {process.finish() for process in processes} == {"111111"}
