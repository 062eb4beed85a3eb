"""A plain loop body in `run.parts`, against `run.backward` and against plain PyTorch."""

import json
import math
import os
import signal

import pytest
import torch
import torch.nn.functional as F
from processes import Job, failure, results, same_everywhere
from torch import nn
from torch.utils.data import TensorDataset

import samestep
from samestep import Cat, Mean, SamestepError, Sum

LAYOUTS = [(1, "alone"), (2, "shared"), (3, "network")]


def data(count=26):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(count, 5, generator=generator)
    return TensorDataset(x, torch.randint(3, (count,), generator=generator))


def set_up(*layers, folder=None, size=26, **options):
    """The passes end with a batch of 2 or 6 samples, for 4 lanes."""
    run = samestep.Run(folder, lanes=4, progress=False, **options)
    model = nn.Sequential(nn.Linear(5, 8), *layers, nn.Tanh(), nn.Linear(8, 3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    train = run.loader(data(size), batch_size=8, shuffle=True)
    run.track(model=model, optimizer=optimizer, train=train)
    return run, model, optimizer, train


def masked(model, x, y):
    return Mean(F.cross_entropy(model(x), y, ignore_index=0), (y != 0).sum())


LOSSES = {
    "plain": lambda model, x, y: F.cross_entropy(model(x), y),
    "Mean": masked,
    "Sum": lambda model, x, y: Sum(F.cross_entropy(model(x), y, reduction="none")),
    "continue": lambda model, x, y: F.cross_entropy(model(x), y) if y[0] else None,
}


def test_the_gradient_has_the_bits_of_run_backward():
    def fit(name, in_loop, precision, size):
        run, model, optimizer, train = set_up(nn.Dropout(0.3), size=size, precision=precision)
        losses = []
        for _ in run.epochs(2):
            for batch in train:
                if not in_loop:
                    losses.append(run.backward(lambda p: LOSSES[name](model, *p), batch).loss)
                for x, y in run.parts(batch) if in_loop else ():
                    if (loss := LOSSES[name](model, x, y)) is None:
                        continue
                    loss.backward()
                losses += [run.figures().get("loss", math.nan)] * in_loop
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
        return samestep.digest(model), losses

    def job():
        digests = []
        cases = [(name, "fp32", size) for name in LOSSES for size in (26, 30)]
        for name, *rest in [*cases, ("plain", "bf16", 30), ("Mean", "fp16", 30)]:
            (ours, losses), (theirs, expected) = (fit(name, way, *rest) for way in (True, False))
            assert ours == theirs, (name, rest)
            assert losses == pytest.approx(expected, rel=1e-6, nan_ok=True)
            digests.append(ours)
        return digests

    assert len(set(same_everywhere(job, layouts=LAYOUTS))) == 10


def two_calls(model, x, y):
    logits = model(x)
    F.cross_entropy(logits, y).backward(retain_graph=True)
    logits.square().mean().backward(inputs=list(model[0].parameters()))


def with_a_seed(model, x, y):
    losses = F.cross_entropy(model(x), y, reduction="none")
    losses.backward(torch.full_like(losses, 1 / len(y)))


def adversarial(model, x, y):
    x = x.clone().requires_grad_()
    F.cross_entropy(model(x), y).backward(inputs=[x])
    F.cross_entropy(model(x.detach() + 0.1 * x.grad.sign()), y).backward()


def checkpointed(model, x, y):
    hidden = torch.utils.checkpoint.checkpoint(model[1:], model[0](x), use_reentrant=True)
    torch.autograd.backward([F.cross_entropy(hidden, y), hidden.mean()])


def compiled(model, x, y):
    F.cross_entropy(torch.compile(model, backend="eager")(x), y).backward()


def test_other_bodies_give_the_whole_batch_s_gradient():
    def job():
        run, model, _, _ = set_up()
        x, y = data(10).tensors
        found = []
        for body in (two_calls, with_a_seed, adversarial, checkpointed, compiled):
            body(model, x, y)
            expected = [each.grad * 2 for each in model.parameters()]
            for part in run.parts(run.split((x, y))):
                body(model, *part)
            torch.testing.assert_close([each.grad for each in model.parameters()], expected)
            found.append(samestep.digest({k: v.grad for k, v in model.named_parameters()}))
            model.zero_grad()
        return found

    same_everywhere(job, layouts=LAYOUTS)


def with_a_scaler(folder, stop_in=None):
    run, model, optimizer, train = set_up(nn.Dropout(0.1), folder=folder, best=("right", "max"))
    scaler, test = torch.amp.GradScaler("cpu", init_scale=2.0**19), run.loader(data(11), 5)
    run.track(scaler=scaler)
    for epoch in run.epochs(3):
        model.train()
        for batch in train:
            for x, y in run.parts(batch):
                with torch.autocast("cpu", torch.half):
                    loss = F.cross_entropy(model(x), y)
                scaler.scale(loss).backward()
                run.record(samples=Sum(len(y)))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if stop_in == ("training", epoch, batch.index):
                os.kill(os.getpid(), signal.SIGTERM)
        trained = run.figures()
        model.eval()
        with torch.no_grad():
            for batch in test:
                for x, y in run.parts(batch):
                    run.record({"right": model(x).argmax(1) == y})
                if stop_in == ("evaluation", epoch, batch.index):
                    os.kill(os.getpid(), signal.SIGTERM)
        run.log({**trained, **run.figures()})
    return samestep.digest(model), scaler.get_scale()


def test_a_scaler_and_the_figures_go_on_after_stops_in_training_and_in_evaluation(tmp_path):
    def rows(name):
        lines = (tmp_path / name / "metrics.jsonl").read_text().splitlines()
        return [{**json.loads(line), "time": 0} for line in lines]

    [(digest, scale)] = results(1, with_a_scaler, tmp_path / "whole")
    assert scale < 2.0**19
    assert all(row["samples"] == 26 and row["loss"] < 2 for row in rows("whole"))
    for count, stop in ((2, ("training", 0, 1)), (3, ("evaluation", 1, 0))):
        outcomes = Job(count, with_a_scaler, tmp_path / "stopped", stop).wait()
        assert {each.status for each in outcomes} == {75}, outcomes
    assert "after step 8" in outcomes[0].output
    assert results(2, with_a_scaler, tmp_path / "stopped")[0] == (digest, scale)
    assert rows("stopped") == rows("whole")


def test_an_evaluation_gives_the_whole_set_s_figures_and_changes_no_training():
    def job(evaluates):
        run, model, optimizer, train = set_up(nn.Dropout(0.3))
        test, (inputs, labels) = run.loader(data(11), 5), data(11).tensors
        for batch in train:
            for x, y in run.parts(batch):
                F.cross_entropy(model(x), y).backward()
            optimizer.step()
            with torch.inference_mode():
                for each in test if evaluates else ():
                    for x, y in run.parts(each):
                        logits = model.eval()(x)
                        run.record(loss=F.cross_entropy(logits, y), labels=Cat(y))
                if evaluates:
                    figures, expected = run.figures(), F.cross_entropy(model(inputs), labels)
                    assert figures["loss"] == pytest.approx(expected.item(), rel=1e-6)
                    assert figures["labels"].equal(labels)
            model.train()
            model[0].bias.data += torch.randn(8)
        return samestep.digest(model), run.steps, run.figures()

    assert results(3, job, True)[2] == results(1, job, False)[0]


def test_what_cannot_work_is_refused_alike_on_every_count():
    def job():
        run, model, optimizer, train = set_up()
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        before, batch = samestep.digest(model), next(iter(train))

        def two_counts(loss):
            Mean(loss, 1).backward(retain_graph=True)
            Mean(loss, 2).backward()

        for words, act in [
            ("Move that below the inner loop", lambda loss: (loss.backward(), optimizer.step())),
            ("Move that below the inner loop", lambda loss: model.zero_grad()),
            (".grad was used", lambda loss: nn.utils.clip_grad_norm_(model.parameters(), 1)),
            (r"run.backward\(loss, batch\)", samestep.all_reduce),
            ("dist.all_reduce", lambda loss: torch.distributed.all_reduce(loss.detach())),
            ("inside a run.parts loop", lambda loss: run.figures()),
            ("same count", two_counts),
            ("autograd.grad", lambda loss: loss.backward(create_graph=True)),
            ("doesn't take later", lambda loss: torch.autograd.backward(loss, later=True)),
            ("recorded twice", lambda loss: (run.record(a=1), run.record(a=2))),
            ("Use run.record there", lambda loss: run.state.update(seen=loss.item())),
            ("run.log was called inside", lambda loss: run.log({"loss": loss})),
            ("is shared by a process's lanes", lambda loss: [loss.backward() for _ in "12"]),
            ("Step the scheduler below", lambda loss: scheduler.step()),
        ]:
            with pytest.raises(SamestepError, match=words):
                for x, y in run.parts(batch):
                    act(F.cross_entropy(model(x), y))
        for x, y in run.parts(batch):  # an option of a later torch, which is off
            torch.autograd.backward(F.cross_entropy(model(x), y), later=False)
        assert all(each.grad is not None for each in model.parameters())
        optimizer.zero_grad()
        losses = [F.cross_entropy(model(x), y) for x, y in run.parts(batch)]
        optimizer.step()  # all lanes may leave their part out
        sum(losses).backward()
        with pytest.raises(SamestepError, match="No lane called backward"):
            optimizer.step()
        optimizer.zero_grad()
        with pytest.raises(SamestepError, match="belongs inside"):
            run.record(a=1)
        for x, y in run.parts(batch):
            (F.cross_entropy(model(x), y) / (samestep.lane().index != 2)).backward()
        with pytest.raises(SamestepError, match=r"NaN or infinite in step \d, in lane 2"):
            optimizer.step()
        optimizer.zero_grad()
        optimizer.step()
        assert "grad" not in vars(nn.Parameter)
        return samestep.digest(model) == before

    assert results(1, job) + results(4, job) == [True] * 5


@pytest.mark.parametrize(("count", "then"), [(1, "step"), (4, "step"), (2, "end")])
def test_break_is_refused(count, then):
    def job():
        run, model, optimizer, train = set_up()
        for x, y in run.parts(next(iter(train))):
            F.cross_entropy(model(x), y).backward()
            break
        if then == "step":
            optimizer.step()
            print("it has stepped")

    output = failure(count, job)
    assert "To leave out one part, use `continue`" in output
    assert "it has stepped" not in output


def test_buckets_leave_during_the_body_s_backward():
    def job():
        from samestep.parallel.exchange import Exchange

        run, events, start = samestep.Run(lanes=2), [], Exchange.start
        Exchange.start = lambda *arguments: (events.append("bucket"), start(*arguments))[1]
        run.track(model=(model := nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(6)))))
        model[0].weight.register_hook(lambda _: events.append("first layer"))
        for x in run.parts(run.split(torch.ones(2, 1024))):
            model(x).mean().backward()
        return events

    assert all(events[0] == "bucket" for events in results(2, job, transport="network"))


