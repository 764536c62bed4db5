"""Layers built on `polyhead.attention`."""

from polyhead.nn.attention import Attention
from polyhead.nn.block import TransformerBlock
from polyhead.nn.feed_forward import FeedForward
from polyhead.nn.multihead import MultiheadAttention, swap
from polyhead.nn.positions import RotaryEmbedding, sinusoidal_positions

__all__ = [
    "Attention",
    "FeedForward",
    "MultiheadAttention",
    "RotaryEmbedding",
    "TransformerBlock",
    "sinusoidal_positions",
    "swap",
]
