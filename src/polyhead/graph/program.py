"""A graph together with the values that one call gives it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from polyhead.graph.nodes import Graph, parse


class Program(NamedTuple):
    """All that a back end needs beside q, k and v. Kernels are keyed on `text` alone."""

    text: str
    tensors: Sequence[Tensor]
    integers: Sequence[int]
    reals: Sequence[float]
    scale: float
    keep_scale: float  # What the weights that dropout keeps are multiplied by.
    functions: Sequence[Callable[..., Any]] = ()  # Those that could not be traced.

    @property
    def graph(self) -> Graph:
        return parse(self.text)


def index_error(tensor: Tensor) -> IndexError:
    return IndexError(f"a mask or score function indexes outside a tensor of shape {tuple(tensor.shape)}")


def division_error() -> ZeroDivisionError:
    return ZeroDivisionError("a mask or score function divides an integer by zero")
