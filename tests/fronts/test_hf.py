"""`samestep.hf` against the stock trainers. Imports take seconds, so each job runs every script."""

import os
import signal

import generated_scripts
import pytest
import torch
from front_jobs import forked_with
from processes import Job, results
from safetensors.torch import load_file

import samestep

# The first test to ask for a fixture waits for all the scripts.
pytestmark = pytest.mark.timeout(600)
imported = forked_with("hf")

NAMES = ["language_model", "lora_in_bf16", "own_loss", "tagger_that_stops_early", "stream"]
NAMES += ["translation", "supervised", "two_heads", "masked_mean"]
SHARDED = ["language_model", "lora_in_bf16", "tagger_that_stops_early", "translation", "supervised"]
# The subclasses, with a count of rows. Batches have 6, and lanes don't fill a short one up.
AS_ON_RANKS = [("sft", 18), ("dpo", 18), ("kto", 18), ("reward", 18), ("sentences", 24)]
AS_ON_RANKS += [("cached_negatives_from_all_lanes", 24), ("grpo", 13)]
AS_ON_ONE_DEVICE = [("dpo", 22), ("classifier_in_the_loss", 24)]
RESUMED = [*AS_ON_ONE_DEVICE, *AS_ON_RANKS[-2:], ("precomputed", 21)]


# By the number of processes: the step from which they go on, and in which scripts. Steps 2 and 4
# are in mid-epoch, and in two different epochs for some of the scripts.
GOING_ON = {2: (2, NAMES[::2]), 3: (4, NAMES[1::2])}
FROM_THE_START = ["own_loss", "tagger_that_stops_early"]


def on_one_process(folder):
    from stateful_scripts import refused_by_trainer, with_trainer
    from subclass_scripts import outcome_of, passes_of_a_step, refusals
    from trainer_scripts import SCRIPTS, outcome, trainer_for

    for script in SCRIPTS:
        stock = trainer_for(script, folder / "stock", 0, True, saves_at=())
        yield (script.__name__, "stock"), outcome(stock)
    del stock
    for script in SCRIPTS:
        name = script.__name__
        yield (name, "no dropout"), outcome(trainer_for(script, folder / "0", 0, saves_at=()))
        yield name, outcome(trainer_for(script, folder / name, 0.2, saves_at=(2, 4)))
    refused_by_trainer(folder / "refused")
    yield "state", with_trainer(folder / "state")
    yield from generated_scripts.outcomes(generated_scripts.with_trainer, folder)
    refusals(folder / "refused")
    for case in sorted({*AS_ON_RANKS, *RESUMED}):
        yield case, outcome_of(case, folder, saves_at=[1] * (case in RESUMED), lanes=3)
    for case in AS_ON_ONE_DEVICE:
        yield (case, "stock"), outcome_of(case, folder, size=6)
    yield "passes", passes_of_a_step(folder / "passes")


def from_the_meta_device(folder):
    """GPT-NeoX's file has older names, and PEFT reads a new head on the main process alone."""
    import peft
    import transformers as hf
    from trainer_scripts import bert, outcome, own_loss, trainer_for

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    hf.set_seed(0)
    saved = hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(vocab_size=40, num_hidden_layers=2, **sizes))
    saved.save_pretrained(folder)
    torch.distributed.barrier()

    def neox(is_meta):
        with torch.device("meta" if is_meta else "cpu"):
            model = hf.GPTNeoXForCausalLM(saved.config) if is_meta else saved
        optimizers = torch.optim.SGD(model.parameters(), 0.1), None
        return hf.Trainer, {"max_steps": 2}, {"model": model, "optimizers": optimizers}

    def classifier(p):
        kind, _, options = own_loss(p)
        lora = peft.LoraConfig(r=2, task_type="SEQ_CLS")
        model = peft.get_peft_model(bert(hf.BertForSequenceClassification, p), lora)
        return kind, {"max_steps": 2}, {**options, "model": model}

    found = []
    for shard in False, True:
        asked, out = shard and {"weights": folder}, folder / str(shard)
        weights, _ = outcome(trainer_for(lambda _: neox(shard), out, 0.2, shard=asked, saves_at=()))  # noqa: B023
        outcome(trainer_for(classifier, out, 0.2, shard=shard, saves_at=[2]))
        adapter = load_file(out / "checkpoint-2/adapter_model.safetensors")
        found.append((samestep.digest(weights), samestep.digest(adapter)))
    return found


