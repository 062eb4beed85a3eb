"""transformers and datasets. Each is imported once, by a process that then forks the jobs."""

import json
import runpy
import sys

import pytest
import torch
from loop_checks import EXAMPLES, classifier, example, fork_jobs_from_here, one_result, points, stop
from processes import Job, failure, results

import samestep

FINETUNE = ("finetune_language_model.py", "--tiny", "--steps", "6")


def gradient_error(out):
    """The largest difference from a plain backward pass over the whole padded batch."""
    sys.argv = ["", "--out", str(out), "--tiny", "--steps", "0"]
    script = runpy.run_path(str(EXAMPLES / FINETUNE[0]))
    run, model, train, loss = (script[name] for name in ("run", "model", "train", "loss"))
    assert model.is_activation_checkpointing
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    batch = next(iter(train))
    whole = batch.whole()
    assert len(set(whole["attention_mask"].view(4, -1).sum(1).tolist())) > 1
    wanted = torch.autograd.grad(model(**whole).loss, list(model.parameters()), allow_unused=True)
    run.backward(loss, batch)
    return max(
        float((p.grad - g).abs().max()) for p, g in zip(model.parameters(), wanted, strict=True)
    )


def finetune(folder):
    from transformers import ByT5Tokenizer, GPT2LMHeadModel  # noqa: F401

    fork_jobs_from_here()
    (line,) = one_result(folder, example, *FINETUNE, stops=[2])
    assert results(3, gradient_error, folder / "gradient")[0] < 1e-6
    saved = GPT2LMHeadModel.from_pretrained(folder / "resumed" / "model")
    assert line == f"digest: {samestep.digest(saved)}"
    assert saved.lm_head.weight is saved.transformer.wte.weight


def test_finetuning_has_one_digest_a_plain_gradient_and_a_model_that_loads(tmp_path):
    results(1, finetune, tmp_path, environment={"HF_HUB_OFFLINE": "1"})
    before, after = map(json.loads, (tmp_path / "resumed/metrics.jsonl").read_text().splitlines())
    assert after["loss"] < before["loss"] - 1


def load(files, kind):
    import datasets

    cache = str(files[0].parent / "cache")
    names = [str(each) for each in files]
    options = {"split": "train", "cache_dir": cache, "streaming": kind != "indexed"}
    data = datasets.load_dataset("json", data_files=names, **options)
    data = data.map(lambda rows: {"x": [[2 * v for v in x] for x in rows["x"]]}, batched=True)
    if kind == "indexed":
        return data.with_format("torch"), data.select(range(7)).with_format("torch")
    if kind == "buffered":
        data = data.shuffle(seed=1, buffer_size=9)
    return data.skip(7).with_format("torch"), data.take(7).with_format("torch")


def train_on(out, files, kind):
    run = samestep.Run(out, lanes=4)
    with run.main_first():
        train_set, test_set = load(files, kind)
    train = run.loader(train_set, 6, shuffle=kind == "indexed")
    test = run.loader(test_set, 4)
    run.track(train=train)
    model, optimizer, loss = classifier(run)

    def with_ids(part):
        return {"loss": loss((part["x"], part["y"])), "ids": samestep.Cat(part["id"])}

    for _ in run.epochs(2):
        for batch in train:
            ids = run.step(with_ids, batch, optimizer).metrics["ids"].tolist()
            run.state.setdefault("ids", []).extend(ids)
            if batch.index == 1:
                run.state["score"] = run.evaluate(with_ids, test)["loss"]
    return samestep.digest(model), run.state


def split_by_node(files):
    from datasets.distributed import split_dataset_by_node

    samestep.Run().loader(split_dataset_by_node(load(files, "streamed")[0], 0, 2), 4)


def local_files(folder):
    import datasets  # noqa: F401

    fork_jobs_from_here()
    rows = [{"id": i, "x": x.tolist(), "y": int(y)} for i, (x, y) in enumerate(points())]
    files = [folder / "a.jsonl", folder / "b.jsonl"]
    for file, part in zip(files, (rows[:23], rows[23:]), strict=True):
        file.write_text("".join(json.dumps(row) + "\n" for row in part))
    found = {"refusal": failure(1, split_by_node, files)}
    for kind in ("indexed", "streamed", "buffered"):
        ids = one_result(folder / kind, train_on, files, kind, stops=[3, 6])[1]["ids"]
        stop(1, 3, train_on, folder / kind / "again", files, kind)
        (resumed,) = Job(1, train_on, folder / kind / "again", files, kind).wait()
        found[kind] = ids, resumed.output
    return found


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("datasets")
    environment = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "home")}
    return results(1, local_files, folder, environment=environment)[0]


@pytest.mark.parametrize(
    ("kind", "size", "replays"),
    [("indexed", 40, False), ("streamed", 33, False), ("buffered", 33, True)],
)
def test_datasets_give_each_sample_once_and_replay_only_a_shuffle_buffer(
    found, kind, size, replays
):
    ids, output = found[kind]
    assert len(ids) == 2 * size
    assert len(set(ids[:size])) == len(set(ids[size:])) == size
    assert ("reading 3 batches of an IterableDataset again" in output) == replays


def test_split_dataset_by_node_is_refused(found):
    assert "split_dataset_by_node would drop samples" in found["refusal"]
