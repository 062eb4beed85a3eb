"""TRL's and sentence-transformers' trainers in float64, as stock or under the mixin."""

import importlib
import os
from unittest import mock

import datasets
import pytest
import tokenizers
import torch
import transformers as hf
import trl
from torch.distributed.fsdp import FSDPModule
from trainer_scripts import SaveAt, outcome

import samestep.hf
from samestep.integrations.hf import releases

WORDS = ["pad", "end", *(f"w{n}" for n in range(30))]


def text(seed, most=5):
    generator = torch.Generator().manual_seed(seed)
    chosen = torch.randint(2, len(WORDS), (2 + seed % most,), generator=generator)
    return "".join(f"{WORDS[each]} " for each in chosen)


def tokenizer():
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "pad"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="end")


def gpt2(kind=hf.GPT2LMHeadModel, **changes):
    sizes = {"vocab_size": len(WORDS), "n_positions": 32, "n_embd": 8, "n_layer": 1, "n_head": 2}
    rates = dict.fromkeys(["resid_pdrop", "attn_pdrop", "embd_pdrop"], 0.0)
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    return kind(hf.GPT2Config(**sizes | rates | tokens | changes)).double()


def pair(n):
    return {"prompt": text(n), "chosen": text(100 + n), "rejected": text(200 + n, 3)}


# Each gives a trainer's class, its arguments' class, a row, arguments and options.


def sft(_):
    options = {"model": gpt2(), "processing_class": tokenizer()}
    return trl.SFTTrainer, trl.SFTConfig, lambda n: {"text": text(n)}, {}, options


def dpo(_):
    arguments = {"sync_ref_model": True, "ref_model_sync_steps": 1}
    options = {"model": gpt2(), "ref_model": gpt2(), "processing_class": tokenizer()}
    return trl.DPOTrainer, trl.DPOConfig, pair, arguments, options


def precomputed(folder):
    kind, config, row, _, options = kto(folder)
    return kind, config, row, {"precompute_ref_log_probs": True}, options


def kto(_):
    def row(n):
        return {"prompt": text(n), "completion": text(100 + n), "label": n % 3 > 0}

    options = {"model": gpt2(), "ref_model": gpt2(), "processing_class": tokenizer()}
    return trl.KTOTrainer, trl.KTOConfig, row, {}, options


def reward(_):
    model = gpt2(hf.GPT2ForSequenceClassification, num_labels=1)
    options = {"model": model, "processing_class": tokenizer()}
    return trl.RewardTrainer, trl.RewardConfig, pair, {}, options


def grpo(_):
    """Lanes draw other numbers than ranks do. So it samples greedily, and rewards by place."""

    def by_place(prompts, completion_ids, **_):
        pairs = enumerate(zip(prompts, completion_ids, strict=True))
        return [float(len(prompt) * (place + 1) % 5 + ids[0]) for place, (prompt, ids) in pairs]

    # It would shuffle a rank's rows among the batches of an update, which only changes rounding.
    mock.patch("trl.trainer.grpo_trainer.shuffle_sequence_dict", dict).start()
    arguments = {"num_generations": 3, "num_iterations": 2, "max_completion_length": 3}
    arguments |= {"top_k": 1, "max_steps": 8}
    options = {"model": gpt2(), "reward_funcs": by_place, "processing_class": tokenizer()}
    return trl.GRPOTrainer, trl.GRPOConfig, lambda n: {"prompt": text(n)}, arguments, options


def encoder(folder):
    import sentence_transformers as st

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = hf.BertConfig(vocab_size=len(WORDS), num_attention_heads=2, **sizes, **rates)
    model = hf.BertModel(config).double()
    if not (folder := folder.with_name("bert")).exists():  # the first job has one process
        model.save_pretrained(folder)
        tokenizer().save_pretrained(folder)
    return st.SentenceTransformer(str(folder), device="cpu", local_files_only=True)


