"""`run.loader(..., split="lanes")`: each lane reads its own shards."""

import functools
import multiprocessing
import os
import random
import signal
import tempfile
import threading

import pytest
import torch
import torch.distributed as dist
from processes import Job, results
from torch.utils.data import IterableDataset, get_worker_info

import samestep

# Shards of very different lengths, the first lane's among the shortest.
SHARDS = [list(range(100 * n, 100 * n + size)) for n, size in enumerate([1, 17, 0, 6, 2, 9])]
EVERY = sorted(number for shard in SHARDS for number in shard)


class Asks(IterableDataset):
    """It shuffles its shards and augments with the global generators."""

    def __iter__(self):
        lane = samestep.lane()
        assert (dist.get_rank(), os.environ["RANK"]) == (lane.index, str(lane.index))
        assert get_worker_info() is None
        for shard in random.sample(SHARDS, len(SHARDS))[lane.index :: lane.count]:
            yield from (number + torch.rand(()).item() / 2 for number in shard)


class Seeks(IterableDataset):
    def __init__(self):
        self.state = {"read": 0}

    def shards(self):
        return SHARDS

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state

    def __iter__(self):
        lane = samestep.lane()
        own = [number for shard in self.shards()[lane.index :: lane.count] for number in shard]
        for number in own[self.state["read"] :]:
            print("read", number, flush=True)
            self.state["read"] += 1
            yield number + random.random() / 2


class Forgets(Seeks):
    """Its state leaves out the order that it has drawn."""

    def shards(self):
        return random.sample(SHARDS, len(SHARDS))


class Library(IterableDataset):
    """Its epoch is shared, as open_clip's and timm's are, and the rest is as litdata's."""

    def __init__(self):
        self.epoch = multiprocessing.Value("i", 0)

    def state_dict(self, samples, workers):
        raise NotImplementedError

    load_state_dict = state_dict

    def __iter__(self):
        lane = samestep.lane()
        shards = random.sample(SHARDS, len(SHARDS))[lane.index :: lane.count]
        self.numbers = (number for shard in shards for number in shard)
        return self

    def __next__(self):
        return next(self.numbers) + self.epoch.value / 4


def hugging_face(shards, shuffles=False, seed=0):
    import datasets

    stream = datasets.Dataset.from_dict({"n": EVERY}).to_iterable_dataset(shards)
    return stream.shuffle(seed, buffer_size=4) if shuffles else stream


def web(folder, count):
    import webdataset

    urls = [str(folder / f"{index}.tar") for index in range(count)]
    splitter = functools.partial(webdataset.split_by_node, group=None)
    return (
        webdataset.WebDataset(urls, shardshuffle=9, nodesplitter=splitter)
        .shuffle(5)
        .map(lambda s: int(s["cls"]))
    )


def collate(samples):
    return torch.tensor(
        [each["n"] if isinstance(each, dict) else each for each in samples]
    ).double()


def train(dataset, folder=None, stop_at=None, shard=False, **options):
    """The digest, and each epoch's batches."""
    run = samestep.Run(folder, lanes=4, progress=False)
    model = torch.nn.Linear(1, 1).double()
    optimizer = torch.optim.SGD((run.shard(model) if shard else model).parameters(), 0.01)
    loader = run.loader(dataset, 8, split="lanes", collate_fn=collate, **options)
    run.track(model=model, optimizer=optimizer, loader=loader)
    seen = run.state.setdefault("seen", [[], []])

    def loss(part):
        return {"loss": model(part[:, None] / 500).square().mean(), "seen": samestep.Cat(part)}

    for epoch in run.epochs(2):
        if isinstance(dataset, Library):
            dataset.epoch.value = epoch
        for batch in loader:
            seen[epoch].append(run.step(loss, batch, optimizer).metrics["seen"].tolist())
            assert batch.size == len(seen[epoch][-1])
            if run.steps == stop_at:
                os.kill(os.getpid(), signal.SIGTERM)
    print("evaluating", flush=True)
    assert sorted(map(int, run.evaluate(loss, loader)["seen"])) == EVERY or "drop_last" in options
    return samestep.digest(model), seen


def every_source(folder, workers):
    import webdataset

    sources = [Asks(), Seeks(), hugging_face(7), hugging_face(3, True), web(folder, 6)]
    sources += [web(folder / "few", 3), webdataset.RandomMix([web(folder, 6)], longest=True)]
    return [train(each, num_workers=workers) for each in sources]


