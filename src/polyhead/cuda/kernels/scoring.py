"""From the products of queries and keys to their final scores, for both passes.

A `site` is (b, h, q, k), shaped to broadcast over the tile. Without a score function the scores stay
unscaled, and the scale joins the change to base 2.
"""

import triton.language as tl

from polyhead.cuda.kernels.language import INF, inline


@inline
def score_unit(call: tl.tuple, spec: tl.constexpr) -> tl.tensor:
    """What turns a difference of scores into one of logits."""
    return tl.full([], 1.0, tl.float32) if spec.scored else call.scale


@inline
def visible(site: tl.tuple, real: tl.tensor, call: tl.tuple, spec: tl.constexpr) -> tl.tensor:
    b, h, q, k = site
    return real & spec.mask(b, h, q, k, call.captured)[0] if spec.masked else real


@inline
def final_scores(
    products: tl.tensor,
    partial: tl.tensor,
    site: tl.tuple,
    real: tl.tensor,
    call: tl.tuple,
    spec: tl.constexpr,
) -> tl.tensor:
    """Scores that the mask hides, or that are not `real` but past an end, are -inf."""
    scores = products
    if spec.scored:
        b, h, q, k = site
        scores = tl.broadcast_to(
            spec.score(b, h, q, k, call.captured, products * call.scale)[0], products.shape
        )
    masked = scores
    if partial:
        masked = tl.where(visible(site, real, call, spec), scores, -INF)
    # This choice compiles to nothing. It shows Triton, which does not look through an `if`, that the product
    # feeds another, so that both get the same layout.
    return tl.where(partial, masked, scores)
