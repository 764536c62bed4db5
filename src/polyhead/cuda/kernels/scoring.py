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
def visible(site: tl.tuple, call: tl.tuple, spec: tl.constexpr) -> tl.tensor:
    b, h, q, k = site
    seen = (q < call.queries) & (k < call.keys)
    if spec.masked:
        seen &= spec.mask(b, h, q, k, call.captured)[0]
    return seen


@inline
def final_scores(
    products: tl.tensor, partial: tl.tensor, site: tl.tuple, call: tl.tuple, spec: tl.constexpr
) -> tl.tensor:
    scores = products
    if spec.scored:
        b, h, q, k = site
        scores = tl.broadcast_to(
            spec.score(b, h, q, k, call.captured, products * call.scale)[0], products.shape
        )
    if partial:
        scores = tl.where(visible(site, call, spec), scores, -INF)
    return scores
