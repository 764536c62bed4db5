"""What an int8 cache does to a language model's perplexity."""

import math
from pathlib import Path
from typing import Annotated

import torch
import typer
from harness import Targets
from rich.progress import track
from transformers import AutoModelForCausalLM, AutoTokenizer

import polyhead as ph


@torch.no_grad()
def main(
    text: Annotated[Path, typer.Argument(exists=True, help="A UTF-8 file, such as WikiText-2's test split.")],
    model_name: Annotated[str, typer.Option("--model")] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    window: Annotated[int, typer.Option(min=2, help="Tokens that are scored together.")] = 2048,
    windows: Annotated[int, typer.Option(min=1, help="How many, from the start of the file.")] = 16,
) -> None:
    """Score a text in bfloat16. Every query, in the prompt too, reads its keys from the cache."""
    ph.hf.register()
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype="bfloat16", attn_implementation="polyhead")
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    ids = tokenizer(text.read_text(encoding="utf-8"), return_tensors="pt", verbose=False).input_ids
    parts = [part for part in ids[:, : window * windows].split(window, dim=1) if part.shape[1] > 1]
    scored, losses = sum(part.shape[1] - 1 for part in parts), {False: 0.0, True: 0.0}
    for part in track(parts, "Scoring", transient=True):
        for int8 in losses:
            loss = model(part, labels=part, past_key_values=ph.hf.Cache(int8=int8)).loss
            losses[int8] += float(loss) * (part.shape[1] - 1) / scored
    plain, narrow = map(math.exp, losses.values())
    targets = Targets()
    print(f"Perplexity over {scored:,} tokens: {plain:.3f} in bfloat16, {narrow:.3f} in int8")
    targets.check("change", abs(narrow / plain - 1) * 100, 1, "%")
    targets.exit()


if __name__ == "__main__":
    typer.run(main)
