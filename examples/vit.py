"""A vision transformer learns to tell shapes apart, wherever they lie in a noisy picture.

python examples/vit.py
"""

import torch
import torch.nn.functional as F
from torch import nn

from polyhead.nn import Attention, TransformerBlock

SIDE = 16
SHAPES = ("square", "diamond", "plus", "cross")


def pictures(count):
    """Fresh (count, 1, SIDE, SIDE) pictures, and the index of the shape in each."""
    labels, radius = torch.randint(len(SHAPES), (count,)), torch.randint(3, 6, (count, 1, 1))
    row, column = torch.randint(5, SIDE - 5, (2, count, 1, 1))
    y, x = (torch.arange(SIDE)[:, None] - row).abs(), (torch.arange(SIDE) - column).abs()
    reach = torch.maximum(x, y)
    drawn = (
        torch.stack([reach == radius, x + y == radius, x * y == 0, x == y], dim=1)
        & (reach <= radius)[:, None]
    )
    return drawn[torch.arange(count), labels, None] + 0.1 * torch.randn(count, 1, SIDE, SIDE), labels


class ViT(nn.Module):
    def __init__(self, patch=4, dim=48, heads=4, depth=2):
        super().__init__()
        self.patches = nn.Conv2d(1, dim, patch, stride=patch)
        self.class_token = nn.Parameter(torch.zeros(1, 1, dim))
        self.positions = nn.Parameter(0.02 * torch.randn(1 + (SIDE // patch) ** 2, dim))
        self.blocks = nn.Sequential(*[TransformerBlock(Attention(dim, heads)) for _ in range(depth)])
        self.head = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, len(SHAPES)))

    def forward(self, images):
        x = self.patches(images).flatten(2).mT
        x = torch.cat([self.class_token.expand(len(x), -1, -1), x], dim=1) + self.positions
        return self.head(self.blocks(x)[:, 0])


def main(steps=300):
    """Returns the share of fresh pictures that it names rightly."""
    torch.manual_seed(0)
    model = ViT()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    for step in range(steps):
        images, labels = pictures(32)
        loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step:3}: loss {loss.item():.3f}")

    images, labels = pictures(500)
    with torch.no_grad():
        right = (model.eval()(images).argmax(dim=-1) == labels).float().mean().item()
    print(f"{right:.0%} of fresh pictures are named rightly; guessing gets {1 / len(SHAPES):.0%}")
    return right


if __name__ == "__main__":
    main()