def on_several(folder, count):
    import trainer_scripts
    from stateful_scripts import with_trainer
    from subclass_scripts import outcome_of

    def outcome(name, out, checkpoint=None, saves_at=(), shard=False):
        script = getattr(trainer_scripts, name)
        trainer = trainer_scripts.trainer_for(script, out, 0.2, shard=shard, saves_at=saves_at)
        return trainer_scripts.outcome(trainer, checkpoint)

    # Three processes are the stock trainers' ranks, and two go on from one's checkpoints.
    for case in AS_ON_RANKS if count == 3 else ():
        yield (case, "stock"), outcome_of(case, folder)
    for case in RESUMED if count == 2 else ():
        yield case, outcome_of(case, folder, resumes=True, lanes=3)
    yield from generated_scripts.outcomes(generated_scripts.with_trainer, folder, count)
    # In each epoch, where a callback cuts the first one short, and when the run has finished.
    paths = [folder / f"state/checkpoint-{each}" for each in ((2, 4) if count == 2 else (7, 9))]
    yield "state", [with_trainer(folder / each.name, each) for each in paths]
    step, names = GOING_ON[count]
    for name in names:
        yield (name, "resumed"), outcome(name, folder / name, folder / f"{name}/checkpoint-{step}")
    for name in FROM_THE_START if count == 2 else ():
        yield (name, "whole"), outcome(name, folder / f"{name} 2")
    # Two processes go on from an unsharded checkpoint, and three from one of theirs.
    for name in SHARDED if count == 2 else SHARDED[:2]:
        out = folder / f"{name} sharded"
        source = (folder / name if count == 2 else out) / f"checkpoint-{step}"
        yield (name, "sharded"), outcome(name, out, source, saves_at=[4], shard=True)
    if count == 2:
        yield "meta", from_the_meta_device(folder / "meta")


@pytest.mark.parametrize("name", NAMES)
def test_without_dropout_it_equals_the_stock_trainer_on_the_whole_batch(alone, name):
    (ours, our_rows), (stock, stock_rows) = alone[name, "no dropout"], alone[name, "stock"]
    torch.testing.assert_close(ours, stock, rtol=0, atol=1e-5)
    assert our_rows == [pytest.approx(row, rel=1e-5) for row in stock_rows]


@pytest.mark.parametrize("name", NAMES)
def test_one_digest_and_one_log_on_any_count_and_after_a_resume(alone, several, name):
    weights, rows = alone[name]
    keys = [(name, how) for how in ("resumed", "whole", "sharded")]
    others = [process[key] for process in several for key in keys if key in process]
    assert len(rows) > 1 and len(others) > 1
    for found, found_rows in others:
        assert samestep.digest(found) == samestep.digest(weights)
        assert found_rows == rows


@pytest.mark.parametrize("number", range(len(generated_scripts.programs())))
def test_a_generated_script_is_as_on_ranks_on_any_count_and_over_a_resume(alone, several, number):
    generated_scripts.check(number, alone, several)


def test_callbacks_a_loss_and_variables_come_back(alone, several):
    for process in several:
        assert process["state"] == [alone["state"]] * 2


@pytest.mark.parametrize("case", AS_ON_RANKS + AS_ON_ONE_DEVICE, ids=str)
def test_a_subclass_equals_its_stock_form(alone, several, case):
    (ours, our_rows), (stock, stock_rows) = alone[case], (several[2] | alone)[case, "stock"]
    # TRL's log-probabilities have 32 bits, in which unequal parts round in another way.
    torch.testing.assert_close(ours, stock, rtol=0, atol=1e-8 if case == ("dpo", 22) else 1e-10)
    # SFT's ranks average their means, and GRPO's cut a batch that they have filled up.
    if case[0] in ("sft", "grpo"):
        our_rows, stock_rows = ([e | {"eval_loss": 0} for e in r] for r in (our_rows, stock_rows))
    assert our_rows == [pytest.approx(row, abs=1e-5) for row in stock_rows]


@pytest.mark.parametrize("case", RESUMED, ids=str)
def test_a_subclass_resumes_on_another_count(alone, several, case):
    (weights, rows), (found, found_rows) = alone[case], several[0][case]
    assert (samestep.digest(found), found_rows) == (samestep.digest(weights), rows)


def test_trl_s_gathers_for_its_logs_make_no_lane_wait_with_its_activations(alone):
    assert alone["passes"] == ["forward", "backward"] * 9