def sentences(folder, loss="MultipleNegativesRankingLoss", arguments=(), **given):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import evaluation, losses

    def row(n):
        return {"anchor": text(n), "positive": text(100 + n)}

    model, texts = encoder(folder), [[text(n + shift) for n in range(7)] for shift in (0, 9)]
    evaluator = evaluation.EmbeddingSimilarityEvaluator(*texts, [*range(7)], batch_size=2)
    options = {
        "model": model,
        "loss": getattr(losses, loss)(model, **given),
        "evaluator": evaluator,
    }
    kinds = st.SentenceTransformerTrainer, st.SentenceTransformerTrainingArguments
    return *kinds, row, dict(arguments), options


def cached_negatives_from_all_lanes(folder):
    options = {"mini_batch_size": 1, "gather_across_devices": True}
    loss = "CachedMultipleNegativesRankingLoss"
    return sentences(folder, loss, {"batch_sampler": "no_duplicates"}, **options)


def classifier_in_the_loss(folder):
    """DDP doesn't wrap the loss, so on real ranks each would train a classifier of its own."""
    sizes = {"embedding_dimension": 8, "num_labels": 2}
    kind, config, row, arguments, options = sentences(folder, "SoftmaxLoss", **sizes)
    options["loss"].double()
    return kind, config, lambda n: row(n) | {"label": n % 2}, arguments, options


def trainer_for(script, folder, rows, lanes=None, size=2, shard=False, **changes):
    """Without `lanes` it is the stock trainer."""
    hf.set_seed(0)
    hf.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    kind, config, row, own, options = script(folder)
    arguments = {"per_device_train_batch_size": size, "per_device_eval_batch_size": size}
    arguments |= {"gradient_accumulation_steps": 2, "num_train_epochs": 2, "use_cpu": True}
    arguments |= {"optim": "sgd", "learning_rate": 0.1, "bf16": False, "disable_tqdm": True}
    arguments |= {"eval_strategy": "epoch", "logging_steps": 2, "save_strategy": "no"}
    arguments |= {"gradient_checkpointing": False, "ddp_find_unused_parameters": True}
    data = datasets.Dataset.from_list([row(n) for n in range(rows)])
    options |= {"train_dataset": data, "eval_dataset": data.select(range(rows - 12))}
    if not lanes:
        return kind(args=config(str(folder), **arguments | own | changes), **options)
    with samestep.hf.lanes_as_ranks(lanes):
        args = config(str(folder), **arguments | own | changes)
    ours = type("Ours", (samestep.hf.TrainerMixin, kind), {})
    return ours(args=args, lanes=lanes, shard=shard, **options)


def outcome_of(case, folder, resumes=False, saves_at=(), **options):
    """`case` is a script's name and its count of rows."""
    own = folder / f"{case} {options.get('lanes')}"
    trainer = trainer_for(globals()[case[0]], own, case[1], **options)
    trainer.add_callback(SaveAt(saves_at))
    return outcome(trainer, own / "checkpoint-1" if resumes else None)


def passes_of_a_step(folder):
    events = []

    def note(module, inputs, output):
        events.append("forward")
        output.register_hook(lambda _: events.append("backward"))

    for script in sft, dpo, reward:
        changes = {"max_steps": 1, "eval_strategy": "no"}
        trainer = trainer_for(script, folder, 18, 3, gradient_accumulation_steps=1, **changes)
        trainer.model.transformer.ln_f.register_forward_hook(note)
        trainer.ignore(events)  # or each lane would have its own
        trainer.train()
    return events


def other_parallelism(refused, plain, folder):
    """Neither DeepSpeed nor Megatron is installed, so these ask as far as one can without."""
    for name in "ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_MEGATRON_LM":
        args = hf.TrainingArguments(str(folder), use_cpu=True)
        with refused(name), mock.patch.dict(os.environ, {name: "true"}):
            samestep.hf.Trainer(gpt2(), args, lanes=2)
    args.deepspeed = {"zero_optimization": {"stage": 2}}
    with refused("with deepspeed,"):
        samestep.hf.Trainer(gpt2(), args, lanes=2)
    with refused("a model that uses DeepSpeedEngine"):
        plain(model=type("DeepSpeedEngine", (torch.nn.Module,), {})())


