"""Each process writes its share of a large state, and frozen weights are stored once."""

import errno
import functools
import json
import os
import re
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from large_state import digest_of_state, network, train
from processes import Job, failure, results
from safetensors.torch import load_file
from torch.optim import Adagrad

import samestep
from samestep.checkpoint import contents, exporting, files, folder, share_writer
from samestep.cli import main


@functools.cache
def unbroken(optimizer="AdamW"):
    return results(1, lambda: train(None, 6, optimizer=optimizer, save_every=None))[0][:2]


def size(path):
    return sum(each.stat().st_size for each in path.rglob("*") if each.is_file())


@pytest.mark.parametrize(
    ("optimizer", "transport"), [("AdamW", "auto"), ("AdamW", "network"), ("Adafactor", "auto")]
)
def test_any_count_resumes_what_another_wrote(optimizer, transport, tmp_path):
    for count, steps in (3, 2), (1, 4), (2, 6):
        script = functools.partial(train, tmp_path, steps, optimizer=optimizer)
        ends = results(count, script, transport=transport)
        newest = folder.listed(tmp_path)[-1]
        shares = [sum(p.stat().st_size for p in newest.glob(f"part-{r}-*")) for r in range(count)]
        assert max(shares) < 1.5 * size(newest) / count
        assert (newest / files.TENSORS).stat().st_size < size(newest) / 50
    assert ends == [(*unbroken(optimizer), 4)] * 2


