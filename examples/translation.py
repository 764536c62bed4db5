"""The encoder-decoder of "Attention Is All You Need" learns to translate numbers into words.

python examples/translation.py
"""

import random

import torch
import torch.nn.functional as F
from torch import nn

import polyhead as ph
from polyhead.nn import Attention, FeedForward, TransformerBlock, sinusoidal_positions

ONES = ["", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
TEENS = [
    "ten",
    "eleven",
    "twelve",
    "thirteen",
    "fourteen",
    "fifteen",
    "sixteen",
    "seventeen",
    "eighteen",
    "nineteen",
]
TENS = ["", "", "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
TOKENS = ["<pad>", "<start>", "<end>", *"0123456789", *ONES[1:], *TEENS, *TENS[2:], "hundred"]
PAD, START, END = range(3)


def in_words(number):
    hundreds, tens, ones = map(int, f"{number:03}")
    words = [ONES[hundreds], "hundred"] if hundreds else []
    words += [TEENS[ones]] if tens == 1 else [TENS[tens], ONES[ones]]
    return [word for word in words if word]


def encoded(sentences):
    """A batch of token ids, padded on the right."""
    rows = [torch.tensor([START, *map(TOKENS.index, sentence), END]) for sentence in sentences]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD)


class Translator(nn.Module):
    def __init__(self, dim=64, heads=4, depth=2):
        super().__init__()

        def block(cross_attention=None):
            parts = Attention(dim, heads), FeedForward(dim, 2 * dim, activation=F.relu)
            return TransformerBlock(*parts, cross_attention=cross_attention, norm_first=False)

        self.embedding = nn.Embedding(len(TOKENS), dim)
        self.encoder = nn.ModuleList(block() for _ in range(depth))
        self.decoder = nn.ModuleList(block(Attention(dim, heads, context_dim=dim)) for _ in range(depth))
        self.head = nn.Linear(dim, len(TOKENS))

    def embed(self, tokens, start=0):
        positions = start + torch.arange(tokens.shape[1])
        return self.embedding(tokens) + sinusoidal_positions(positions, self.embedding.embedding_dim)

    def encode(self, source):
        """The arguments that give a decoder block its context."""
        x, lengths = self.embed(source), (source != PAD).sum(dim=1)
        for block in self.encoder:
            x = block(x, lengths=lengths)
        return {"context": x, "context_lengths": lengths}

    def forward(self, source, target):
        x, context = self.embed(target), self.encode(source)
        for block in self.decoder:
            x = block(x, mask=ph.masks.causal(), **context)
        return self.head(x)

    @torch.no_grad()
    def translate(self, numbers, longest=5):
        context, tokens = self.encode(encoded(map(str, numbers))), [torch.full((len(numbers), 1), START)]
        caches = [(ph.KVCache(), ph.KVCache()) for _ in self.decoder]
        for position in range(longest):
            x = self.embed(tokens[-1], position)
            for block, (cache, context_cache) in zip(self.decoder, caches, strict=True):
                x = block(x, cache=cache, context_cache=context_cache, **context)
            context = {}  # The caches hold it from here on.
            tokens.append(self.head(x).argmax(dim=-1))
        rows = [[*row, END] for row in torch.cat(tokens[1:], dim=1).tolist()]
        return [[TOKENS[token] for token in row[: row.index(END)]] for row in rows]


def main(steps=300):
    """Returns the share of unseen numbers that come out wholly right."""
    torch.manual_seed(0)
    chance = random.Random(0)
    numbers = chance.sample(range(1, 1000), 999)
    unseen, seen = numbers[:100], numbers[100:]

    model = Translator()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    for step in range(steps):
        batch = chance.sample(seen, 32)
        source, target = encoded(map(str, batch)), encoded(map(in_words, batch))
        loss = F.cross_entropy(model(source, target[:, :-1]).mT, target[:, 1:], ignore_index=PAD)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step:3}: loss {loss.item():.3f}")

    results = dict(zip(unseen, model.eval().translate(unseen), strict=True))
    for number in unseen[:5]:
        print(number, "->", *results[number])
    right = sum(words == in_words(number) for number, words in results.items()) / len(unseen)
    print(f"{right:.0%} of unseen numbers are right")
    return right


if __name__ == "__main__":
    main()
