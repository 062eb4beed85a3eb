"""Fine-tunes distilgpt2 with LoRA on docstrings from Python's standard library.

It is a stock script for `transformers.Trainer`, but for the two lines that name samestep. It needs
the extra `hf`, and `peft`.
"""

import argparse
import collections
import inspect
import itertools
import math
import os

import peft
import transformers
from transformers.trainer_utils import get_last_checkpoint

import samestep.hf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", default="runs/lora")
parser.add_argument("--steps", default=20, type=int)
parser.add_argument("--tiny", action="store_true", help="a small random model, with no download")
options = parser.parse_args()

transformers.set_seed(0)
if options.tiny:
    tokenizer = transformers.ByT5Tokenizer()
    sizes = {"vocab_size": len(tokenizer), "n_embd": 32, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)
    model = transformers.GPT2LMHeadModel(config)
else:
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_dropout=0.1, fan_in_fan_out=True)
model = peft.get_peft_model(model, lora)

members = (vars(module).values() for module in (math, os, itertools, collections))
texts = sorted({inspect.getdoc(f) for f in itertools.chain(*members) if callable(f)} - {None, ""})
rows = [tokenizer(text, truncation=True, max_length=64) for text in texts]

arguments = transformers.TrainingArguments(
    options.out,
    per_device_train_batch_size=2,
    learning_rate=1e-3,
    max_steps=options.steps,
    logging_steps=5,
    save_steps=10,
    eval_strategy="steps",
    eval_steps=10,
    eval_on_start=True,
)
setup = {
    "train_dataset": [row for index, row in enumerate(rows) if index % 10],
    "eval_dataset": rows[::10],
    "data_collator": transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
}
trainer = samestep.hf.Trainer(model, arguments, lanes=4, **setup)
trainer.train(
    resume_from_checkpoint=os.path.isdir(options.out) and bool(get_last_checkpoint(options.out))
)
