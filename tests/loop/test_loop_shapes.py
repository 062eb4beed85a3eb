"""Accumulation, loops counted in steps, early stopping and sparse gradients."""

import pytest
import torch
import torch.nn.functional as F
from loop_checks import classifier, one_result, points
from processes import results
from torch import nn

import samestep


def accumulate(out):
    run = samestep.Run(out, lanes=4)
    loader = run.loader(points(), 7, shuffle=True)
    run.track(loader=loader)
    model, optimizer, loss = classifier(run)
    for _ in run.epochs(2):
        for batch in loader:
            run.backward(lambda part: loss(part) / 4, batch)
            if run.steps % 4 == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
    return samestep.digest(model), int(optimizer.state[model[0].weight]["step"])


def test_a_stop_between_two_backward_calls_keeps_the_pending_gradient(tmp_path):
    assert one_result(tmp_path, accumulate, stops=[2, 4, 2])[1] == 3


def in_steps(out, calls_a_step):
    run = samestep.Run(out, lanes=4)
    loader = run.loader(points(), 16, shuffle=True)
    model, optimizer, loss = classifier(run)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=8)
    run.track(loader=loader, schedule=schedule)
    batches = loader.forever()
    for step in run.range(8):
        for _ in range(calls_a_step):
            run.backward(loss, next(batches))
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        run.state.setdefault("done", []).append(step)
    return samestep.digest(model), run.state["done"], run.steps


@pytest.mark.parametrize("calls_a_step", [1, 2])
def test_a_loop_counted_in_steps_goes_across_passes(tmp_path, calls_a_step):
    _, done, batches = one_result(tmp_path, in_steps, calls_a_step, stops=[3, 2])
    assert (done, batches) == ([*range(8)], 8 * calls_a_step)


def stop_early(out):
    run = samestep.Run(out, lanes=4)
    inputs, labels = points().tensors
    train = run.loader(points(), 20, shuffle=True)
    # The better the model learns, the worse it does on these.
    valid = run.loader(torch.utils.data.TensorDataset(inputs, (labels + 1) % 3), 15)
    model, optimizer, loss = classifier(run)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
    run.track(train=train, plateau=plateau)
    scores = run.state.setdefault("scores", [])
    for _ in run.epochs(50):
        for batch in train:
            run.step(loss, batch, optimizer)
        scores.append(run.evaluate(lambda part: {"loss": loss(part)}, valid)["loss"])
        plateau.step(scores[-1])
        if len(scores) - scores.index(min(scores)) > 5:
            break
    return samestep.digest(model), len(scores), optimizer.param_groups[0]["lr"]


def test_early_stopping_and_a_plateau_schedule_decide_alike(tmp_path):
    found = one_result(tmp_path, stop_early, stops=[3, 5])
    assert found[1:] == (6, 0.03 / 4)
    assert results(2, stop_early, tmp_path / "resumed")[0] == found


def sparse(out):
    run = samestep.Run(out, lanes=4)
    words, labels = torch.randint(30, (40, 3)), torch.randn(40, 1)
    loader = run.loader(torch.utils.data.TensorDataset(words, labels), 9, shuffle=True)
    embed, head = nn.EmbeddingBag(50, 4, sparse=True), nn.Linear(4, 1)
    model, first = nn.Sequential(embed, head), embed.weight.detach().clone()
    rows, dense = torch.optim.SparseAdam(embed.parameters()), torch.optim.Adam(head.parameters())
    run.track(model=model, rows=rows, dense=dense, loader=loader)

    def loss(part):
        return F.mse_loss(model(part[0]), part[1])

    for _ in run.epochs(2):
        for batch in loader:
            if batch.index == 0:
                run.step(loss, batch, rows, clip=0.1)
                continue
            (wanted,) = torch.autograd.grad(loss(batch.whole()), embed.weight)
            wanted = wanted if embed.weight.grad is None else wanted + embed.weight.grad
            run.backward(loss, batch)
            assert embed.weight.grad.is_sparse
            torch.testing.assert_close(embed.weight.grad.to_dense(), wanted.to_dense())
            if batch.index % 2 == 0:
                for optimizer in (rows, dense):
                    optimizer.step()
                    optimizer.zero_grad()
    changed = (embed.weight != first).any(1).nonzero().flatten()
    return samestep.digest(model), changed.tolist() == words.unique().tolist()


def test_sparse_gradients_stay_sparse_and_change_only_their_rows(tmp_path):
    assert one_result(tmp_path, sparse, stops=[2, 5])[1]


def test_a_kept_batch_counts_once_in_each_iteration():
    def script():
        run = samestep.Run(lanes=4)
        _, optimizer, loss = classifier(run)
        batch = next(iter(run.loader(points(), 8)))
        for _ in run.range(5):
            run.step(loss, batch, optimizer)
            run.step(loss, batch, optimizer)
        return run.steps

    assert results(2, script) == [5, 5]
