"""Small scripts for `transformers.Trainer` and its subclasses, as stock or on samestep."""

import datasets
import peft
import tokenizers
import torch
import torch.nn.functional as F
import transformers as hf
import trl
from torch.nn.utils.rnn import pad_sequence

import samestep.hf

LANES = 3
GENERATOR = torch.Generator().manual_seed(0)
# In batches of 6, the last one leaves a lane empty.
ROWS = [torch.randint(2, 40, (3 + n % 7,), generator=GENERATOR).tolist() for n in range(26)]


def padded(rows, value):
    return pad_sequence([torch.tensor(each) for each in rows], True, value)


def texts(items):
    ids = padded([each["input_ids"] for each in items], -100)
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long(), "labels": ids}


def gpt2(p):
    sizes = {"vocab_size": 40, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    rates = {"resid_pdrop": p, "attn_pdrop": p, "embd_pdrop": p}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **rates, bos_token_id=1, eos_token_id=1))


def bert(kind, p):
    sizes = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    rates = {"hidden_dropout_prob": p, "attention_probs_dropout_prob": p}
    return kind(hf.BertConfig(**sizes, **rates, num_attention_heads=2, num_labels=3))


def right(predictions):
    labels = predictions.label_ids
    is_right = (predictions.predictions == labels) & (labels > 0)
    return {"samples": len(labels), "right": is_right.sum()}


def language_model(p):
    arguments = {"gradient_accumulation_steps": 2, "include_num_input_tokens_seen": "non_padding"}
    metrics = {"compute_metrics": right, "preprocess_logits_for_metrics": lambda x, _: x.argmax(-1)}
    return hf.Trainer, arguments, {"model": gpt2(p), **metrics}


def lora_in_bf16(p):
    lora = peft.LoraConfig(r=2, lora_dropout=p, fan_in_fan_out=True, task_type="CAUSAL_LM")
    arguments = {"bf16": bool(p), "activation_checkpointing": True, "use_cpu": True}
    return hf.Trainer, arguments, {"model": peft.get_peft_model(gpt2(p), lora)}


def own_loss(p):
    class Weighted(hf.Trainer):
        calls = 0

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            outputs = model(**inputs)
            loss = F.cross_entropy(outputs.logits, labels, torch.tensor([1.0, 2.0, 5.0]))
            if model.training:
                self.calls += 1
                self.log({"calls": self.calls})
                loss = loss * min(1, self.calls / 5)
            return (loss, outputs) if return_outputs else loss

    def collate(items):
        return {**texts(items), "labels": torch.tensor([e["input_ids"][0] % 3 for e in items])}

    model = bert(hf.BertForSequenceClassification, p)
    return Weighted, {}, {"model": model, "data_collator": collate}


def two_heads(p):
    class TwoHeads(hf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs, num_items_in_batch=num_items_in_batch)
            other = F.cross_entropy(outputs.logits.transpose(1, 2), inputs["labels"])
            loss = outputs.loss + 0 * other
            return (loss, outputs) if return_outputs else loss

    return TwoHeads, {}, {"model": gpt2(p)}


