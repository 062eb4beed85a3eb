"""Fine-tunes GPT-2 on a text file, with no process ever holding the model whole.

    samestep run -n 4 examples/sharded_gpt2.py
    samestep export runs/gpt2 -o tuned

It needs the extra `hf`.
"""

import argparse
from pathlib import Path

import huggingface_hub
import torch
import transformers

import samestep

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="openai-community/gpt2", help="a name or a folder")
parser.add_argument("--text", default=argparse.__file__, type=Path)
parser.add_argument("--out", default="runs/gpt2")
parser.add_argument("--steps", default=8, type=int)
parser.add_argument("--whole", action="store_true", help="don't shard; the digest is the same")
options = parser.parse_args()

run = samestep.Run(options.out, lanes=4, save_every=3, keep=1)
folder = options.model
if not Path(folder).is_dir():
    with run.main_first():
        files = ["*.json", "*.txt", "model*.safetensors"]
        folder = huggingface_hub.snapshot_download(
            folder, allow_patterns=files, ignore_patterns="*/*"
        )

if options.whole:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).to(run.device).train()
else:
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float)
    model = run.shard(model, weights=folder)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
tokens = torch.tensor(tokenizer(options.text.read_text(), verbose=False).input_ids)
train = run.loader(tokens.unfold(0, 32, 32), batch_size=4, shuffle=True)
run.track(model=model, optimizer=optimizer, train=train)


def loss(rows):
    return model(rows, labels=rows, use_cache=False).loss


batches = train.forever()
for _ in run.range(options.steps):
    run.log({"loss": run.step(loss, next(batches), optimizer, clip=1.0).loss})

written = model.eval().generate(tokens[None, :8].to(run.device), max_new_tokens=4, do_sample=False)
run.print(repr(tokenizer.decode(written[0])))
run.print("digest:", samestep.digest(model))
