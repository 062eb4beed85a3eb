"""Tiny models of `transformers`, and a Trainer for each.

`save_pretrained` renames, splits or ties the weights of most of these.
"""

import torch
import transformers as hf

import samestep.hf

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
WORDS = {**SIZES, "vocab_size": 20, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
DECODER = {**WORDS, "num_key_value_heads": 1}
EXPERTS = {**DECODER, "num_experts_per_tok": 2}
PICTURES = {**SIZES, "image_size": 8, "patch_size": 4}


def words():
    ids = torch.randint(2, 19, (6,))
    return {"input_ids": ids, "labels": ids}


def picture():
    return {"pixel_values": torch.randn(3, 8, 8), "labels": torch.randint(2, ())}


def picture_with_words():
    ids = torch.cat([torch.full((4,), 19), words()["input_ids"]])
    return {**picture(), "input_ids": ids, "labels": ids}


def llava():
    return hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**PICTURES),
        text_config=hf.LlamaConfig(**DECODER),
        image_token_index=19,
        vision_feature_layer=-1,
        image_seq_length=4,
    )


TEXT, IMAGES = hf.AutoModelForCausalLM, hf.AutoModelForImageClassification
# More than ten experts, whose names sort in another order than their numbers.
ARCHITECTURES = {
    "Mixtral": (TEXT, words, lambda: hf.MixtralConfig(**EXPERTS, num_local_experts=12)),
    "Qwen3-MoE": (
        TEXT,
        words,
        lambda: hf.Qwen3MoeConfig(**EXPERTS, num_experts=3, moe_intermediate_size=4),
    ),
    "Qwen2-MoE": (
        TEXT,
        words,
        lambda: hf.Qwen2MoeConfig(
            **EXPERTS, num_experts=3, moe_intermediate_size=4, shared_expert_intermediate_size=4
        ),
    ),
    "OLMoE": (TEXT, words, lambda: hf.OlmoeConfig(**EXPERTS, num_experts=3)),
    "GPT-NeoX": (TEXT, words, lambda: hf.GPTNeoXConfig(**WORDS | {"hidden_size": 16})),
    "Llama": (TEXT, words, lambda: hf.LlamaConfig(**DECODER)),
    "Gemma 2": (TEXT, words, lambda: hf.Gemma2Config(**DECODER, head_dim=4)),
    "GPT-2": (TEXT, words, lambda: hf.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2)),
    "BERT": (hf.AutoModelForMaskedLM, words, lambda: hf.BertConfig(**WORDS)),
    "T5": (
        hf.AutoModelForSeq2SeqLM,
        words,
        lambda: hf.T5Config(
            vocab_size=20, d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0
        ),
    ),
    "ViT": (IMAGES, picture, lambda: hf.ViTConfig(**PICTURES)),
    "DINOv2": (IMAGES, picture, lambda: hf.Dinov2Config(**PICTURES)),
    "ResNet": (
        IMAGES,
        picture,
        lambda: hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1]),
    ),
    "Llava": (hf.AutoModelForImageTextToText, picture_with_words, llava),
}


def trainer_for(name, folder, base=None, shard=False, **changes):
    """With `base`, the model comes from that folder, as a pretrained one does."""
    hf.set_seed(0)
    hf.logging.disable_progress_bar()
    kind, row, config = ARCHITECTURES[name]
    rows = [row() for _ in range(16)]
    model = kind.from_pretrained(base) if base else kind.from_config(config())
    arguments = {"per_device_train_batch_size": 2, "max_steps": 4, "save_steps": 2}
    arguments |= {"learning_rate": 0.01, "disable_tqdm": True, "dataloader_pin_memory": False}
    args = hf.TrainingArguments(str(folder), **arguments | changes)
    data = {"train_dataset": rows, "eval_dataset": rows[:4]}
    return samestep.hf.Trainer(model, args, **data, lanes=2, shard=shard)


def digest_after(trainer, checkpoint=None):
    trainer.train(checkpoint if checkpoint in (None, True) else str(checkpoint))
    return samestep.digest(trainer.model)