def test_several_optimizers_in_one_step_equal_plain_pytorch():
    def job(is_plain):
        run, model, _, _ = set_up()
        pair = [torch.optim.Adam(model[0].parameters()), torch.optim.SGD(model[2].parameters(), 1)]
        x, y = data(10).tensors
        for clip in (0.05, 0, 0.05):
            if not is_plain:
                run.step(lambda p: LOSSES["plain"](model, *p), run.split((x, y)), pair, clip=clip)
                continue
            F.cross_entropy(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), clip or math.inf)
            for each in pair:
                each.step()
            model.zero_grad()
        return torch.cat([each.flatten() for each in model.parameters()]).tolist()

    [plain] = results(1, job, True)
    assert same_everywhere(job, False, layouts=LAYOUTS) == pytest.approx(plain, abs=1e-6)


def test_a_body_that_a_resume_runs_again_on_other_processes(tmp_path):
    def job(folder, stop_at=None):
        run, model, optimizer, _ = set_up(nn.Dropout(0.1), folder=folder)
        drawn = torch.randn(8, 5)
        for step in run.range(6):
            for x in run.parts(run.split(drawn)):
                (loss := model(x).square().mean()).backward()
            assert loss.isfinite()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                for x in run.parts(run.split(drawn)):  # as a teacher's pass, it hides no figure
                    model(x)
            assert "loss" in run.figures()
            drawn = torch.randn(8, 5)
            if step == stop_at:
                run.save()
                return None
        return samestep.digest(model)

    results(1, job, tmp_path / "stopped", 3)
    assert results(3, job, tmp_path / "stopped") == results(1, job, tmp_path / "whole") * 3