class Signs(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            mean = self.state[each].setdefault("mean", torch.zeros_like(each))
            each.sub_(mean.lerp_(each.grad, 0.1).sign(), alpha=1e-3)


def odd_script(place, steps, oddity):
    with samestep.Run(place, lanes=2, threads=1, save_every=1, keep=1) as run:
        model = torch.nn.Sequential(*(torch.nn.Conv2d(300, 300, (1, 2)) for _ in range(4)))
        is_own = oddity == "one process looks at the state"
        optimizer = Signs(model.parameters(), {}) if is_own else Adagrad(model.parameters())
        if oddity == "the state has another dtype":
            model.bfloat16()
        run.track(model=model, optimizer=optimizer)
        for step in run.range(steps):
            if oddity == "the memory format changes" and step == 1:
                model.to(memory_format=torch.channels_last)
            if is_own and run.is_main:
                optimizer.state[model[2].weight].get("mean")
            batch = run.split(torch.randn(2, 300, 1, 5, dtype=model[0].weight.dtype))
            run.step(lambda x: model(x).square().mean(), batch, optimizer)
        return samestep.digest(model)


@pytest.mark.parametrize(
    "oddity",
    ["one process looks at the state", "the state has another dtype", "the memory format changes"],
)
def test_an_optimizer_s_state_comes_back_as_it_was(oddity, tmp_path):
    def script():
        ends = [odd_script(tmp_path / name, steps, oddity) for name, steps in runs]
        return ends[0] == ends[2]

    runs = ("unbroken", 2), ("stopped", 1), ("stopped", 2)
    assert results(2, script) == [True, True]
    assert list(tmp_path.glob("stopped/checkpoints/*/part-1-*"))


@pytest.mark.parametrize("steps", [2, 4])
def test_state_that_no_step_has_read_outlives_its_checkpoint(steps, tmp_path):
    def script():
        expected = train(tmp_path / "old", 2)[1]
        with samestep.Run(tmp_path / "new", resume=tmp_path / "old", lanes=4, threads=1) as run:
            model = network()
            idle = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
            other = torch.optim.SGD(model[0].parameters())
            run.track(model=model, optimizer=idle)
            for step in run.range(steps):
                run.step(lambda x: model(x).mean(), run.split(torch.ones(4, 16, 3, 3)), other)
                if step == 3:
                    shutil.rmtree(tmp_path / "old")
        shutil.rmtree(tmp_path / "old", ignore_errors=True)
        return digest_of_state(idle) == expected

    assert results(1, script) == [True]


def test_the_folder_of_checkpoints_may_be_a_link(tmp_path):
    (scratch := tmp_path / "far/away/scratch").mkdir(parents=True)
    (tmp_path / "checkpoints").symlink_to(scratch)
    results(1, train, tmp_path, 4)
    assert files.damage(scratch / "step-000000004") is None
    assert results(1, train, tmp_path, 6) == [(*unbroken(), 4)]


def test_without_room_for_a_copy_the_shares_are_written_at_once(tmp_path):
    def script():
        share_writer.free_bytes = lambda _: 0
        seen = []

        def look(run, step, _):
            if step == 2:
                seen.extend(tmp_path.glob(f"checkpoints/*2/part-{run.rank}-*"))

        return train(tmp_path, 4, look) and len(seen)

    assert min(results(2, script)) > 1
    assert results(1, train, tmp_path, 6) == [(*unbroken(), 4)]


def test_room_is_what_a_limit_leaves_beside_the_peak():
    def script():
        Path("/proc/self/clear_refs").write_text("5")
        used = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
        resource.setrlimit(resource.RLIMIT_DATA, (used + (300 << 20),) * 2)
        before = share_writer.free_bytes(1)
        torch.ones(100 << 20, dtype=torch.uint8)
        return before / 2**20, share_writer.free_bytes(1) / 2**20

    assert results(1, script)[0] == pytest.approx((300, 200), abs=40)


def test_frozen_weights_are_stored_once_and_go_with_their_last_checkpoint(tmp_path):
    def edit(_, step, model):
        if step == 4:
            model[3].weight.mul_(2)

    run, copy = tmp_path / "run", tmp_path / "copy"
    results(2, train, run, 4)
    (constant,) = (run / "constants").iterdir()
    assert 0 <= size(run / "constants") - 601 * 601 * 4 < 1000
    shutil.copytree(folder.listed(run)[-1], copy)

    results(1, lambda: train(run, 6, edit, keep=2))
    assert len(list((run / "constants").iterdir())) == 2
    assert [files.damage(each) for each in folder.listed(run)] == [None, None]
    digest = results(1, lambda: train(run, 8, keep=2))[0][0]
    assert not constant.exists()
    assert samestep.load(run, model := network(seed=1)) == 8
    assert samestep.digest(model) == digest

    shutil.rmtree(run)
    assert results(2, lambda: train(tmp_path / "new", 6, resume=copy))[0] == (*unbroken(), 4)


def test_a_damaged_share_is_named_and_the_checkpoint_before_is_used(tmp_path):
    results(2, train, tmp_path, 4)
    with (folder.listed(tmp_path)[-1] / "part-1-0.safetensors").open("r+b") as file:
        file.seek(-5, 2)
        file.write(b"?????")
    first = Job(3, train, tmp_path, 6).wait()[0]
    assert first.value == (*unbroken(), 2), first
    assert "part-1-0.safetensors doesn't match its checksum" in first.output


def test_a_share_that_can_t_be_written_ends_the_run_and_harms_nothing(tmp_path):
    def fill_the_disk(run, step, _):
        put = files.put

        def refuse(path, data):
            if path.match("*4/part-*"):
                raise OSError(errno.ENOSPC, "No space left on device")
            put(path, data)

        if run.rank == 1 and step == 0:
            files.put = refuse

    assert "No space left on device" in failure(2, train, tmp_path, 6, fill_the_disk)
    assert results(1, train, tmp_path, 6) == [(*unbroken(), 2)]


def test_the_parts_are_safetensors_and_an_export_has_the_weights(tmp_path, capsys):
    digest = results(2, train, tmp_path, 2)[0][0]
    for part in tmp_path.glob("*/**/*.safetensors"):
        assert load_file(part)
    for name, load in ("a.safetensors", load_file), ("a.pth", torch.load):
        assert not main(["export", str(tmp_path), "-o", str(tmp_path / name)])
        (model := network(seed=1)).load_state_dict(load(tmp_path / name))
        assert samestep.digest(model) == digest
    capsys.readouterr()
    assert not main(["inspect", str(tmp_path)])
    assert digest in capsys.readouterr().out


@pytest.mark.parametrize(("name", "passes"), [("a.safetensors", 2), ("a.pth", 1)])
def test_an_export_reads_no_weight_for_its_shape(name, passes, tmp_path, monkeypatch, capsys):
    digest = results(1, train, tmp_path, 2)[0][0]
    sizes, read_into = [], contents.read_into
    monkeypatch.setattr(
        contents, "read_into", lambda data, *rest: (sizes.append(len(data)), read_into(data, *rest))
    )
    assert not main(["export", str(tmp_path), "-o", str(tmp_path / name)])
    assert digest in capsys.readouterr().out
    assert 0 < sum(sizes) <= passes * sum(each.nbytes for each in network().state_dict().values())


def test_from_pretrained_opens_an_exported_folder(tmp_path):
    def script():
        import transformers

        with samestep.Run(tmp_path / "run", lanes=1) as run:
            config = transformers.GPT2Config(vocab_size=999, n_embd=128, n_layer=2, n_head=2)
            model = transformers.GPT2LMHeadModel(config)
            optimizer = torch.optim.AdamW(model.parameters())
            run.track(model=model, optimizer=optimizer)
            for _ in run.range(1):
                batch = run.split(torch.randint(999, (2, 8)))
                run.step(lambda x: model(x, labels=x).loss, batch, optimizer)
        exporting.SHARD_BYTES = 1 << 20
        assert not main(["export", str(tmp_path / "run"), "-o", str(tmp_path / "out")])
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
        assert loaded.lm_head.weight is loaded.transformer.wte.weight
        return samestep.digest(loaded) == samestep.digest(model)

    assert results(1, script) == [True]
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 1


@pytest.mark.parametrize("dies", [False, True])
def test_a_stop_that_needs_no_new_save_waits_for_the_one_being_written(dies, tmp_path):
    def script():
        write, share_writer.LAST_PATIENCE_S = share_writer.ShareWriter.write, 0.1

        def slowly(*arguments):
            time.sleep(2 * rank)
            if dies and rank:
                os.kill(os.getpid(), signal.SIGKILL)
            return write(*arguments)

        def score(part):
            os.kill(os.getpid(), signal.SIGTERM)
            return {"seen": samestep.Sum(len(part))}

        share_writer.ShareWriter.write = slowly
        with samestep.Run(tmp_path, lanes=2, threads=1, save_every=2) as run:
            model, rank = torch.nn.Linear(1200, 1200), int(os.environ["RANK"])
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            data, test = (run.loader(torch.randn(12, 1200), 2) for _ in range(2))
            run.track(model=model, optimizer=optimizer, data=data)
            batches = data.forever()
            for phase in "first", "second":
                for _ in run.range(2, name=phase):
                    run.step(lambda part: model(part).square().mean(), next(batches), optimizer)
                run.evaluate(score, test)

    outcomes = Job(2, script).wait()
    assert [each.status for each in outcomes] == ([1, -9] if dies else [75, 75]), outcomes[0].output
    assert [folder.order(each)[0] for each in folder.listed(tmp_path)] == ([] if dies else [2])
