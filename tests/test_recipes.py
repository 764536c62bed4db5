"""Built-in masks and scores survive `copy.deepcopy` and `pickle`, as parts of a module must."""

import copy
import pickle

import pytest
import torch
from checks import inputs

import polyhead as ph
from polyhead import masks, scores


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.slopes = torch.nn.Parameter(torch.rand(3))
        self.register_buffer("lengths", torch.tensor([37, 30]))
        self.mask = (masks.causal() | ~masks.dilated(9, dilation=2)) & masks.padding(self.lengths)
        self.score = scores.chain(scores.softcap(5), scores.alibi(self.slopes))

    def forward(self, q, k, v):
        return ph.attention(q, k, v, mask=self.mask, score_mod=self.score)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"]
)
def test_a_copied_module_reads_its_own_tensors(duplicate):
    layer, tensors = Layer(), inputs()
    expected = layer(*tensors)
    other = duplicate(layer)
    layer.lengths.fill_(1)
    out = other(*tensors)
    assert torch.equal(out, expected)
    out.sum().backward()
    assert layer.slopes.grad is None and other.slopes.grad is not None