def test_an_untracked_scaler_is_found_and_a_forgotten_no_grad_is_refused():
    def job():
        run, model, _, train = set_up()
        scaler, batch = torch.amp.GradScaler("cpu"), next(iter(train))
        for x, y in run.parts(batch):
            scaler.scale(F.cross_entropy(model(x), y)).backward()
        assert run.figures()["loss"] < 10
        with pytest.raises(samestep.SamestepError, match="no_grad"):
            for x, y in run.parts(batch):
                run.record(loss=F.cross_entropy(model(x), y))

    results(2, job)


def test_below_the_loop_the_main_process_has_the_variables_of_lane_0():
    def program():
        run, model, optimizer, train = set_up(size=24)
        seen = []
        for batch in train:
            for x, y in run.parts(batch):
                loss = F.cross_entropy(model(x), y)
                loss.backward()
            # With the same weights, so it is the same loss.
            assert loss.item() == F.cross_entropy(model(x), y).item()
            seen.append((loss.item(), y.tolist()))
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            for x, _ in run.parts(run.split(data(8).tensors)):
                top = x.max().item()
        return seen, top

    alone = results(1, program)[0]
    assert alone[1] == data(8).tensors[0][:2].max().item()
    assert results(2, program)[0] == results(4, program)[0] == alone
