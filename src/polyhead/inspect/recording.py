"""`record`: keeps the queries and keys of a model's attention while it runs."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from polyhead import modes, validate, watch
from polyhead.inspect.call import Call
from polyhead.inspect.history import History, copy_of
from polyhead.inspect.watching import none_seen, watching
from polyhead.maps import Slots
from polyhead.shape import Shape
from polyhead.strides import unexpanded

_REMEMBERED = 2  # Tensors of earlier calls: a decoder's self- and cross-attention take turns.


class Recording(Sequence[Call]):
    """The calls of attention in the order in which they ran. After one forward pass, one for each layer."""

    def __init__(self, model: nn.Module, values: bool) -> None:
        self._model, self._with_values = model, values
        self._calls: list[Call] = []
        self._histories: dict[str, tuple[History, History]] = {}
        self._copies: dict[int, tuple[Tensor, int | None, Tensor]] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._calls)

    def __getitem__(self, index: Any) -> Any:
        if not self._calls:
            raise none_seen(self._model)
        return self._calls[index]

    @property
    def layers(self) -> dict[str, list[Call]]:
        """Each module's calls, by its name. Under `generate`, a decoder's layer has one for each step."""
        layers: dict[str, list[Call]] = {}
        for call in self:
            layers.setdefault(call.name, []).append(call)
        return layers

    def __repr__(self) -> str:
        return f"Recording({len(self)} calls of {len(self._histories)} layers)"

    def _add(self, name: str, module: nn.Module, arguments: watch.Arguments, out: Tensor) -> Tensor:
        if modes.in_backward():
            return out
        if modes.transformed():
            raise RuntimeError("a model cannot be recorded inside vmap or another torch.func transform")
        q, k, v, program, sinks, q_offset = arguments
        with self._lock:
            if name not in self._histories:
                self._histories[name] = History(), History()
            keys, values = self._histories[name]
            index = keys.append(k, q.shape[2])
            if self._with_values:
                values.append(v, q.shape[2])
            slots = Slots.of(k)
            call = Call(
                name,
                module,
                copy_of(q),
                keys,
                values if self._with_values else None,
                index,
                program._replace(tensors=self._copied(program.tensors)) if program.tensors else program,
                None if sinks is None else copy_of(sinks),
                slots,
                _offsets(q, k, slots, q_offset),
            )
            self._calls.append(call)
        return out

    def _release(self) -> None:
        self._copies.clear()
        for keys, values in self._histories.values():
            keys.release()
            values.release()

    def _copied(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Masks and biases may be overwritten later. One that serves layer after layer is copied once."""
        copies = []
        for x in tensors:
            _, version, copy = self._copies.pop(id(x), (None, None, None))
            if copy is None or version != modes.version(x) or (version is None and not _same(copy, x)):
                copy = copy_of(unexpanded(x)).expand(x.shape)
            self._copies[id(x)] = x, modes.version(x), copy  # Holding x keeps its id from being reused.
            copies.append(copy)
        for old in list(self._copies)[: -len(tensors) - _REMEMBERED]:
            del self._copies[old]
        return copies


def _same(copy: Tensor, x: Tensor) -> bool:
    return torch.equal(unexpanded(copy), unexpanded(x))


def _offsets(q: Tensor, k: Any, slots: Slots, q_offset: Any) -> list[int]:
    batch, heads, queries, _ = q.shape
    if q_offset is None:
        return [end - queries for end in (k.contents.ends if slots.starts else [slots.positions] * batch)]
    given = validate.q_offset(q_offset, Shape(batch, heads, queries, slots.positions))
    return given.reshape(-1).expand(batch).tolist() if isinstance(given, Tensor) else [given] * batch


@contextlib.contextmanager
def record(model: nn.Module, *, values: bool = False) -> Iterator[Recording]:
    """Records every attention call of `model`, and changes neither the model nor its results.

        with record(model) as calls:
            model(**inputs)
        calls[3].weights(rows=-1)  # What each head of layer 3 attends to from the last token.

    It keeps queries and keys, not maps, so memory is linear in length. With `values` it keeps those too.
    """
    recording = Recording(model, values)
    try:
        with watching(model, recording._add):
            yield recording
    finally:
        recording._release()
