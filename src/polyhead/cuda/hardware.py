"""What the kernels need to know of a card."""

import functools
from typing import Any, NamedTuple

import torch


class Card(NamedTuple):
    capability: int  # 80 for the A100, 90 for the H100.
    processors: int
    shared_memory: int  # Bytes that one program may use.

    @property
    def hopper(self) -> bool:
        return self.capability // 10 == 9


A100 = Card(80, 108, 163 * 1024)
H100 = Card(90, 132, 227 * 1024)
INTERPRETER = H100._replace(processors=1)


@functools.cache
def card(device: torch.device) -> Card:
    if device.type != "cuda":
        return INTERPRETER
    found: Any = torch.cuda.get_device_properties(device)
    return Card(
        found.major * 10 + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin
    )
