"""What DDP can't show: lane 0's state is kept, a trained weight is refused, and the cost."""

import copy

import numpy as np
import pytest
import torch
from processes import Job, results, same_everywhere
from torch import nn
from torch.distributions import Normal

import samestep
from samestep.base import compat


def start(model, lanes=4, **options):
    run = samestep.Run(lanes=lanes, **options)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    run.track(model=model, optimizer=optimizer)
    return lambda fn: run.step(fn, run.split(torch.arange(2.0 * lanes).view(-1, 2)), optimizer)


def holder():
    model = nn.Linear(2, 1)
    model.frozen = nn.Parameter(torch.zeros(5000), requires_grad=False)
    model.swapped = nn.Parameter(torch.zeros(1), requires_grad=False)
    model.register_buffer("table", torch.from_numpy(np.zeros(5000, np.float32)))
    model.numbers, model.total, model.doomed = [], 0, "here"
    return model


def write(model, x):
    lane = samestep.lane().index + 1
    model.frozen.data.numpy()[7] += lane
    model.swapped = nn.Parameter(model.swapped + lane, requires_grad=False)
    model.table[lane] += 1
    model.numbers.append(lane)
    model.total += lane
    if lane > 1:
        model.extra = lane
    elif hasattr(model, "doomed"):
        del model.doomed
    return {"loss": model(x).mean(), "seen": samestep.Cat([len(model.numbers), model.total])}


def held(model):
    tensors = model.frozen[7], model.swapped, model.table[1], model.table.sum()
    present = hasattr(model, "extra"), hasattr(model, "doomed")
    return [float(each) for each in tensors], model.numbers, model.total, present


@pytest.mark.parametrize("pauses", [False, True])
def test_each_lane_keeps_its_attributes_and_the_script_sees_lane_0_s(pauses):
    def job():
        step = start(model := holder())

        def fn(x):
            returned = write(model, x)
            if pauses:
                samestep.all_reduce(x)
                assert model.numbers[-1] == samestep.lane().index + 1
                assert model.table[model.numbers[-1]] > 0
            return returned

        seen = [step(fn).metrics["seen"] for _ in range(2)]
        return seen, held(model)

    seen, kept = same_everywhere(job)
    assert seen == [[1, 1, 1, 2, 1, 3, 1, 4], [2, 2, 2, 4, 2, 6, 2, 8]]
    assert kept == ([2, 2, 2, 2], [1, 1], 2, (False, False))


@pytest.mark.parametrize("lanes", [1, 4])
def test_a_step_that_is_skipped_or_raises_leaves_no_write(lanes):
    def job():
        step = start(model := holder(), lanes, skip_nonfinite=True)
        before = copy.deepcopy(held(model))
        assert step(lambda x: write(model, x)["loss"] * torch.nan).skipped
        with pytest.raises(KeyError):
            step(lambda x: write(model, x)["missing"])
        return held(model) == before

    assert all(results(min(lanes, 2), job))


def test_every_write_to_a_trained_parameter_is_refused_by_name_and_undone():
    def job():
        step = start(model := nn.Sequential(nn.Linear(2, 5000)))
        layer, before = model[0], samestep.digest(model)
        alias = layer.weight.data
        writes = [
            lambda: layer.weight.data[4000].zero_(),
            lambda: alias.mul_(2),
            lambda: layer.weight.detach().clamp_(0, 1),
            lambda: setattr(layer.weight, "data", layer.weight.data + 1),
            lambda: setattr(layer, "weight", nn.Parameter(layer.weight + 1)),
        ]
        for each in writes:
            with pytest.raises(samestep.SamestepError, match=r"parameter model\.0\.weight"):
                step(lambda x, each=each: (each(), model(x).mean())[1])
            assert samestep.digest(model) == before

    results(2, job)


def test_a_kernel_that_only_takes_a_writable_address_is_no_write():
    def job():
        step = start(model := nn.LSTM(2, 64))
        for _ in range(5):
            step(lambda x: model(x[None])[0].square().mean())
        return samestep.digest(model)

    assert len(set(results(2, job))) == 1


def test_a_write_is_found_where_torch_s_lazy_copy_is_made_at_once():
    def job():
        torch._lazy_clone = torch.clone
        model = nn.Linear(2, 1)
        model.register_buffer("seen", torch.zeros(100, 100))
        step = start(model)
        for _ in range(6):
            step(lambda x: model(x).mean() * model.seen.data.add_(1).sum().sign())
        return model.seen[0, 0].item()

    assert results(1, job) == [6]


def test_what_is_not_written_is_neither_copied_nor_sent():
    def job():
        model = nn.Linear(2, 1)
        model.register_buffer("table", torch.randn(1 << 20))
        model.frozen = nn.Parameter(torch.randn(1 << 20), requires_grad=False)
        step = start(model)

        def fn(x):
            return model(x).mean() * model.table[5] * model.frozen[:9].sum()

        step(fn)
        addresses = list(map(compat.data_address, (model.table, model.frozen)))
        with torch.profiler.profile(profile_memory=True, record_shapes=True) as profile:
            for _ in range(17):
                step(fn)
        assert addresses == list(map(compat.data_address, (model.table, model.frozen)))
        names = {event.name for event in profile.events() if [1 << 20] in event.input_shapes}
        assert "aten::_lazy_clone" in names and not names & {"aten::copy_", "aten::equal"}
        return max(event.cpu_memory_usage for event in profile.events())

    assert max(results(2, job)) < 1 << 16