def other_trainers(refused, folder):
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    def distilling(kind, config, **arguments):
        def row(n):
            turns = {"user": text(n), "assistant": text(100 + n)}
            messages = [{"role": role, "content": each} for role, each in turns.items()]
            return {"messages": messages} if kind is GKDTrainer else {"prompt": text(n)}

        words = tokenizer()
        words.chat_template = "{% for m in messages %}{{ m['content'] }}{% endfor %}"
        options = {"model": gpt2(), "teacher_model": gpt2(), "processing_class": words}
        return lambda _: (kind, config, row, arguments, options)

    with refused("what it trains on depends on the speed"):
        type("Ours", (samestep.hf.TrainerMixin, trl.AsyncGRPOTrainer), {})("a model", lanes=2)
    with refused("it sizes the batches that it generates"):
        trainer_for(distilling(trl.DistillationTrainer, trl.DistillationConfig), folder, 18, 3)
    for asked in {"lmbda": 0.5}, {"lmbda": 0.0, "seq_kd": True}:
        with refused("it generates a rank's batch"):
            trainer_for(distilling(GKDTrainer, GKDConfig, **asked), folder, 18, 3)
    trainer_for(distilling(GKDTrainer, GKDConfig, lmbda=0.0, max_steps=1), folder, 18, 3).train()


def refusals(folder):
    def plain(kind=samestep.hf.Trainer, model=None):
        args = hf.TrainingArguments(str(folder), per_device_train_batch_size=2, use_cpu=True)
        rows = [{"input_ids": torch.tensor([2, 3])}] * 3
        return kind(model or gpt2(), args, train_dataset=rows, eval_dataset=rows, lanes=2)

    class Contrastive(samestep.hf.Trainer):
        def compute_loss(self, model, inputs, **_):
            self.accelerator.gather(inputs["input_ids"])

    class OwnLoop(samestep.hf.Trainer):
        def train(self):
            for batch in self.get_eval_dataloader():
                self.accelerator.backward(self.model(**batch).logits.mean())

    class Scaled(samestep.hf.Trainer):
        def get_train_dataloader(self):
            assert 8 * self.args.world_size == 16
            return self.share()

        def share(self):
            return self.train_dataset[self.args.process_index :: self.args.world_size]

    def refused(match):
        return pytest.raises(samestep.SamestepError, match=f"{match}.*--ranks")

    with refused("2 rows from lane 0 and 3 from all 2"):
        plain(Contrastive).train()
    with refused("OwnLoop: it trains in a loop of its own"):
        plain(OwnLoop).train()
    with refused(r"subclass_scripts.py:\d+ computes with args.world_size"):
        plain(Scaled).train()
    with refused("use_vllm"):
        trainer_for(grpo, folder, 18, 3, use_vllm=True)
    miscounted = pytest.raises(samestep.SamestepError, match=r"size=1, .*lanes_as_ranks\(3\)")
    with miscounted, mock.patch("samestep.hf.lanes_as_ranks"):
        trainer_for(grpo, folder, 18, 3, size=3)
    with refused("a model that uses FSDPModule"):
        model = torch.nn.Linear(1, 1)
        model.__class__ = type("FSDPLinear", (FSDPModule, torch.nn.Linear), {})  # as in fully_shard
        plain(model=model)
    with refused("ACCELERATE_USE_FSDP"), mock.patch.dict(os.environ, ACCELERATE_USE_FSDP="true"):
        plain()
    other_parallelism(refused, plain, folder)
    other_trainers(refused, folder)
    for version in "4.57.1", "5.16.1", "5.28.0.dev0":
        found = mock.patch.object(releases.transformers, "__version__", version)
        with refused(f"this is {version}"), found:
            importlib.reload(samestep.integrations.hf)
