"""From a converted folder to an uptrained one."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator  # type: ignore[import-untyped]

from polyhead import validate
from polyhead.convert import defaults, families, report, source
from polyhead.convert.checkpoint import Checkpoint, digest
from polyhead.convert.distillation import Runner, Student
from polyhead.convert.folder import Output
from polyhead.convert.mixture import Mixture
from polyhead.convert.progress import Progress, silent
from polyhead.convert.stack import Stack
from polyhead.convert.text import File, checked, paths, window_for
from polyhead.convert.training import Budget, Training

_SHARED_SETTINGS = ("vocab_size", "hidden_size", "num_hidden_layers", "max_position_embeddings")


def uptrain(
    model: File,
    teacher: File,
    output: File | None = None,
    *,
    minutes: float | None = None,
    tokens: int | None = None,
    text: File | Sequence[File] = (),
    text_share: float | None = None,
    eval_text: File | Sequence[File] = (),
    window: int | None = None,
    batch: int = defaults.BATCH,
    rate: float = defaults.RATE,
    checkpoint_seconds: float = defaults.CHECKPOINT_SECONDS,
    overwrite: bool = False,
    progress: Progress = silent,
    watch: Callable[[int, Callable[[], Any]], None] | None = None,
) -> report.Report | None:
    """Distils `teacher` into the attention of the converted `model`, and writes the folder `output`.

    After a kill, the same call goes on from its last checkpoint. Under `accelerate launch`, only the main
    process gets the report.

    Args:
        output: By default the name of `model` with "-uptrained".
        minutes: The time to train for: 30 if there is no budget in `tokens` either.
        text: UTF-8 files. They give `text_share` of the windows, by default a quarter, until they have been
            read three times. The teacher samples the rest. A share of 1 reads them alone, again and again.
        eval_text: Files to measure on. By default a part of the training text is held out.
        batch: Windows in a step, for each process.
        rate: The largest step, as a share of a matrix's root mean square.
        watch: Called after each step, off the clock, with the tokens so far and a maker of the model so far.
    """
    name, teacher_name, files, eval_files = str(model), str(teacher), paths(text), paths(eval_text)
    budget, share = _budget(minutes, tokens), _share(text_share, files)
    validate.positive("batch", batch)
    _check_positive(rate=rate, checkpoint_seconds=checkpoint_seconds)
    window = window_for(_matching_config(name, teacher_name), window)
    folder = Output(output or defaults.uptrained(name), [name, teacher_name, *files, *eval_files], overwrite)
    accelerator = Accelerator()
    main = accelerator.is_main_process
    progress = progress if main else silent
    with folder if main else contextlib.nullcontext():
        progress("Loading", 0)
        tokenizer = source.tokenizer_of(name)
        settings, terms = source.old_settings(name), source.terms_of(name)
        if tokenizer.get_vocab() != source.tokenizer_of(teacher_name).get_vocab():
            raise ValueError(f"the teacher {teacher_name} has another tokenizer than {name}")
        texts = source.Texts(tokenizer, files, eval_files, window, None)
        converted, original = (source.model_of(x, accelerator.device) for x in (name, teacher_name))
        _check_descent(converted, original)
        for ids in texts.training:
            checked(ids, converted.config)
        student, guide = Student(Stack(converted)), Runner(Stack(original))
        rank, ranks = accelerator.process_index, accelerator.num_processes
        data = Mixture(texts.training[rank::ranks] or texts.training, share, guide, tokenizer, window, rank)
        training = Training(accelerator, student, guide, data)
        job = {
            "model": digest(converted.parameters()),
            "teacher": digest(original.parameters()),
            "text": [digest(texts.training), share],
            "batch or window": [ranks, batch, window],
        }
        checkpoint = Checkpoint(folder, job, student, training.optimizer)
        position, saved = checkpoint.restore(), time.monotonic()
        if main:
            folder.check_room(
                checkpoint.nbytes * (not position.steps)
                + max(checkpoint.nbytes, converted.get_memory_footprint())
            )
        stage = f"Uptraining on from {position.tokens:,} tokens" if position.steps else "Uptraining"
        progress(stage, budget.spent(position))
        for _ in training.run(position, budget, rate, batch):
            spent = budget.spent(position)
            if main and (spent == 1 or time.monotonic() - saved >= checkpoint_seconds):
                checkpoint.save(position)
                saved = time.monotonic()
            progress(stage, spent)
            if main and watch is not None:
                watch(position.tokens, student.model)
        if not main:
            return None
        uptrained = student.model()
        del student, guide, data, training, checkpoint
        accelerator.free_memory()
        texts.calibration(original, 0, progress)  # For text to measure on, if there is none yet.
        models = {"original": original, "converted": converted, "uptrained": uptrained}
        found = report.compare(models, texts.held_out, window, progress)
        found.trained_tokens, found.trained_seconds = position.tokens, position.seconds
        progress("Saving", 0)
        record = {"source": name, "teacher": teacher_name, **dataclasses.asdict(found)}
        folder.publish(uptrained, tokenizer, settings, terms, record)
        folder.checkpoint.unlink(missing_ok=True)
    return found


def _check_positive(**numbers: float | None) -> None:
    for name, value in numbers.items():
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} is {value}, expected a positive number")


def _budget(minutes: float | None, tokens: int | None) -> Budget:
    _check_positive(minutes=minutes, tokens=tokens)
    return Budget(60 * (minutes or (math.inf if tokens else defaults.MINUTES)), tokens or math.inf)


def _share(share: float | None, files: Sequence[Path]) -> float:
    if share is not None and not files:
        raise ValueError("text_share is given, expected text files with it")
    if share is not None and not 0 < share <= 1:
        raise ValueError(f"text_share is {share}, expected more than 0 and at most 1")
    return share or defaults.TEXT_SHARE


def _matching_config(name: str, teacher: str) -> Any:
    config, other = source.config_of(name), source.config_of(teacher)
    for setting in _SHARED_SETTINGS:
        if (theirs := getattr(other, setting)) != (ours := getattr(config, setting)):
            raise ValueError(
                f"the teacher has {setting} {theirs} and {name} has {ours}: "
                "expected the model that it was converted from"
            )
    if (theirs := families.kv_heads_of(other)) < (ours := families.kv_heads_of(config)):
        raise ValueError(f"the teacher has {theirs} K/V heads and {name} has {ours}: are they swapped?")
    return config


def _check_descent(converted: Any, teacher: Any) -> None:
    """Conversion and uptraining change nothing outside attention."""
    attention, theirs = families.family_of(converted.config).attention, teacher.state_dict()
    for key, x in converted.named_parameters():
        if attention not in key.split(".") and not (key in theirs and torch.equal(x, theirs[key].to(x))):
            raise ValueError(f"the teacher has another {key}: expected the model that was converted")
