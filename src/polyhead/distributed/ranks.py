"""The processes of a call, and the few ways in which they talk."""

import builtins
import contextlib
import json
import weakref
import zlib
from collections.abc import Iterator
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from polyhead.cache.pool import CacheFullError
from polyhead.fallback import FallbackWarning

Group: TypeAlias = "dist.ProcessGroup | DeviceMesh | None"

_ROOM, _ROOM_PER_RANK = 1024, 48  # Bytes for a rank's notes. They hold up to four positions for each rank.
_ERRORS = {
    x.__name__: x
    for x in (*vars(builtins).values(), CacheFullError, FallbackWarning)
    if isinstance(x, type) and issubclass(x, Exception) and not issubclass(x, UnicodeError)
}
_MET: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()  # Each group's device types.


class Notes:
    """What a rank tells the others. Afterwards `all` holds every rank's `own`."""

    def __init__(self) -> None:
        self.same: dict[str, str] = {}  # What must be alike on all ranks, by its name in an error.
        self.own: Any = None
        self.all: list[Any] = []

    def tensor(self, name: str, x: Any, split: int | None = None) -> None:
        """Notes that `x` is alike on all ranks, but for its size along `split`."""
        sizes = ["*" if dim == split else str(size) for dim, size in enumerate(x.shape)]
        self.same[f"the shape of {name}"] = f"({', '.join(sizes)})"
        self.same[f"the dtype and device of {name}"] = f"{x.dtype} on {x.device.type}"

    def digest(self, name: str, value: Any) -> None:
        """Notes that a value, which may be too long to send, is alike on all ranks."""
        text = repr(value)
        self.same[name] = (
            text if len(text) < 100 else f"{text[:80]}... (checksum {zlib.crc32(text.encode()):x})"
        )


class Transfer:
    """A message on its way out and one on its way in."""

    def __init__(self, works: list[Any], sent: list[Tensor], received: list[Tensor]) -> None:
        self._works, self._sent, self._received = works, sent, received

    def wait(self) -> list[Tensor]:
        for work in self._works:
            work.wait()
        return self._received


class Ranks:
    """A process group. Without torch.distributed's default group, a process is its own only rank."""

    def __init__(self, group: Group) -> None:
        if isinstance(group, DeviceMesh):
            if group.ndim != 1:
                raise ValueError(f"the mesh has {group.ndim} dimensions, expected one, such as mesh['ring']")
            group = group.get_group()
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"the group is {group!r}, expected a mesh or process group that has this rank")
        alone = group is None and not dist.is_initialized()
        self.group = group
        self.rank, self.size = (0, 1) if alone else (dist.get_rank(group), dist.get_world_size(group))
        self._group: Any = dist.group.WORLD if group is None else group

    @property
    def members(self) -> list[int]:
        """Their ranks among all processes."""
        return [0] if self._group is None else dist.get_process_group_ranks(self._group)

    def stacked(self, x: Tensor) -> Tensor:
        """Every rank's `x`, along a new first dimension."""
        if self.size == 1 or not x.numel():
            return x.expand(self.size, *x.shape)
        own = x.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
        every = own.new_empty(self.size, len(own))
        dist.all_gather(list(every), own, self.group)
        return every.view(x.dtype).view(self.size, *x.shape)

    def summed(self, x: Tensor) -> Tensor:
        """The sum of every rank's `x`, taken in float32 at least."""
        wide = torch.promote_types(x.dtype, torch.float32)
        total = x.to(wide, copy=True, memory_format=torch.contiguous_format)
        if self.size > 1:
            dist.all_reduce(total, group=self.group)
        return total.to(x.dtype)

    def broadcast(self, x: Tensor, source: int) -> None:
        if self.size > 1:
            dist.broadcast(x, group=self.group, group_src=source)

    def swap(self, sent: list[Tensor], target: int, received: list[Tensor], source: int) -> Transfer:
        """Starts to send and to receive. All ranks call it, and both sides leave out empty tensors."""
        if sent[0].device.type not in (met := _MET.setdefault(self._group, set())):
            # NCCL needs every rank in a group's first call, also those that have no message.
            self.summed(sent[0].new_zeros(1))
            met.add(sent[0].device.type)
        sent = [x.resolve_neg().contiguous() for x in sent]
        sides: Any = (dist.isend, sent, target), (dist.irecv, received, source)
        wanted = [
            dist.P2POp(op, x, group=self.group, group_peer=peer)
            for op, tensors, peer in sides
            for x in tensors
            if x.numel()
        ]
        return Transfer(dist.batch_isend_irecv(wanted) if wanted else [], sent, received)

    @contextlib.contextmanager
    def agreement(self) -> Iterator[Notes]:
        """If the body raises on any rank, or the ranks' notes disagree, all raise the same error.

        Ranks that went on with different shapes would wait for each other, or read each other's bytes amiss.
        All agreements are of one size, so a rank's error reaches whichever one the others are in.
        """
        notes = Notes()
        if self.size == 1:
            yield notes
            notes.all = [notes.own]
            return
        cause = None
        try:
            yield notes
            text = json.dumps([None, notes.same, notes.own], separators=(",", ":")).encode()
            if len(text) > self._room:
                raise ValueError(f"the arguments take {len(text)} bytes to describe, more than {self._room}")
        except Exception as error:
            heard_by = getattr(error, "heard_by", None)
            if heard_by == self.members:
                raise
            kind = next(x.__name__ for x in type(error).__mro__ if _ERRORS.get(x.__name__) is x)
            cause, message = error, str(error) if heard_by else f"on rank {self.rank}: {error}"
            while len(text := json.dumps([[kind, message], {}, None]).encode()) > self._room:
                message = message[: len(message) // 2] + "..."
        errors, same, notes.all = map(list, zip(*map(json.loads, self._texts(text)), strict=True))
        for kind, message in filter(None, errors):
            raise self._heard(_ERRORS[kind](message)) from cause
        for rank, facts in enumerate(same):
            for name in same[0] | facts:
                if same[0].get(name) != facts.get(name):
                    found = f"{same[0].get(name)} on rank 0, {facts.get(name)} on rank {rank}"
                    raise self._heard(ValueError(f"the ranks disagree on {name}: {found}"))

    def _heard(self, error: Any) -> Exception:
        """Marks an error that all these ranks raise, so that no outer agreement tells them again."""
        error.heard_by = self.members
        return error

    @property
    def _room(self) -> int:
        return _ROOM + _ROOM_PER_RANK * self.size

    def _texts(self, text: bytes) -> list[bytearray]:
        """Every rank's text, in one collective of a fixed size. It goes by the CPU if the group can."""
        device = "cpu" if "cpu:" in dist.get_backend_config(self.group) else None
        own = torch.frombuffer(bytearray(text.ljust(self._room)), dtype=torch.uint8)
        every = bytearray(self._room * self.size)
        stacked = self.stacked(own.to(device or torch.accelerator.current_accelerator()))
        torch.frombuffer(every, dtype=torch.uint8).copy_(stacked.view(-1))
        return [every[start : start + self._room] for start in range(0, len(every), self._room)]
