"""What differs in a call of `polyhead.nn.Attention` that spans ranks."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from polyhead import modes, validate
from polyhead.cache.checks import stored_shape
from polyhead.cache.kv_cache import KVCache
from polyhead.cache.places import place
from polyhead.cache.stored import Stored
from polyhead.distributed.cache import Spread, SpreadCache
from polyhead.distributed.decoding import on_spread
from polyhead.distributed.gradients import shared
from polyhead.distributed.options import Options
from polyhead.distributed.ranks import Group, Notes, Ranks
from polyhead.distributed.ring import on_ring
from polyhead.distributed.zigzag import Zigzag
from polyhead.functional import attend_traced
from polyhead.nn.attention import Attention
from polyhead.nn.reach import InProcess
from polyhead.nn.shapes import check_shape


class AcrossRanks(InProcess):
    """The tokens may be spread over a ring, the heads over the layer's mesh and the keys over a cache."""

    def __init__(self, layer: Attention, x: Any, context: Any, cache: KVCache | None, ring: Group) -> None:
        super().__init__(layer.heads, layer.kv_heads, cache)
        self.ring = None if ring is None else Ranks(ring)
        self.sharing = None if layer.mesh is None else Ranks(layer.mesh)
        self.inputs = {"x": x} if context is None else {"x": x, "context": context}
        spread = cache.ranks() if isinstance(cache, SpreadCache) else None
        _check_groups(self.ring, spread, self.sharing)
        if self.sharing is not None:
            self.heads, self.kv_heads = (max(n // self.sharing.size, 1) for n in (self.heads, self.kv_heads))
        self.waiting = [self.sharing]  # The groups whose next agreement is ahead, the nearest last.
        if self.ring is not None:
            with self.together():
                self.layouts = self._layouts(self.ring)
            self.cache, self.filled = None, cast("SpreadCache | None", cache)
        self.waiting.append(spread or self.ring)

    def _layouts(self, ring: Ranks) -> list[Zigzag]:
        """Those of the queries and of the keys."""
        with ring.agreement() as notes:
            if self.cache is not None and (
                not isinstance(self.cache, SpreadCache) or any(self.cache.lengths)
            ):
                raise ValueError(
                    "ring and cache are both given, expected an empty SpreadCache for the prompt to fill; "
                    "later calls give it whole tokens and no ring"
                )
            self._note_inputs(notes, split=1)
            notes.own = [self.inputs.get(name, self.inputs["x"]).shape[1] for name in ("x", "context")]
        return [Zigzag.of(*x) for x in zip(("x", "context"), zip(*notes.all, strict=True), strict=True)]

    def _note_inputs(self, notes: Notes, split: int | None) -> None:
        for name, x in self.inputs.items():
            check_shape(name, x, {"batch": None, "length": None, "dim": None})
            notes.tensor(name, x, split)
            notes.same[f"whether {name} needs a gradient"] = str(torch.is_grad_enabled() and x.requires_grad)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """A rank that fails brings its error to the agreements that the others go on to."""
        try:
            yield
        except Exception:
            with contextlib.ExitStack() as agreements:
                for ranks in filter(None, self.waiting):
                    agreements.enter_context(ranks.agreement())
                raise

    def lengths(self, q: Tensor, k: Any) -> tuple[int, int | None]:
        if self.ring is None:
            return super().lengths(q, k)
        return self.layouts[0].length, self.layouts[1].length

    def positions(self, x: Tensor) -> Tensor:
        if self.ring is None:
            return super().positions(x)
        return self.layouts[0].shard(torch.arange(self.layouts[0].length, device=x.device), 0, self.ring.rank)

    def kept(self, k: Tensor, v: Tensor, lengths: Any) -> tuple[Any, Any]:
        if self.ring is not None and self.filled is not None:
            self.filled.append_shards(k, v, lengths)
            self.waiting[-1] = self.ring
        return super().kept(k, v, lengths)

    def gates(self, head_gates: Tensor) -> Tensor:
        if self.sharing is None:
            return head_gates
        return shared(head_gates, self.sharing).narrow(-1, self.sharing.rank * self.heads, self.heads)

    def applied(self, hook: Callable[..., Any], *heads: Tensor) -> Any:
        """A norm or rotary that sees some of the heads gets only their share of its parameters' gradients."""
        if self.sharing is None or not torch.is_grad_enabled():
            return hook(*heads)
        if isinstance(hook, nn.Module):
            learned = {
                name: shared(x, self.sharing) for name, x in hook.named_parameters() if x.requires_grad
            }
            return torch.func.functional_call(hook, learned, heads) if learned else hook(*heads)
        result = hook(*[x.detach() for x in heads])
        if any(x.requires_grad for x in ([result] if isinstance(result, Tensor) else result)):
            raise TypeError(
                f"{hook!r} has learned tensors, expected it to be a module when heads are sharded"
            )
        return hook(*heads)

    @modes.uncompiled
    def attention(self, q: Tensor, k: Any, v: Any, **given: Any) -> Tensor:
        self.waiting = []
        if self.sharing is None:
            return self._attend(q, k, v, Options(**given))
        with self.sharing.agreement() as notes:  # They have sent each other nothing yet.
            self._note_inputs(notes, split=None)
            return self._attend(q, k, v, Options(**given, sharing=self.sharing, told=notes))

    def _attend(self, q: Tensor, k: Any, v: Any, options: Options) -> Tensor:
        if self.ring is not None:
            return on_ring(self.ring, q, k, v, options)
        if isinstance(k, Spread):
            return on_spread(q, k, v, options)
        q, k, v = map(modes.autocast, (q, k, v))
        if isinstance(k, Stored):
            shape = stored_shape(q, k, v)
            options = options._replace(q_offset=place(k.contents, shape, options.q_offset))
        else:
            q, k, v, shape = validate.inputs(q, k, v)
        return attend_traced(q, k, v, options.traced(q, shape), with_lse=False)[0]


@modes.uncompiled
def across_ranks(layer: Attention, x: Any, context: Any, cache: KVCache | None, ring: Group) -> AcrossRanks:
    return AcrossRanks(layer, x, context, cache, ring)


def _check_groups(ring: Ranks | None, spread: Ranks | None, sharing: Ranks | None) -> None:
    """Ranks that exchange keys must hold the same heads, and a prompt must lie where its cache does."""
    if ring and spread and ring.members != spread.members:
        raise ValueError(
            f"the cache is spread over ranks {spread.members}, expected those of the ring, {ring.members}: "
            "make it with `group=ring`"
        )
    keys = ring or spread
    if keys and sharing and len(set(keys.members) & set(sharing.members)) > 1:
        raise ValueError(
            f"the {'ring' if ring else 'cache'} spans ranks {keys.members} and the heads ranks "
            f"{sharing.members}, expected two different dimensions of a mesh"
        )
