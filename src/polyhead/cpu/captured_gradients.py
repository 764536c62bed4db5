"""Room for the gradients of a program's tensors."""

import torch
from torch import Tensor

from polyhead.cpu.bindings import ALL_AXES, owns_rows
from polyhead.graph.gradient import differentiate
from polyhead.graph.program import Program
from polyhead.huge_pages import in_huge_pages


class CapturedGradients:
    """`owns_rows` tells the two kinds apart: those summed in place, and tables."""

    def __init__(self, program: Program, slots: tuple[int, ...]) -> None:
        self._sums: list[Tensor] = []
        self._tensors, self.needs = {slot: program.tensors[slot] for slot in slots}, ("", 0)
        if not slots:
            return
        graph = program.graph
        loads = differentiate(graph, slots).loads if graph.score is not None else ()
        self._axes = {graph.nodes[i].value[0]: graph.indexed_by(i) for i, _ in loads if owns_rows(graph, i)}
        shared_along = "".join(axis for axis in "bh" if any(axis not in axes for axes in self._axes.values()))
        self.table_size = sum(x.numel() for slot, x in self._tensors.items() if slot not in self._axes)
        self.needs = shared_along, self.table_size  # Of the schedule.

    def allocate(self, copies_size: int) -> tuple[int, list[int]]:
        """The address of the tables (the total, then each thread's copy) and the words for `Bindings`."""
        if not self._tensors:
            return 0, []
        self._tables = torch.zeros(self.table_size + copies_size, dtype=torch.float64, device="cpu")
        words: list[int] = []
        start = 0
        for slot, x in self._tensors.items():
            if slot in self._axes:
                dtype = x.dtype if self._axes[slot] == ALL_AXES else torch.float32
                total = in_huge_pages(x.new_empty(x.shape, dtype=dtype)).zero_()
                words.append(total.data_ptr())
            else:
                total = self._tables[start : start + x.numel()].view(x.shape)
                words.append(start)
                start += x.numel()
            words += (*x.shape, *total.stride())
            self._sums.append(total)
        return self._tables.data_ptr(), words

    def results(self) -> list[Tensor]:
        return [total.to(x.dtype) for total, x in zip(self._sums, self._tensors.values(), strict=True)]
