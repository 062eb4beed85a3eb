"""The checks of docs/sharding.md."""

import tiny_transformers
import torch
from example_jobs import on, starts_jobs
from tiny_transformers import TOKENS, assert_near, assert_same_bits, gpt2

import samestep

SLOW_IMPORTS = tiny_transformers.SLOW_IMPORTS


@starts_jobs
def a_whole_script(example):
    """Against the same script with a `shard` that only gives the model the same first values."""

    def script():
        first, shard = {}, samestep.Run.shard

        def noting(run, model):
            first.update(shard(run, model).state_dict())
            return model

        samestep.Run.shard = noting
        return first, example()["model"].state_dict()

    def unsharded(first):
        def fill(run, model):
            model.to_empty(device="cpu").load_state_dict(first)
            return model

        samestep.Run.shard = fill
        return example()["model"].state_dict()

    first, last = on(3, script)
    assert_same_bits(last, on(1, unsharded, first, folder="unsharded"))
    assert not any(torch.equal(first[key], last[key]) for key in first)


def pretrained(example):
    import transformers

    run, whole = samestep.Run(lanes=2), gpt2().eval()
    with run.main_first():
        if run.is_main:
            whole.save_pretrained("base")
    model = example(run=run, torch=torch, transformers=transformers, folder="base")["model"]
    assert samestep.digest(model) == samestep.digest(whole)
    assert_near(model.eval()(TOKENS).logits, whole(TOKENS).logits)


def gathering(example):
    import transformers

    run = samestep.Run(lanes=2)
    example(run=run, model=run.shard(gpt2()))
    if run.is_main:
        saved = transformers.AutoModelForCausalLM.from_pretrained("tuned")
        assert_same_bits(saved.state_dict(), gpt2().state_dict())
