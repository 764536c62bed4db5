"""A character GPT, with grouped heads and rotary positions, learns a small language and samples with a cache.

    python examples/char_gpt.py

Each sentence ends with the animal that it began with, so the model has to look back to finish one.
"""

import random

import torch
import torch.nn.functional as F
from torch import nn

import polyhead as ph
from polyhead.nn import Attention, RotaryEmbedding, TransformerBlock

SENTENCES = [
    f"the {animal} {verb} {thing}, good {animal}.\n"
    for animal in ("cat", "dog", "owl", "hare", "mouse", "badger")
    for verb in ("finds", "wants", "hides")
    for thing in ("a nut", "an egg", "jam")
]
ALPHABET = sorted(set("".join(SENTENCES)))


def encoded(text):
    return torch.tensor([ALPHABET.index(character) for character in text])


class GPT(nn.Module):
    def __init__(self, dim=64, heads=4, kv_heads=2, depth=2):
        super().__init__()
        rotary = RotaryEmbedding(dim // heads)
        self.embedding = nn.Embedding(len(ALPHABET), dim)
        self.blocks = nn.ModuleList(
            TransformerBlock(Attention(dim, heads, kv_heads, rotary=rotary)) for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, len(ALPHABET)))

    def forward(self, tokens, caches=None):
        x = self.embedding(tokens)
        for block, cache in zip(self.blocks, caches or [None] * len(self.blocks), strict=True):
            x = block(x, mask=ph.masks.causal(), cache=cache)
        return self.head(x)

    @torch.no_grad()
    def sample(self, prompt, count, length, temperature=0.7):
        """`count` continuations of `prompt`. After it, each step runs the model on one character a row."""
        caches, tokens = [ph.KVCache() for _ in self.blocks], [encoded(prompt).expand(count, -1)]
        for _ in range(length):
            logits = self(tokens[-1], caches)[:, -1]
            tokens.append(torch.multinomial((logits / temperature).softmax(dim=-1), 1))
        return ["".join(ALPHABET[token] for token in row) for row in torch.cat(tokens, dim=1).tolist()]


def main(steps=250, length=40):
    """Returns the share of sampled sentences that are in the language."""
    torch.manual_seed(0)
    chance, model = random.Random(0), GPT()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for step in range(steps):
        batch = torch.stack(
            [encoded("".join(chance.choices(SENTENCES, k=2))[: length + 1]) for _ in range(16)]
        )
        loss = F.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step:3}: loss {loss.item():.3f}")

    samples = [text.splitlines(keepends=True)[0] for text in model.eval().sample("the ", 100, length)]
    print(*samples[:5], sep="", end="")
    right = sum(sentence in SENTENCES for sentence in samples) / len(samples)
    print(f"{right:.0%} of sampled sentences are in the language")
    return right


if __name__ == "__main__":
    main()
