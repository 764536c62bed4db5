"""Finds what each attention head of a text model does."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from polyhead import modes
from polyhead.inspect.roles import links, places, repeats, samples, templates, treebank
from polyhead.inspect.roles.result import HeadScore, Roles
from polyhead.inspect.roles.subject import Subject

__all__ = ["HeadScore", "Roles", "head_roles"]


def head_roles(
    model: nn.Module,
    tokenizer: Any,
    *,
    conllu: str | os.PathLike[str] | None = None,
    syntax: bool = True,
    progress: Callable[[Sequence[Any]], Iterable[Any]] = iter,
) -> Roles:
    """Scores every head of self-attention for every role: `{role: [HeadScore, ...]}`, best first.

    `roles.of(layer, head)` gives the roles that a head has, and `roles.holders(role)` the heads that have
    a role. Layers are numbered from 0 by the order of their calls in one forward pass.

    Args:
        conllu: The file on which to score syntax and coreference. By default, the built-in English
            sentences, which are model-labelled.
        syntax: Whether to score those two at all. They take half of the time.
        progress: Wraps the list of batches of sentences, as `tqdm` does.
    """
    if conllu is not None and not syntax:
        raise ValueError("conllu is given, but syntax=False leaves it unused")
    subject, roles = Subject(model, tokenizer), Roles()
    if subject.room < 2 * repeats.FEWEST:
        raise ValueError(f"the model's context of {subject.limit} tokens is too short to find roles in")
    ids = repeats.vocabulary(subject)
    sentences = treebank.read(conllu) if conllu is not None else templates.sentences() if syntax else []
    batches = samples.batches(samples.prepare(subject, sentences))
    if conllu is not None and not batches:
        raise ValueError(f"{conllu} has nothing to score: no HEAD with a DEPREL, and no repeated Entity")
    with modes.evaluating(model), torch.inference_mode(False):
        places.score(subject, roles)
        repeats.score_repeats(subject, roles, ids)
        if subject.predicts_tokens():
            repeats.score_copying(subject, roles, ids)
        source = "model-labelled links" if conllu is None else "links"
        links.score(subject, roles, progress(batches), source)
    return roles
