"""Returns results in the layout that the operators promise, with a copy only if they lie otherwise."""

from torch import Tensor

from polyhead.strides import new_output


def fill(fresh: Tensor, result: Tensor) -> Tensor:
    """Give `fresh`, which nothing else views yet, the values of `result`, which nothing else needs."""
    if all(n == 1 or x == y for n, x, y in zip(fresh.shape, fresh.stride(), result.stride(), strict=True)):
        return fresh.set_(result.untyped_storage(), result.storage_offset(), fresh.shape, fresh.stride())
    return fresh.copy_(result)


def laid_out_like(x: Tensor, gradient: Tensor) -> Tensor:
    return fill(new_output(x, x), gradient)
