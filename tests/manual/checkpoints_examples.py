"""The checks of docs/checkpoints.md."""

import re
from pathlib import Path

import pytest
import torch
from example_jobs import fit, fit_in, in_plain_torch, inside, line, on, starts_jobs
from loop_checks import stop

import samestep


@starts_jobs
def stop_and_resume(example):
    def script():
        return samestep.digest(example()["model"])

    unbroken = on(1, script, folder="unbroken")
    stop(2, 11, inside, "resumed", script)
    assert Path("resumed/runs/line/checkpoints/step-000000011").is_dir()
    assert on(3, script, folder="resumed") == unbroken
    rows = [Path(each, "runs/line/metrics.jsonl").read_text() for each in ("unbroken", "resumed")]
    assert rows[0] == rows[1] and rows[0].count("mean loss so far") == 4


def longer_schedule(example):
    def rates(run, epochs):
        names, found = line(run), []
        optimizer = names["optimizer"]
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=epochs)
        run.track(scheduler=scheduler)
        for _ in run.epochs(epochs):
            found.append(optimizer.param_groups[0]["lr"])
            for batch in names["train"]:
                run.step(names["loss"], batch, optimizer)
            scheduler.step()
        return found

    first = rates(samestep.Run("runs/line", lanes=4), 4)
    curve = 0.05 * (1 + torch.cos(torch.pi * torch.arange(8) / 8)) / 2
    found = rates(example(samestep=samestep)["run"], 8)
    assert found == pytest.approx(first + curve[4:].tolist(), 1e-5)


def going_back(example):
    fit_in("runs/line", epochs=8)
    with example(samestep=samestep)["run"] as run:
        assert run.steps == 24
        torch.testing.assert_close(fit(run, 7), in_plain_torch(7)[0])
    aside = Path("runs/line/set-aside")
    assert sorted(each.name[:14] for each in aside.glob("step-*")) == [
        "step-000000028",
        "step-000000032",
    ]
    assert len(list(aside.glob("step-000000032*/metrics.jsonl"))) == 1
    with example(samestep=samestep)["run"] as run:
        assert run.steps == 28  # it goes back only once


def loading(example):
    with samestep.Run("runs/best", lanes=2, best=("error", "min")) as run:
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        run.track(model=model, optimizer=optimizer)
        for step in run.range(6):
            run.log({"error": abs(step - 3)}, show=False)
            run.step(lambda x: -model(x).mean(), run.split(torch.ones(2, 1)), optimizer)
    found = example(samestep=samestep, model=model)
    assert (found["step"], model.weight.item()) == (3, 3.0)


loading.processes = 1


@starts_jobs
def exporting(example):
    on(1, fit_in, "runs/line")
    assert re.findall(r"^step-0*(\d+) +ok", example(), re.M) == ["4", "8"]
    model = torch.nn.Linear(4, 1)
    model.load_state_dict(torch.load("line.pth"))
    torch.testing.assert_close(model.weight.detach(), in_plain_torch()[0])


@starts_jobs
def in_a_bucket(example):
    """Against an S3 server on loopback."""
    from object_store import object_store

    def script(epochs):
        with example(samestep=samestep)["run"] as run:
            return run.steps, fit(run, epochs)

    with object_store(Path("cache").absolute()) as store:
        store.client.create_bucket(Bucket="my-bucket")
        on(1, script, 1, environment=store.environment)
        other_disk = {**store.environment, "XDG_CACHE_HOME": str(Path("other").absolute())}
        began_at, weight = on(2, script, 2, environment=other_disk)
    assert began_at == 4
    torch.testing.assert_close(weight, in_plain_torch()[0])