def test_a_late_write_to_memory_that_has_no_copy_is_refused():
    def job():
        step = start(model := holder())
        for _ in range(3):
            step(lambda x: model(x).mean())
        step(lambda x: model(x).mean() + model.table.add_(1).sum())

    assert "fn wrote model.table" in Job(1, job).wait()[0].error


def test_a_write_to_a_large_array_is_refused():
    def job():
        step, array = start(model := nn.Linear(2, 1)), np.zeros(200_000)
        step(lambda x: model(x).mean() * array[0])
        with pytest.raises(samestep.SamestepError, match="fn wrote array"):
            step(lambda x: (array.put(7, 1), model(x).mean())[1])

    results(1, job)


def test_a_lane_s_value_that_the_script_has_edited_is_refused_when_it_is_read():
    def job():
        step = start(model := nn.Linear(2, 1))
        model.last = torch.ones(())

        def fn(x):
            assert torch.is_tensor(model.last)
            model.last = x.sum()
            return model(x).mean()

        step(fn)
        model.last = model.last + 1
        with pytest.raises(samestep.SamestepError, match=r"Each lane has its own model\.last"):
            step(fn)

    results(1, job)


def replaces(model, x):
    model.posterior = Normal(model(x), 1.0)
    return model.posterior.log_prob(x).mean()


def reads_the_last(model, x):
    return replaces(model, x + (model.posterior.loc.detach() if hasattr(model, "posterior") else 0))


def makes_once(model, x, centre=0.0):
    if not hasattr(model, "prior"):
        model.prior = Normal(centre, 1.0)
    model.calls = getattr(model, "calls", 0) + 1
    return model.prior.log_prob(model(x)).mean() / model.calls


def hooks_by_a_count(model, x):
    model.calls = getattr(model, "calls", 0) + 1
    if model.calls == 1:
        model.register_forward_hook(lambda _, __, output: 2 * output)
    return model(x).mean()


def test_an_object_that_no_checkpoint_holds_is_made_again_or_refused(tmp_path):
    def train(fn, folder, steps):
        with samestep.Run(folder, lanes=2, threads=1, progress=False) as run:
            optimizer = torch.optim.SGD((model := nn.Linear(2, 2)).parameters(), lr=0.1)
            run.track(model=model, optimizer=optimizer)
            for _ in run.range(steps):
                run.step(lambda x: fn(model, x), run.split(torch.randn(4, 2)), optimizer)
        return samestep.digest(model)

    def job():
        refusals = {
            reads_the_last: "posterior is read after a resume",
            lambda model, x: makes_once(model, x, x.mean()): "prior isn't what it was",
            hooks_by_a_count: "hooks isn't what it was",
        }
        for number, fn in enumerate([replaces, makes_once, *refusals]):
            train(fn, folder := tmp_path / str(number), 2)
            if fn in refusals:
                with pytest.raises(samestep.SamestepError, match=refusals[fn]):
                    train(fn, folder, 4)
            else:
                assert train(fn, folder, 4) == train(fn, None, 4)

    results(1, job)


def test_a_reset_that_lane_0_hides_is_seen_just_after_a_resume(tmp_path):
    class Helper:
        shift = 0

    def train(folder, steps):
        with samestep.Run(folder, lanes=2, threads=1, progress=False) as run:
            run.track(model=(model := nn.Linear(2, 1)))
            helper = Helper()

            def fn(x):
                helper.shift = helper.shift - samestep.lane().index
                return model(x).mean() * 0 + helper.shift

            for _ in run.range(steps):
                helper.shift = 0
                assert run.backward(fn, run.split(torch.ones(2, 2))).loss == -0.5
        assert "__setattr__" not in vars(Helper)

    results(1, lambda: [train(tmp_path, steps) for steps in (2, 4)])


def test_a_step_after_an_evaluation_searches_no_more():
    def job():
        run, model, helper = samestep.Run(lanes=2), nn.Linear(2, 1), nn.Linear(2, 2)
        run.track(model=model)
        fn, batch = lambda x: model(helper(x)).mean(), run.split(torch.ones(2, 2))
        run.backward(fn, batch)
        run.evaluate(lambda x: {"output": model(x)}, batch)
        run.engine.modules.reach._search = None
        run.backward(fn, batch)

    results(1, job)


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("center", torch.zeros(2))

    def forward(self, x):
        self.center.data.lerp_(x.detach().mean(0), 0.1)
        return (x - self.center).square().mean()


def train_centred(is_tracked):
    run = samestep.Run(lanes=4, threads=1)
    model, criterion, constant = nn.Linear(2, 2), Centred(), nn.BatchNorm1d(2).eval()
    run.track(model=model, **{"criterion": criterion} if is_tracked else {})
    for _ in range(3):
        run.backward(lambda x: criterion(constant(model(x))), run.split(torch.randn(8, 2)))
    return model.weight.grad.tolist(), criterion.center.tolist()


def test_an_untracked_module_s_buffer_follows_lane_0_too():
    assert results(2, train_centred, False) == results(1, train_centred, True) * 2
