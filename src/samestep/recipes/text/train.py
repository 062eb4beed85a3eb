"""The text recipe's training loop."""

import argparse
import math
import os
import resource
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import samestep
from samestep.recipes import outputs
from samestep.recipes.terminal import harmless
from samestep.recipes.text import corpus, flags, models

_FIXED_FLAGS = ("model", "memory", "layers", "width", "layer_drop", "lr", "warmup", "clip")
_SLOW_TO_SCORE = 2_000_000


def main(options: argparse.Namespace) -> None:
    if options.width % models.HEAD_WIDTH:
        raise samestep.SamestepError(f"--width must be a multiple of {models.HEAD_WIDTH}.")
    if options.eval_bytes == 1:
        raise samestep.SamestepError("--eval-bytes must be at least 2: an input and a target.")
    # `log_training` writes the rows, since they hold more than the loss.
    with outputs.open_run(options, default_lanes=4, resume=options.resume, log_every=None) as run:
        with run.main_first():
            text = corpus.load(options.data, Path(options.out))
        train(run, text, options)


def figures(split: str, loss: float, error: float) -> dict[str, float]:
    return {f"{split}/loss": loss, f"{split}/bpb": loss / math.log(2), f"{split}/error": error}


def introduce(run: samestep.Run, text: corpus.Corpus, options: argparse.Namespace) -> None:
    sizes = f"{len(text.train):,} training, {len(text.valid):,} validation and {len(text.test):,}"
    run.print(f"data: {printable(os.fsencode(text.name))}, {sizes} test bytes")
    if text.compression:
        run.print(f"note: this looks like a {text.compression} file. Unpack it to learn its text.")
    if len(text.valid) > _SLOW_TO_SCORE and not options.eval_bytes:
        run.print("note: each evaluation scores a whole text; --eval-bytes 1000000 is quicker.")


def train(run: samestep.Run, text: corpus.Corpus, options: argparse.Namespace) -> None:
    build = models.LSTM if options.model == "lstm" else models.Transformer
    model = build(options.width, options.layers, options.memory)
    model = run.shard(model) if options.shard else model.to(run.device)
    optimizer = torch.optim.AdamW(model.parameters(), options.lr, betas=(0.9, 0.98))
    # The rate doesn't depend on --steps, so a longer run extends a shorter one exactly.
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min((step + 1) / options.warmup, (options.warmup / (step + 1)) ** 0.5),
    )
    blocks = run.stream(text.train, options.batch_size, options.block)
    valid, test = (
        run.stream(each[: options.eval_bytes], options.test_batch_size, options.block)
        for each in (text.valid, text.test)
    )
    outputs.keep_flags(run, options, *_FIXED_FLAGS)
    run.track(model=model, optimizer=optimizer, schedule=schedule, train=blocks)
    memory = run.carry("memory")
    introduce(run, text, options)
    outputs.introduce(run, options, options.model, model)
    dropped: list[int] = []

    def loss(part: tuple[torch.Tensor, torch.Tensor]) -> dict[str, Any]:
        inputs, targets = part
        logits, memory.value = model(inputs, memory.value, dropped if model.training else ())
        scored = targets >= 0
        mean = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
        return {
            "loss": samestep.Mean(mean, scored.sum()),
            "error": (logits.argmax(-1) != targets)[scored],
            "tokens": samestep.Sum(scored),
        }

    def evaluate(split: str, stream: samestep.Loader) -> dict[str, float]:
        scores = run.evaluate(loss, stream)
        return figures(split, scores["loss"], scores["error"])

    steps = options.steps or (options.epochs * len(blocks) if options.epochs else flags.STEPS)
    run.set_progress(unit="tokens")
    batches = blocks.forever()
    for _ in run.range(steps):
        # Drawn outside `fn`, so that all lanes skip the same layers.
        dropped[:] = [i for i in range(options.layers) if torch.rand(()) < options.layer_drop]
        result = run.step(loss, next(batches), optimizer, clip=options.clip or None)
        schedule.step()
        log_training(run, result, options.log_every)
        if run.steps % options.eval_every == 0:
            run.log(evaluate("valid", valid))

    last = evaluate("valid", valid) if run.steps % options.eval_every else {}
    last |= evaluate("test", test)
    run.log(last)
    report_memory(run)
    outputs.save_weights(run, model, Path(options.out))
    run.print(f"test: {last['test/bpb']:.3f} bits per byte")
    if run.is_main or options.shard:  # all processes run a sharded model
        prompt = bytes(text.test[: options.block])
        run.print("sample:", printable(prompt + sample(model, prompt, run.device)), sep="\n")


def log_training(run: samestep.Run, result: samestep.Result, every: int) -> None:
    """The means since the last row. They wait in `run.state`, so a resume gives the same row."""
    window = run.state.setdefault("since the last row", [])
    window.append([result.loss, result.metrics["error"]])
    if run.steps % every == 0:
        run.log(figures("train", *torch.tensor(window).double().mean(0).tolist()))
        window.clear()


def report_memory(run: samestep.Run) -> None:
    if run.device.type == "cuda":
        kind, peak = "GPU memory", torch.cuda.max_memory_allocated(run.device)
    else:
        unit = 1 if sys.platform == "darwin" else 1024
        kind, peak = "memory", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    mean, most = (run.reduce(peak / 2**20, op) for op in ("mean", "max"))
    run.print(f"peak {kind} of a process: mean {mean:,.0f} MB, maximum {most:,.0f} MB")


@torch.no_grad()
def sample(model: torch.nn.Module, prompt: bytes, device: torch.device, count: int = 240) -> bytes:
    written, unread, past = [], list(prompt), None
    for _ in range(count):
        logits, past = model(torch.tensor([unread], device=device), past)
        written.append(int(torch.multinomial((logits[0, -1] / 0.7).softmax(-1), 1)))
        # A model without memory has to read its last block again.
        unread = written[-1:] if past else [*unread[1:], written[-1]]
    return bytes(written)


def printable(data: bytes) -> str:
    """Any bytes as text that can't steer a terminal."""
    safe = harmless(data.decode(errors="backslashreplace"))
    encoding = sys.stdout.encoding or "ascii"
    return safe.encode(encoding, "backslashreplace").decode(encoding)
