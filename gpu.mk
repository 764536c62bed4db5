OUT ?= gpu-results

.PHONY: gpu

# Runs from a bare checkout on the machine's own Python, which must have torch and triton.
gpu:
	$(PYTHON) benchmarks/gpu/run.py "$(OUT)"
