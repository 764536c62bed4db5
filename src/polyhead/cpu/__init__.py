"""Fused kernels for the CPU."""

import torch


def refusal(device: torch.device) -> str | None:
    return "the CPU kernels are not built yet"
