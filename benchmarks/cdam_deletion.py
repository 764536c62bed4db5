"""Whether deleting the patches that CDAM ranks highest lowers the class score faster than deleting others."""

from pathlib import Path
from typing import Annotated

import torch
import typer
from harness import Targets

import polyhead as ph
from polyhead.hf import load

_SHARES = torch.tensor([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9])


@torch.no_grad()
def curve(model, pixels: torch.Tensor, target: int, values: torch.Tensor) -> torch.Tensor:
    """The class's logit as ever more of the patches with the highest `values` turn the mean grey."""
    ranks = values.flatten().argsort(descending=True).argsort().view_as(values)
    kept = (ranks >= _SHARES.view(-1, 1, 1, 1) * ranks.numel()).float()
    return model(pixels * torch.nn.functional.interpolate(kept, size=pixels.shape[2:])).logits[:, target]


def main(
    photographs: list[Path],
    name: Annotated[str, typer.Option("--model")] = "google/vit-base-patch16-224",
    orders: Annotated[int, typer.Option(min=1, help="Random orders to average.")] = 3,
) -> None:
    """Delete 10% to 90% of each photograph's patches, and compare the mean falls of its top logit."""
    model, processor = load.for_inspection(name), load.image_processor(name)
    targets = Targets()
    torch.manual_seed(0)
    for path in photographs:
        pixels = processor(ph.inspect.read_image(path), return_tensors="pt").pixel_values
        whole, target = model(pixels).logits[0].detach().max(dim=0)
        values = ph.inspect.patch_grid(ph.inspect.cdam(model, pixels, int(target)))
        ranked = whole - curve(model, pixels, target, values)
        random = (
            whole - sum(curve(model, pixels, target, torch.rand_like(values)) for _ in range(orders)) / orders
        )
        print(f"{path.name}: {model.config.id2label[int(target)]}, logit {whole:.1f}")
        for label, falls in (("CDAM", ranked), ("random", random)):
            print(f"  {label:<7}", *(f"{fall:5.1f}" for fall in falls), f"  mean {falls.mean():.2f}")
        targets.check("  mean fall beyond random's", float((ranked - random).mean()), 0, least=True)
    targets.exit()


if __name__ == "__main__":
    typer.run(main)
