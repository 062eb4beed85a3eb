"""The checks of docs/clusters.md."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from example_jobs import SCRIPT, fit, fit_in, in_plain_torch, on, starts_jobs
from processes import free_port
from small_model import Plain, is_close, loss_of, network

import samestep


def launching(example):
    found = example(samestep=samestep, fit=fit)
    torch.testing.assert_close(found["result"], in_plain_torch()[0])
    assert Path("runs/notebook/logs/process-1.log").exists()


launching.processes = 1


@starts_jobs
def on_two_hosts(example):
    """Two launchers on one machine are hosts to each other."""
    Path("train.py").write_text(SCRIPT.format(folder="run"))
    replacements = {"-n 8": "-n 1", "node0:29400": f"127.0.0.1:{free_port()}"}
    with ThreadPoolExecutor() as hosts:
        list(hosts.map(lambda _: example(replacements=replacements), range(2)))
    assert Path("run/logs/process-1.log").exists()
    samestep.load("run", model := torch.nn.Linear(4, 1))
    assert torch.equal(model.weight, on(1, fit_in, "alone"))


def compressed(example):
    run, model, plain = example(samestep=samestep)["run"], network(), Plain(16)
    run.track(model=model)
    run.backward(loss_of(model), run.split(plain.whole))
    plain.loss(plain.whole).backward()
    assert is_close(model.weight.grad, plain.model.weight.grad, atol=0.02)
    assert torch.equal(model.weight.grad, model.weight.grad.bfloat16().float())
