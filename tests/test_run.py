"""`Run` itself: its settings, `track`, what a step does and refuses, loops and output."""

import json
import math
import os
import random
import time

import numpy as np
import pytest
import torch
from plain_loop import classify, fit, mlp, samples
from processes import Job, failure, results, same_everywhere
from torch import nn

import samestep
from samestep import Cat, SamestepError
from samestep import config as settings
from samestep.comm import devices


def draws():
    return [float(torch.rand((), dtype=torch.float64)), np.random.rand(), random.random()]


def test_a_run_knows_its_place_and_seeds_every_generator():
    def script(seed):
        run = samestep.Run(seed=seed, lanes=5)
        place = run.rank, run.is_main, run.world_size, run.lanes, run.device.type, run.steps
        return place, draws()

    found = results(3, script, 0)
    assert [place for place, _ in found] == [(r, r == 0, 3, 5, "cpu", 0) for r in range(3)]
    assert found[0][1] == found[2][1] == results(1, script, 0)[0][1]
    assert len({*found[0][1], *results(1, script, 1)[0][1]}) == 6


def test_lanes_come_from_the_script_then_the_launcher_then_the_default():
    def script():
        found = []
        for flag, options in [
            ("", {}),
            ("", {"default_lanes": 4}),
            ("3", {"default_lanes": 4}),
            ("3", {"lanes": 2}),
        ]:
            os.environ["SAMESTEP_LANES"] = flag
            with samestep.Run(**options) as run:
                found.append(run.lanes)
        return found

    [outcome] = Job(1, script).wait()
    assert outcome.value == [1, 4, 3, 2]
    assert "--lanes 3 has no effect" in outcome.output


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (dict, "samestep.Run(..., lanes=8)"),
        (lambda: {"lanes": 1}, "Start at most 1, or raise lanes to 2"),
        (lambda: {"lanes": 2, "seed": int(os.environ["RANK"])}, "differ in seed"),
    ],
)
def test_settings_that_would_break_the_promise_are_refused(options, words):
    assert words in failure(2, lambda: samestep.Run(**options()))


def test_bad_arguments_are_named():
    def script():
        for name, value in [
            ("lanes", 0),
            ("lanes", 2.0),
            ("threads", "all"),
            ("seed", -1),
            ("device", "tpu"),
            ("transport", "pigeon"),
            ("save_every", 5),
        ]:
            with pytest.raises(SamestepError, match=name):
                samestep.Run(**{name: value})

    results(1, script)


def test_threads_never_follow_the_process_count_and_idle_cores_are_mentioned():
    def script(threads):
        settings.usable_cores = lambda: 8
        samestep.Run(lanes=4, threads=threads)
        return torch.get_num_threads()

    assert results(1, script, "auto") + results(2, script, "auto") == [2, 2, 2]
    main, other = Job(2, script, None).wait()
    assert main.value == other.value == 1
    assert "2 of 8 cores; `samestep run -n 4`" in main.output
    assert not other.output


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_the_device_is_the_cpu_and_cuda_is_refused():
    assert devices.resolve("auto") == devices.resolve("cpu") == "cpu"
    with pytest.raises(SamestepError, match="sees no GPU"):
        devices.resolve("cuda")


def test_tracked_objects_start_as_the_main_process_built_them():
    def script():
        run = samestep.Run(lanes=3)
        torch.manual_seed(run.rank)
        model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3))
        model.to(memory_format=torch.channels_last)(torch.randn(4, 2, 3, 3))
        model[0].bias.requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1 + run.rank)
        before, keys = samestep.digest(model), list(model.state_dict())
        run.track(model=model, optimizer=optimizer)
        assert (type(model), list(model.state_dict())) == (nn.Sequential, keys)
        return before, samestep.digest(model), optimizer.param_groups[0]["lr"]

    before, after, rates = zip(*results(3, script), strict=True)
    assert len(set(before)) == 3
    assert (after, rates) == ((before[0],) * 3, (0.1,) * 3)


def test_different_models_are_refused():
    def script():
        run = samestep.Run(lanes=2)
        run.track(model=nn.Linear(2, 3 + run.rank))

    assert "model.weight is [3, 2] float32 on process 0" in failure(2, script)


def test_a_call_on_one_process_alone_is_an_error_and_no_hang():
    def script():
        run = samestep.Run(lanes=2)
        if run.is_main:
            run.evaluate(lambda part: {}, run.loader(samples(), 10))

    assert "Process 1 left early, or the others went" in failure(2, script)


def test_each_lane_starts_from_the_steps_buffers_and_lane_0s_are_kept():
    def script():
        run, model = samestep.Run(lanes=3), nn.BatchNorm1d(1, momentum=0.5)
        run.track(model=model)

        def loss(part):
            before = model.running_mean.clone()
            return {"loss": model(part).square().mean(), "before": Cat(before)}

        batch = torch.tensor([1.0, 3, 10, 20, 50, 70])[:, None]
        seen = [run.backward(loss, run.split(batch)).metrics["before"].tolist() for _ in range(2)]
        return seen, model.running_mean.item(), model.num_batches_tracked.item()

    assert same_everywhere(script) == ([[0, 0, 0], [1, 1, 1]], 1.5, 2)


def test_each_lane_of_each_call_has_its_own_random_numbers():
    def script():
        run, model = samestep.Run(lanes=3), nn.Linear(1, 1)
        run.track(model=model)
        batch, found = run.split(torch.zeros(3)), []
        for _ in range(2):
            result = run.backward(lambda _: {"loss": model.bias.sum(), "x": Cat(draws())}, batch)
            found += result.metrics["x"] + draws()
        return found, run.steps

    found, steps = same_everywhere(script)
    assert (len(set(found)), steps) == (24, 1)


