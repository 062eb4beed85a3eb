"""The checks of docs/trainer.md. 8 lanes of 2 samples should train as one device with 16 does."""

import os
import signal

import tiny_transformers
import torch
from example_jobs import on, starts_jobs
from processes import Job
from safetensors.torch import load_file
from tiny_transformers import ROWS, TOKENS, arguments, assert_near, assert_same_bits, gpt2, trained

import samestep

SLOW_IMPORTS = [*tiny_transformers.SLOW_IMPORTS, "trl.trainer.sft_trainer", "peft"]


def ours(dropout=0.0, **options):
    return samestep.hf.Trainer(gpt2(dropout), arguments(2), train_dataset=ROWS, lanes=8, **options)


@starts_jobs
def the_swap(example):
    import transformers

    def script():
        return example(model=gpt2(), args=arguments(2), train=ROWS, test=ROWS)["model"].state_dict()

    def stock():
        return trained(transformers.Trainer(gpt2(), arguments(16), train_dataset=ROWS))

    assert_near(on(3, script), on(1, stock))


@starts_jobs
def a_subclass(example):
    import datasets
    import tokenizers
    import transformers
    import trl

    def given(size):
        words = tokenizers.models.WordLevel({str(n): n for n in range(40)}, "0")
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="1"
        )
        rows = [row["labels"][row["labels"] > 0].tolist() for row in ROWS]
        args = arguments(size, trl.SFTConfig, bf16=False)
        return gpt2(), args, datasets.Dataset.from_dict({"input_ids": rows}), tokenizer

    def script():
        names = dict(zip(["model", "args", "train", "tokenizer"], given(2), strict=True))
        return trained(example(samestep=samestep, trl=trl, **names)["trainer"])

    def stock():
        model, args, train, tokenizer = given(16)
        return trained(trl.SFTTrainer(model, args, train_dataset=train, processing_class=tokenizer))

    assert_near(on(2, script), on(1, stock))


@starts_jobs
def resuming(example):
    import transformers

    class Stop(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            os.kill(os.getpid(), signal.SIGTERM)

    def resumed():
        trainer, steps = ours(0.2), []
        trainer.model.register_forward_hook(lambda *_: steps.append(trainer.state.global_step))
        example(trainer=trainer)
        assert steps[0] == 1
        return trainer.model.state_dict()

    stopped = Job(2, lambda: ours(0.2, callbacks=[Stop()]).train()).wait()
    assert [each.status for each in stopped] == [75, 75], stopped[0].output
    assert_same_bits(on(1, resumed), on(1, lambda: trained(ours(0.2)), folder="unbroken"))


@starts_jobs
def sharded(example):
    from samestep.parallel.sharded.shards import shards_of

    def script():
        found = example(samestep=samestep, model=gpt2(0.2), args=arguments(2), train=ROWS)
        assert shards_of(found["model"])
        return trained(found["trainer"])

    assert_same_bits(on(2, script), on(1, lambda: trained(ours(0.2))))


@starts_jobs
def arguments_for_lanes(example):
    import trl

    def script():
        args = example(samestep=samestep, trl=trl, others={"use_cpu": True, "bf16": False})["args"]
        return args.generation_batch_size, args.world_size

    assert on(1, script) == (8, 1)


def lora():
    import peft

    base = gpt2()
    torch.manual_seed(1)
    return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=8))


@starts_jobs
def an_adapter(example):
    """A sharded plain loop trains it, as plain PyTorch does on the whole batch."""
    import peft

    def optimizer_of(model):
        return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3)

    def train():
        with samestep.Run("runs/lora", lanes=2, seed=0) as run:
            model = run.shard(lora())
            run.track(model=model, optimizer=(optimizer := optimizer_of(model)))
            for _ in run.range(3):
                run.step(lambda ids: model(input_ids=ids, labels=ids), run.split(TOKENS), optimizer)
            with run.gathered(model):
                if run.is_main:
                    model.save_pretrained("direct")

    def script():
        example(samestep=samestep, model=lora())
        optimizer = optimizer_of(plain := lora())
        for _ in range(3):
            optimizer.zero_grad()
            plain(input_ids=TOKENS, labels=TOKENS).loss.backward()
            optimizer.step()
        opened = peft.PeftModel.from_pretrained(gpt2(), "adapter")
        assert_near(opened.state_dict(), plain.state_dict())

    on(2, train)
    on(1, script)
    saved, direct = (
        load_file(f"{each}/adapter_model.safetensors") for each in ("adapter", "direct")
    )
    assert_same_bits(saved, direct)