def test_sharding_from_a_folder_with_the_script_s_optimizer_and_a_new_head(several):
    whole, sharded = several[0]["meta"]
    assert whole == sharded


def test_a_signal_a_kill_and_what_is_refused(folder, alone):
    def job():
        import transformers as hf
        from trainer_scripts import ROWS, language_model, outcome, texts, trainer_for

        read, out = [], folder / "stopped"

        class Rows(list):
            def __getitem__(self, index):
                read.extend([index] * isinstance(index, int))
                return super().__getitem__(index)

        class Stop(hf.TrainerCallback):
            def on_step_begin(self, args, state, control, **_):
                if state.global_step == 3 and not state.is_world_process_zero:
                    os.kill(os.getpid(), signal.SIGTERM)

        def new(**changes):
            trainer = trainer_for(language_model, out, 0.2, save_steps=99, **changes)
            trainer.train_dataset = Rows({"input_ids": each} for each in ROWS)
            trainer.ignore(read)
            return trainer

        (trainer := new()).add_callback(Stop())
        with pytest.raises(SystemExit, match="75"):
            trainer.train()
        (out / "checkpoint-5").mkdir(exist_ok=True)  # as a kill in a save leaves it
        for name in ("auto_find_batch_size", "ignore_data_skip", "enable_jit_checkpoint"):
            with pytest.raises(samestep.SamestepError, match=name):
                new(**{name: True})
        with pytest.raises(samestep.SamestepError, match="batch size was 6 and is now 9"):
            new(per_device_train_batch_size=3).train(resume_from_checkpoint=True)
        with pytest.raises(samestep.SamestepError, match="Name the mixin first"):
            type("Wrong", (hf.Seq2SeqTrainer, samestep.hf.TrainerMixin), {})
        read.clear()
        (trainer := new()).train(resume_from_checkpoint=True)
        skipped = torch.randperm(26, generator=torch.Generator().manual_seed(43))[:12].tolist()
        assert read and not set(read) & set(skipped)
        opened = hf.AutoModelForCausalLM.from_pretrained(out / "checkpoint-6")
        assert samestep.digest(opened) == samestep.digest(trainer.model)
        assert outcome(new(), out / "checkpoint-6")[0].keys() == opened.state_dict().keys()

        trainer.compute_metrics = None
        predicted = trainer.predict([{"input_ids": each} for each in ROWS[:7]])
        batch = texts([{"input_ids": each} for each in ROWS[:7]])
        is_token = batch["attention_mask"].bool()
        expected = opened(**batch).logits.argmax(-1)[is_token]
        assert torch.tensor(predicted.predictions)[is_token].equal(expected)

        samestep.Run(lanes=2)
        with pytest.raises(samestep.SamestepError, match="Trainer is training by itself"):
            trainer_for(language_model, out / os.environ["RANK"], 0, True, max_steps=1).train()
        return samestep.digest(trainer.model)

    main, other = Job(2, job).wait()
    expected = samestep.digest(alone["language_model"][0])
    assert main.value == other.value == expected, main.error + other.error
    assert "stopped by SIGTERM after step 4, and saved" in main.output


def test_evaluations_of_the_script_s_own(folder):
    def job():
        import transformers as hf
        from trainer_scripts import language_model, trainer_for

        def draws():
            return first.predict(first.eval_dataset).predictions.sum().item()

        first, second = (
            trainer_for(language_model, folder / "own", 0.2, saves_at=(), max_steps=3) for _ in "12"
        )
        loader = first.get_eval_dataloader()
        rows = [first.accelerator.gather_for_metrics(each["labels"][:, 0]) for each in loader]
        assert len(torch.cat(rows)) == 13

        callback = hf.TrainerCallback()
        callback.on_step_end = lambda *_, **__: second.evaluate() and None
        first.add_callback(callback)
        first.train()
        assert "total_train_batch_size: 12" in card(first)

        first.preprocess_logits_for_metrics = lambda logits, _: torch.rand(len(logits), 1)
        first.compute_metrics = None
        found = [draws(), draws()]
        for seed in (1, 2, 1):
            hf.set_seed(seed)
            found.append(draws())
        assert len(set(found)) == 4 and found[2] == found[4]
        return found, samestep.digest(first.model)

    def card(trainer):
        trainer.create_model_card()
        trainer.accelerator.wait_for_everyone()
        return (folder / "own" / "README.md").read_text()

    assert results(2, job) == results(1, job) * 2
