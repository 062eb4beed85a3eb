"""A small random GPT-2 and its data, for the pages that use transformers."""

import torch

SLOW_IMPORTS = ["transformers.models.gpt2.modeling_gpt2", "samestep.hf"]
_GENERATOR = torch.Generator().manual_seed(0)
TOKENS = torch.randint(2, 40, (32, 8), generator=_GENERATOR)
# The rows differ in length, so that a mean over tokens isn't one over samples.
_MASK = (torch.arange(8) < 3 + torch.arange(32)[:, None] % 6).long()
ROWS = [
    {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask > 0, -100)}
    for ids, mask in zip(TOKENS, _MASK, strict=True)
]


def gpt2(dropout=0.0):
    import transformers

    transformers.set_seed(0)
    sizes = {"vocab_size": 40, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
    rates = dict.fromkeys(["resid_pdrop", "attn_pdrop", "embd_pdrop"], dropout)
    config = transformers.GPT2Config(**sizes, **rates, bos_token_id=1, eos_token_id=1)
    return transformers.GPT2LMHeadModel(config)


def arguments(size, kind=None, **changes):
    import transformers

    options = {"per_device_train_batch_size": size, "num_train_epochs": 2, "use_cpu": True}
    options |= {"optim": "sgd", "learning_rate": 0.3, "save_strategy": "no", **changes}
    return (kind or transformers.TrainingArguments)("out", **options)


def trained(trainer):
    trainer.train()
    return trainer.model.state_dict()


def assert_near(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