def test_each_sample_once_with_one_digest_on_any_processes_and_workers(tmp_path):
    import webdataset

    (tmp_path / "few").mkdir()
    for folder, shards in (
        (tmp_path, SHARDS),
        (tmp_path / "few", [EVERY[:4], EVERY[4:9], EVERY[9:]]),
    ):
        for index, shard in enumerate(shards):
            with webdataset.TarWriter(str(folder / f"{index}.tar")) as writer:
                for number in shard:
                    writer.write({"__key__": str(number), "cls": number})
    [alone] = results(1, every_source, tmp_path, 2)
    for _, epochs in alone:
        for batches in epochs:
            assert sorted(int(number) for batch in batches for number in batch) == EVERY
            # A lane that runs out leaves one short part, and no hole.
            assert len(batches) <= 5
    assert [first != second for _, (first, second) in alone] == [1, 1, 0, 1, 1, 1, 1]
    assert results(3, every_source, tmp_path, 0) == [alone] * 3


def test_a_step_on_unequal_parts_is_the_whole_batch_s():
    def program():
        digest, seen = train(Seeks(), shard=True)
        return digest, seen, train(Seeks(), drop_last=True)[1][0]

    digest, seen, dropped = results(2, program)[0]
    assert [len(batch) for batch in dropped] == [8] * 4

    def plain():
        samestep.Run()
        model = torch.nn.Linear(1, 1).double()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for batch in (each for epoch in seen for each in epoch):
            model(torch.tensor(batch, dtype=torch.double)[:, None] / 500).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    def ours(folder):
        assert train(Seeks(), folder)[0] == digest

    with tempfile.TemporaryDirectory() as folder:
        results(1, ours, folder)
        samestep.load(folder, model := torch.nn.Linear(1, 1).double())
    torch.testing.assert_close(model.state_dict(), results(1, plain)[0], rtol=0, atol=1e-12)


@pytest.mark.parametrize("kind", ["seeks", "forgets", "library", "hugging face"])
def test_a_resume_is_exact_and_reads_nothing_again_if_it_can_seek(kind, tmp_path):
    def program(folder, stop_at):
        dataset = {
            "seeks": Seeks,
            "forgets": Forgets,
            "library": Library,
            "hugging face": lambda: hugging_face(3),
        }[kind]()
        return train(dataset, folder, stop_at, num_workers=int(kind == "library"))

    [expected] = results(1, program, None, None)
    assert [each.status for each in Job(3, program, tmp_path, 6).wait()] == [75] * 3
    outcomes = Job(2, program, tmp_path, None).wait()
    assert [each.value for each in outcomes] == [expected] * 2
    output = "".join(each.output for each in outcomes)
    assert "after step 7" in output and ("again, to get to its place" in output) == (
        kind in ("library", "forgets")
    )
    if kind == "library":
        assert [{n % 1 for batch in each for n in batch} for each in expected[1]] == [{0}, {0.25}]
    if kind == "seeks":
        reads = sum(each.output.partition("evaluating")[0].count("read ") for each in outcomes)
        assert reads == sum(map(len, expected[1][1][2:]))


def test_what_is_refused():
    class Whole(IterableDataset):
        def __iter__(self):
            return (number + random.random() for number in EVERY)

    def program():
        run, locked = samestep.Run(lanes=4), Whole()
        locked.lock = threading.Lock()

        def first(dataset, size=8, **options):
            return next(iter(run.loader(dataset, size, split="lanes", **options)))

        def change_in_a_pass():
            for _ in run.loader(library := Library(), 8, split="lanes"):
                library.epoch.value += 1

        for text, call in {
            "The script changed a multiprocessing.Value from 0 to 1": change_in_a_pass,
            "Lanes 0 and 1 begin with the same sample": lambda: first(Whole()),
            "Give shuffle a seed": lambda: first(hugging_face(5, True, None)),
            "multiple of 4, not 6": lambda: first(Asks(), 6),
            "needs no split": lambda: first(torch.ones(9)),
            "no process has a whole batch": lambda: first(Asks()).whole(),
            "Open files and connections in __iter__": lambda: first(locked),
            "may have to move": lambda: first(Asks(), collate_fn=lambda _: object()),
        }.items():
            with pytest.raises(samestep.SamestepError, match=text):
                call()
        if run.is_main:
            with pytest.raises(samestep.SamestepError, match="all must read the loader"):
                first(Asks())
        run.gather(None)

    results(2, program)


def test_a_dataset_that_reads_its_rank_gets_no_notice():
    [outcome] = Job(1, train, Asks()).wait()
    assert outcome.status == 0 and "the rank was read" not in outcome.output