def masked_mean(p):
    class Masked(hf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs, mask = model(inputs["input_ids"]), inputs["attention_mask"]
            loss = (outputs.logits.square().mean(2) * mask).sum() / mask.sum()
            is_ours = isinstance(self, samestep.hf.TrainerMixin)
            loss = samestep.Mean(loss, mask.sum()) if is_ours else loss
            return (loss, outputs) if return_outputs else loss

    return Masked, {}, {"model": gpt2(p)}


def tagger_that_stops_early(p):
    def collate(items):
        batch = texts(items)
        return {**batch, "labels": batch["labels"].where(batch["labels"] < 0, batch["labels"] % 3)}

    arguments = {"eval_strategy": "steps", "eval_steps": 1, "eval_on_start": True, "save_steps": 1}
    arguments |= {"load_best_model_at_end": True, "greater_is_better": True}
    arguments |= {"metric_for_best_model": "loss", "train_sampling_strategy": "sequential"}
    options = {"data_collator": collate, "callbacks": [hf.EarlyStoppingCallback(4)]}
    return hf.Trainer, arguments, {"model": bert(hf.BertForTokenClassification, p), **options}


def stream(p):
    rows = datasets.Dataset.from_dict({"input_ids": ROWS[:8]}).to_iterable_dataset()
    return (
        hf.Trainer,
        {"max_steps": 7, "eval_strategy": "no"},
        {"model": gpt2(p), "train_dataset": rows},
    )


def translation(p):
    sizes = {"vocab_size": 40, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1}
    config = hf.T5Config(**sizes, num_heads=2, dropout_rate=p, decoder_start_token_id=0)
    arguments = {"predict_with_generate": True, "generation_max_length": 10}
    options = {"model": hf.T5ForConditionalGeneration(config), "compute_metrics": right}
    # The stock trainer counts a short last batch as a full one in its loss.
    options["eval_dataset"] = [{"input_ids": each} for each in ROWS[:12]]
    return hf.Seq2SeqTrainer, arguments, options


def supervised(p):
    words = tokenizers.models.WordLevel({str(n): n for n in range(40)}, "0")
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="1"
    )
    options = {"model": gpt2(p), "processing_class": tokenizer, "data_collator": None}
    return trl.SFTTrainer, {"bf16": False, "gradient_accumulation_steps": 2}, options


SCRIPTS = [language_model, lora_in_bf16, own_loss, tagger_that_stops_early, stream, translation]
SCRIPTS += [supervised, two_heads, masked_mean]


class SaveAt(hf.TrainerCallback):
    def __init__(self, steps):
        self.steps = steps

    def on_step_end(self, args, state, control, **_):
        control.should_save |= state.global_step in self.steps


def trainer_for(script, folder, dropout, is_stock=False, shard=False, saves_at=None, **changes):
    """With `saves_at` it saves after those steps alone, unless the script says how it saves."""
    hf.set_seed(0)
    hf.logging.disable_progress_bar()
    kind, own, options = script(dropout)
    size = 2 * LANES if is_stock else 2
    arguments = {
        "per_device_train_batch_size": size,
        "per_device_eval_batch_size": size,
        "num_train_epochs": 2,
        "optim": "sgd",
        "learning_rate": 0.3,
        "warmup_steps": 1,
        "eval_strategy": "epoch",
        "logging_steps": 4,
        "save_steps": 1 if dropout else 100,
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    arguments |= {"optim": "adamw_torch", "learning_rate": 0.01} if dropout else {}
    if saves_at is not None and "save_steps" not in own:
        arguments["save_strategy"], options["callbacks"] = "no", [SaveAt(saves_at)]
    kinds = {hf.Seq2SeqTrainer: hf.Seq2SeqTrainingArguments, trl.SFTTrainer: trl.SFTConfig}
    args = kinds.get(kind, hf.TrainingArguments)(str(folder), **arguments | own | changes)
    rows = datasets.Dataset.from_dict({"input_ids": ROWS})
    data = {"train_dataset": rows, "eval_dataset": rows.select(range(13)), "data_collator": texts}
    if is_stock:
        return kind(args=args, **data | options)
    ours = (
        samestep.hf.Trainer
        if kind is hf.Trainer
        else type("Ours", (samestep.hf.TrainerMixin, kind), {})
    )
    return ours(args=args, **data | options, lanes=LANES, shard=shard)


def outcome(trainer, checkpoint=None):
    """The weights, and the rows of the log less their timings."""
    trainer.train(checkpoint and str(checkpoint))
    left_out = "runtime", "second", "time", "train_loss", "flos"
    rows = [
        {name: value for name, value in row.items() if not name.endswith(left_out)}
        for row in trainer.state.log_history
    ]
    return {k: v.clone() for k, v in trainer.model.state_dict().items()}, rows