def test_step_differentiates_only_the_optimizers_parameters_and_leaves_no_grad():
    def script():
        run, model = samestep.Run(lanes=2), mlp()
        first, last = samestep.digest(model[0]), samestep.digest(model[2])
        fit(run, model, torch.optim.SGD(model[2].parameters()))
        assert samestep.digest(model[0]) == first
        assert samestep.digest(model[2]) != last
        assert all(each.grad is None for each in model.parameters())

    results(2, script)


def test_mistakes_in_a_step_name_the_fix_and_change_no_weight():
    def script():
        run, model = samestep.Run(lanes=2), mlp()
        optimizer, batch = torch.optim.SGD(model.parameters()), run.split(samples().tensors)
        good, before = classify(model), samestep.digest(model)

        def refused(words, fn=good, batch=batch, optimizer=optimizer, **options):
            with pytest.raises(SamestepError, match=words):
                run.step(fn, batch, optimizer, **options)
            assert (samestep.digest(model), run.steps) == (before, 0)

        def writes(part):
            model[0].bias.detach().mul_(1)
            return good(part)

        refused("run.track")
        run.track(model=model)
        refused("run.split", batch=samples().tensors)
        refused("closure", optimizer=torch.optim.LBFGS(model.parameters()))
        refused("needs a torch optimizer", optimizer=[optimizer, model])
        refused("largest gradient norm", clip=-1)
        refused("without .item", lambda part: good(part).item())
        refused("of shape", lambda part: model(part[0]))
        refused("under 'loss'", lambda part: {"cost": good(part)})
        refused("doesn't depend", lambda part: good(part).detach())
        refused("model.0.bias in place", writes)
        refused("NaN or infinite", lambda part: good(part) * math.inf)
        refused("run.step", lambda part: run.step(good, batch, optimizer))
        good(samples().tensors).backward()
        refused("hold gradients")
        optimizer.zero_grad(set_to_none=False)
        assert not run.step(good, batch, optimizer).skipped

    results(1, script)


def test_a_skipped_step_leaves_no_trace_in_weights_or_state():
    def script(disturbed):
        run, model = samestep.Run(lanes=3, skip_nonfinite=True), mlp()
        optimizer, data = torch.optim.AdamW(model.parameters()), samples()
        good = classify(model)
        bad = [
            lambda part: None,
            lambda part: samestep.Mean(good(part) * math.nan, 0),
            lambda part: good(part) * (math.nan if samestep.lane().index == 2 else 1),
            lambda part: good(part) + (model[0].bias * 0).sqrt().sum(),
        ]

        def after():
            for fn in bad * disturbed:
                assert run.step(fn, run.split(data.tensors), optimizer).skipped

        return fit(run, model, optimizer, data=data, after=after)["figures"]

    assert same_everywhere(script, True) == results(1, script, False)[0]


def test_loops_count_and_need_their_own_names():
    def script():
        run = samestep.Run()
        assert list(run.epochs(3)) == list(run.range(3)) == [0, 1, 2]
        assert list(run.epochs(2, name="fine-tune")) == [0, 1]
        with pytest.raises(SamestepError, match="name="):
            list(run.epochs(1))

    results(1, script)


def test_log_and_print_appear_once_and_only_a_folder_is_written_to(tmp_path):
    def script(folder):
        os.chdir(tmp_path)
        run, model = samestep.Run(folder, lanes=2, threads=1), mlp()
        for _ in run.epochs(1):
            fit(run, model, torch.optim.SGD(model.parameters()))
            run.log({"score": torch.tensor(0.25), "gone": math.nan})
        run.print("hello")
        if not run.is_main:
            run.log({"score": 1})
            run.print("unheard")

    main, other = Job(2, script, None).wait()
    assert (main.status, other.status, other.output) == (0, 0, "")
    assert main.output.splitlines() == ["step 6  epoch 0  score 0.25  gone nan", "hello"]
    assert not list(tmp_path.iterdir())
    results(2, script, "out")
    row = json.loads((tmp_path / "out/metrics.jsonl").read_text())
    assert row == {"step": 6, "epoch": 0, "score": 0.25, "gone": None}


def test_main_first_holds_the_others_back(tmp_path):
    def script():
        run = samestep.Run(lanes=3)
        with run.main_first():
            if run.is_main:
                time.sleep(0.3)
            with open(tmp_path / "order", "a") as file:
                file.write(str(run.rank))

    results(3, script)
    assert (tmp_path / "order").read_text() in ("012", "021")


def test_a_with_block_cleans_up_so_that_another_run_can_follow():
    def script():
        for _ in range(2):
            with samestep.Run(lanes=2) as run:
                assert run.gather(run.rank) == [0, 1]
            assert not torch.distributed.is_initialized()
        with pytest.raises(SamestepError, match="had ended"):
            run.split(torch.zeros(2))

    results(2, script)


def test_a_digest_shows_any_change_and_no_memory_layout():
    weight = torch.arange(6.0).view(2, 3)
    nudged = weight.clone()
    nudged[0, 0] = -0.0
    others = [{"w": nudged}, {"v": weight}, {"w": weight.view(3, 2)}, {"w": weight.bfloat16()}]
    others += [{"w": torch.zeros(0, 3)}, {"w": torch.tensor(True)}]
    assert len({samestep.digest(each) for each in [{"w": weight}, *others]}) == 7
    assert samestep.digest({"w": weight.T.contiguous().T}) == samestep.digest({"w": weight})
