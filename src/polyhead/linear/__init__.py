"""Linear attention and its feature maps."""

from polyhead.linear import autograd  # noqa: F401  It registers the derivatives.
from polyhead.linear.features import RandomFeatures, dpfp, elu_plus_one
from polyhead.linear.functional import linear_attention

__all__ = ["RandomFeatures", "dpfp", "elu_plus_one", "linear_attention"]
