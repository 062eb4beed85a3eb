"""The checks of docs/peft.md, on a small random model in a folder."""

from pathlib import Path

import tiny_transformers
import torch
from example_jobs import on, starts_jobs
from safetensors.torch import load_file
from tiny_transformers import ROWS, TOKENS, arguments, assert_near, assert_same_bits, gpt2

import samestep

SLOW_IMPORTS = [*tiny_transformers.SLOW_IMPORTS, "peft"]
ADAPTER = "adapter/adapter_model.safetensors"


def given():
    import peft
    import transformers

    names = {"peft": peft, "transformers": transformers, "samestep": samestep, "torch": torch}
    return {**names, "name": "base"}


def save_base():
    on(1, lambda: gpt2().save_pretrained("base"))


def lora():
    import peft

    base = gpt2()
    torch.manual_seed(1)
    return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=8))


def opened(folder):
    import peft

    return peft.PeftModel.from_pretrained(gpt2(), folder)


@starts_jobs
def in_a_loop(example):
    """With one batch an epoch, its shuffle makes no difference to plain PyTorch's result."""
    import peft

    tokens = TOKENS[:16]

    def script():
        first, wrap = {}, peft.get_peft_model

        def noting(*given):
            model = wrap(*given)
            first.update({key: each.clone() for key, each in model.state_dict().items()})
            return model

        peft.get_peft_model = noting
        example(**given(), tokens=tokens)
        return first

    def compare(first):
        model = lora()
        model.load_state_dict(first)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
        for _ in range(3):
            optimizer.zero_grad()
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
        assert_near(opened("adapter").state_dict(), model.state_dict())

    save_base()
    on(1, compare, on(2, script))


@starts_jobs
def with_trainer(example):
    import peft
    import transformers

    def script():
        example(**given(), args=arguments(2, save_strategy="steps"), train=ROWS)

    def stock():
        transformers.set_seed(0)
        base = transformers.AutoModelForCausalLM.from_pretrained("../base")
        model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=8))
        transformers.Trainer(model, arguments(8), train_dataset=ROWS).train()
        for folder in "../adapter", "../out/checkpoint-8":
            assert_near(opened(folder).state_dict(), model.state_dict())

    save_base()
    on(2, script)
    on(1, stock, folder="stock")
    assert not list(Path("out/checkpoint-8").glob("model*"))


@starts_jobs
def from_a_checkpoint(example):
    import transformers

    def train():
        """It is sharded, and saves its adapter as the page's last section says."""
        with samestep.Run("runs/lora", lanes=2, seed=0) as run:
            model = run.shard(lora())
            optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.1)
            run.track(model=model, optimizer=optimizer)
            for _ in run.range(2):
                run.step(lambda ids: model(input_ids=ids, labels=ids), run.split(TOKENS), optimizer)
            with run.gathered(model):
                if run.is_main:
                    model.save_pretrained("direct/adapter")
            return model(TOKENS).logits.detach()

    def script(logits):
        example(**given())
        merged = transformers.AutoModelForCausalLM.from_pretrained("merged")
        assert_near(merged(TOKENS).logits, logits)
        assert not torch.allclose(gpt2()(TOKENS).logits, logits, atol=1e-2)

    save_base()
    on(1, script, on(2, train))
    assert_same_bits(load_file(ADAPTER), load_file(f"direct/{ADAPTER}"))
