"""Fine-tunes distilgpt2 on docstrings from Python's standard library. It needs `transformers`.

`python examples/finetune_language_model.py` and `samestep run -n 4 ...` give the same weights.
"""

import argparse
import collections
import inspect
import itertools
import math
import os
from pathlib import Path

import torch
import transformers

import samestep

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", default="runs/finetune", type=Path)
parser.add_argument("--steps", default=10, type=int)
parser.add_argument("--tiny", action="store_true", help="a small random model, with no download")
options = parser.parse_args()

run = samestep.Run(options.out, seed=0, lanes=4)
if options.tiny:
    tokenizer = transformers.ByT5Tokenizer()
    sizes = {"vocab_size": len(tokenizer), "n_embd": 32, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)
    model = transformers.GPT2LMHeadModel(config)
else:
    with run.main_first():  # one process downloads, and the others then find the cache
        tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
model.to(run.device).train()
model.activation_checkpointing_enable()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2 if options.tiny else 5e-5)


def collate(texts):
    """Each lane pads to its own longest text."""
    part = tokenizer(texts, padding=True, truncation=True, max_length=64, return_tensors="pt")
    return {**part, "labels": part["input_ids"].masked_fill(part["attention_mask"] == 0, -100)}


members = (vars(module).values() for module in (math, os, itertools, collections))
texts = sorted({inspect.getdoc(f) for f in itertools.chain(*members) if callable(f)} - {None, ""})
test = run.loader(texts[::10], batch_size=16, collate_fn=collate)
del texts[::10]
train = run.loader(texts, batch_size=8, shuffle=True, collate_fn=collate)
run.track(model=model, optimizer=optimizer, train=train)


def loss(part):
    # The model's loss is a mean over tokens, of which each lane has another number.
    tokens = (part["labels"][:, 1:] != -100).sum()
    return {"loss": samestep.Mean(model(**part, use_cache=False).loss, tokens)}


run.log(run.evaluate(loss, test))
batches = train.forever()
for _ in run.range(options.steps):
    run.step(loss, next(batches), optimizer, clip=1.0)
run.log(run.evaluate(loss, test))

if run.is_main:
    model.save_pretrained(options.out / "model")
    tokenizer.save_pretrained(options.out / "model")
run.print(f"digest: {samestep.digest(model)}")
