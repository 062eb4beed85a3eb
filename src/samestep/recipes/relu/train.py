"""The ReLU recipe: shows the sums, checks the gradient against plain autograd, and trains."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import samestep
from samestep.nn import AllReduceReLU
from samestep.recipes import outputs


class TwoLayers(nn.Module):
    def __init__(self, use_first_sum: bool) -> None:
        super().__init__()
        self.use_first_sum = use_first_sum
        self.fc1, self.fc2, self.fc3 = nn.Linear(10, 10), nn.Linear(10, 5), nn.Linear(5, 5)
        self.relu1, self.relu2 = AllReduceReLU(), AllReduceReLU()

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The output, and each `AllReduceReLU`'s input and result."""
        first = self.fc1(x)
        first_sum = self.relu1(first)
        second = self.fc2(first_sum if self.use_first_sum else F.relu(first))
        second_sum = self.relu2(second)
        return self.fc3(second_sum), [first, first_sum, second, second_sum]

    def plain(self, x: torch.Tensor, lanes: int) -> torch.Tensor:
        """The same function of the whole batch, with the lanes as a dimension and no collective."""
        first = F.relu(self.fc1(x.view(lanes, -1, 10)))
        if self.use_first_sum:
            first = first.sum(0).expand_as(first)
        second = F.relu(self.fc2(first))
        output: torch.Tensor = self.fc3(second.sum(0).expand_as(second))
        return output.flatten(0, 1)


def main(options: argparse.Namespace) -> None:
    # The loop logs single steps' losses, and not means: every step has the same batch.
    with outputs.open_run(options, default_lanes=2, resume=options.resume, log_every=None) as run:
        train(run, options)


def train(run: samestep.Run, options: argparse.Namespace) -> None:
    rows = options.batch_size or 20 * run.lanes
    if rows % run.lanes:
        raise samestep.SamestepError(
            f"The sums need lanes of equal size. Make --batch-size a multiple of {run.lanes}."
        )
    model = TwoLayers(options.first_sum == "used").to(run.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=options.lr)
    inputs = torch.ones(rows, 10) if options.inputs == "ones" else torch.randn(rows, 10)
    inputs, targets = inputs.to(run.device), torch.randn(rows, 5).to(run.device)
    run.track(model=model, optimizer=optimizer)
    outputs.keep_flags(run, options, "first_sum", "inputs", "batch_size", "lr")
    outputs.introduce(run, options, "relu", model)
    batch = run.split((inputs, targets))

    def loss(part: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        return F.mse_loss(model(part[0])[0], part[1])

    def checked_step() -> samestep.Result:
        """`run.step` taken apart, to look at the gradient before the update."""
        plain_loss = F.mse_loss(model.plain(inputs, run.lanes), targets)
        expected = torch.autograd.grad(plain_loss, list(model.parameters()))
        result = run.backward(loss, batch)
        if result.skipped:
            run.print("no gradient to compare: the first one overflowed in fp16")
        else:
            report_error(run, model, expected)
        optimizer.step()
        optimizer.zero_grad()
        return result

    if run.steps == 0:
        show_sums(run, model, batch)
    for step in run.range(options.steps):
        result = checked_step() if step == 0 else run.step(loss, batch, optimizer)
        if run.steps == 1 or run.steps % options.log_every == 0:
            run.log({"train/loss": result.loss})
    outputs.save_weights(run, model, Path(options.out))


def show_sums(run: samestep.Run, model: TwoLayers, batch: samestep.Batch) -> None:
    def first_rows(part: tuple[torch.Tensor, torch.Tensor]) -> dict[str, samestep.Cat]:
        seen = model(part[0])[1]
        return {str(i): samestep.Cat(F.relu(each[:1, :5])) for i, each in enumerate(seen)}

    seen = run.evaluate(first_rows, [batch])
    for number in range(2):
        run.print(f"sum {number + 1}, first row and first 5 units:")
        for lane in range(run.lanes):
            before, after = (
                " ".join(f"{value:6.3f}" for value in seen[str(2 * number + i)][lane])
                for i in (0, 1)
            )
            run.print(f"  lane {lane}  before {before}   after {after}")


def report_error(run: samestep.Run, model: TwoLayers, expected: tuple[torch.Tensor, ...]) -> None:
    got = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
    wanted = torch.cat([gradient.flatten() for gradient in expected])
    error = float((got - wanted).norm() / wanted.norm())
    run.print(f"gradient error against plain autograd on the whole batch: {error:.1e} (relative)")
    run.log({"gradient/error": error}, show=False)
