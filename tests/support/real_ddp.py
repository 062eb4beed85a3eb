"""Trains one program under real DDP and under samestep, for rule 1: a lane is a rank.

A program has `build()`, which makes its model, `loss(model, part)` and `batch(step)`. It may
have `between(model, step)`, which the loop calls after each step.
"""

import contextlib
import os
import signal

import torch
import torch.distributed as dist
from processes import Job, results
from torch import nn

import samestep

STEPS = 4


def _optimizer(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.05, momentum=0.9)


def _outcome(model):
    tensors = dict([*model.named_parameters(), *model.named_buffers(remove_duplicate=False)])
    return {name: each.detach().clone() for name, each in tensors.items()}


def _between(program, model, step):
    if hasattr(program, "between"):
        program.between(model, step)


class _Loss(nn.Module):
    def __init__(self, program, model):
        super().__init__()
        self.model, self.loss = model, program.loss

    def forward(self, part):
        return self.loss(self.model, part)


def under_ddp(programs):
    dist.init_process_group("gloo")
    outcomes = []
    for program in programs:
        torch.manual_seed(0)
        model = program.build()
        options = getattr(program, "ddp_options", {})
        wrapped = nn.parallel.DistributedDataParallel(_Loss(program, model), **options)
        optimizer = _optimizer(model)
        for step in range(STEPS):
            optimizer.zero_grad()
            wrapped(program.batch(step).chunk(dist.get_world_size())[dist.get_rank()]).backward()
            optimizer.step()
            _between(program, model, step)
        outcomes.append(_outcome(model))
    # If DDP's reducer outlives the group, it joins gloo's threads while it holds the GIL, and one
    # of them may be waiting for the GIL.
    del wrapped
    dist.destroy_process_group()
    return outcomes


def _train(program, lanes, folder, stop_at):
    audit_every = 1 if os.environ["WORLD_SIZE"] == "3" and not folder else None
    with samestep.Run(
        folder, lanes=lanes, threads=1, progress=False, audit_every=audit_every
    ) as run:
        torch.manual_seed(0)
        with run.lanes_as_ranks():
            model = program.build()
        optimizer = _optimizer(model)
        run.track(model=model, optimizer=optimizer)
        for step in run.range(STEPS):
            if step + 1 == stop_at:
                os.kill(os.getpid(), signal.SIGTERM)
            run.step(
                lambda part: program.loss(model, part), run.split(program.batch(step)), optimizer
            )
            _between(program, model, step)
    return _outcome(model)


def under_samestep(programs, lanes, folder=None, stop_at=None):
    outcomes = []
    for number, program in enumerate(programs):
        with contextlib.suppress(*[SystemExit] * bool(stop_at)):
            outcomes.append(_train(program, lanes, folder and folder / str(number), stop_at))
    return outcomes


def compare(programs, lanes, folder, tolerance=1e-10):
    """Equal to DDP; and one digest on every process of 1, 2 and 3, with audits and over a resume.

    It returns what the one process printed.
    """
    (alone,) = Job(1, under_samestep, programs, lanes).wait()
    assert alone.status == 0, alone.output
    for program, ours, theirs in zip(
        programs, alone.value, results(lanes, under_ddp, programs)[0], strict=True
    ):
        torch.testing.assert_close(
            ours, theirs, rtol=0, atol=tolerance, msg=lambda text, p=program: f"{p}: {text}"
        )
    others = results(3, under_samestep, programs, lanes, transport="network")
    assert results(3, under_samestep, programs, lanes, folder, 2) == [[]] * 3
    others += results(2, under_samestep, programs, lanes, folder)
    for outcomes in others:
        for program, first, other in zip(programs, alone.value, outcomes, strict=True):
            assert samestep.digest(other) == samestep.digest(first), program
    return alone.output
