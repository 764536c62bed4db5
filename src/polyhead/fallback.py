"""The warning that a call is not fused."""


class FallbackWarning(UserWarning):
    """A call runs on the reference, which is exact but slow, where a fused kernel was to be expected."""
