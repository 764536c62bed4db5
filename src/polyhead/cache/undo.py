"""Keeps a failed call from leaving its tokens in a cache."""

import contextlib
import itertools
from collections.abc import Iterator

from polyhead.cache.kv_cache import KVCache


@contextlib.contextmanager
def undone_on_error(**caches: KVCache | None) -> Iterator[None]:
    """If the body raises, rolls back what it appended to these caches, which are named for errors."""
    before = []
    for name, cache in caches.items():
        if cache is not None:
            if not isinstance(cache, KVCache):
                raise TypeError(f"{name} is a {type(cache).__name__}, expected a polyhead.KVCache")
            before.append((cache, cache.lengths))
    try:
        yield
    except BaseException:
        for cache, lengths in before:
            added = [now - then for now, then in itertools.zip_longest(cache.lengths, lengths, fillvalue=0)]
            if not lengths and added:  # The rows are the failed call's too.
                cache.reorder([])
            elif any(added):
                cache.roll_back(added)
        raise
