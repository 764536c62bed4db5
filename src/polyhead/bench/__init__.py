"""The benchmark behind `polyhead bench`.

A case is a shape, a problem is a case with its tensors, and each peer offers ways to solve a problem.
The runner checks every way against float64, times them in turns and keeps each peer's fastest.
"""
