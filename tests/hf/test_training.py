"""Training through transformers, step by step against eager attention."""

import pytest
import torch
import transformers
from hf_checks import GROUPED, MIXED, padded_batch, small
from truth import assert_accurate

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("backend")]

GPT2 = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "initializer_range": 0.02}
T5 = {"d_kv": 12, "d_ff": 64, "num_decoder_layers": 2, "dropout_rate": 0.0, "decoder_start_token_id": 0}


def counting_batches(steps):
    """Right-padded rows that count upwards from a random start."""
    for _ in range(steps):
        ids = 3 + (torch.randint(0, 16, (8, 1)) + torch.arange(23)) % 16
        real = torch.arange(23) < torch.randint(9, 24, (8, 1))
        yield {"input_ids": ids, "attention_mask": real.long(), "labels": ids.where(real, -100)}


@pytest.mark.parametrize(
    ("model_type", "kind", "settings"),
    [("gpt2", transformers.AutoModelForCausalLM, GPT2), ("t5", transformers.AutoModelForSeq2SeqLM, T5)],
    ids=["gpt2", "t5"],
)
def test_loss_curve_follows_eager(model_type, kind, settings):
    batches = list(counting_batches(100))

    def train(model):
        optimizer, losses = torch.optim.SGD(model.train().parameters(), lr=0.02), []
        for batch in batches:
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        return torch.stack(losses)

    ours, exact, eager = small(model_type, kind, **settings).results(train)
    assert ours[-1] < ours[0] / 2, "the model did not learn, so the curves say little"
    assert_accurate(ours, exact, eager, gradient=True, what="loss curve")


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")  # transformers 5.17 has no other name.
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradients_with_checkpointing_windows_and_sinks(reentrant):
    inputs = padded_batch("right")
    labels = inputs["input_ids"].where(inputs["attention_mask"] == 1, -100)
    trio = small("granite_swa", **MIXED)
    trio.ours.gradient_checkpointing_enable({"use_reentrant": reentrant})

    def gradients(model):
        model.train()(**inputs, labels=labels).loss.backward()
        return torch.cat([x.grad.flatten() for name, x in model.named_parameters() if "self_attn" in name])

    assert_accurate(*trio.results(gradients), gradient=True)


def test_dropout_applies_in_training_and_obeys_the_seed():
    model, inputs = small("llama", **GROUPED, attention_dropout=0.5).ours, padded_batch()

    def logits(seed):
        torch.manual_seed(seed)
        return model(**inputs).logits

    assert torch.equal(logits(1), logits(2))
    model.train()
    assert torch.equal(logits(1), logits(1))
    assert not torch.equal(logits(1), logits(2))
