"""A resume brings back the script's variables, or the first save refuses them."""

import fractions
import itertools
import json
import os
import signal

import pytest
import torch
from loop_shapes import Script, names, play, signal_at
from processes import failure, results
from scripts_with_variables import SCRIPTS, batches

import samestep
from samestep.checkpoint import departure, files, folder


def finish(script, out, stops=False, **options):
    """Its variables, weights and steps. If it `stops`, that is after every step."""

    def stop(run):
        if stops and not run.replaying:
            os.kill(os.getpid(), signal.SIGTERM)

    for _ in range(40):
        try:
            with samestep.Run(out, lanes=2, threads=1, progress=False, **options) as run:
                found = script(s := Script(run, stop))
            return found, samestep.digest(s.model), run.steps
        except SystemExit as stopped:
            assert stopped.code == 75
    raise AssertionError("the run makes no progress")


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_ends_as_unbroken_after_stops_a_kill_and_a_second_start(name, tmp_path):
    def alone():
        script = SCRIPTS[name]
        expected = finish(script, tmp_path / "plain")
        assert finish(script, tmp_path / "stopped", stops=True) == expected
        assert finish(script, tmp_path / "plain") == expected
        assert finish(script, tmp_path / "killed", save_every=1, keep="all") == expected
        return expected

    def after_a_kill():
        chosen = folder.listed(tmp_path / "killed")[len(names(tmp_path / "killed")) // 2]
        return finish(SCRIPTS[name], tmp_path / "on two", resume=chosen)

    assert results(1, alone) * 2 == results(2, after_a_kill)


def paused(s, pause, where):
    train, scheduler, seen = batches(s), s.scheduler(), []
    s.track(scheduler=scheduler)
    for epoch in s.run.epochs(3):
        for batch in train:
            if where == "before a step" and pause and s.run.steps == 4:
                return None
            weight = s.optimizer.param_groups[0]["weight_decay"] = 1 / (10 + s.run.steps)
            seen.append(s.step(batch, lambda part, w=weight: w * s.loss(part)).loss + weight)
            if where == "after a step" and pause and s.run.steps == 4:
                return None
        s.evaluate()
        if pause and epoch == 1:
            break
        scheduler.step()
        seen.append(epoch)
        if where == "between two passes":
            for batch in train:
                s.step(batch)
    return seen


@pytest.mark.parametrize(
    "where", ["before a step", "after a step", "after an evaluation", "between two passes"]
)
def test_a_break_for_a_time_limit_is_a_pause(where, tmp_path):
    def job():
        for _ in range(2):
            finish(lambda s: paused(s, True, where), tmp_path / "a")
        return [finish(lambda s: paused(s, False, where), tmp_path / each) for each in "ab"]

    [(resumed, unbroken)] = results(1, job)
    assert resumed == unbroken


def test_a_break_in_a_range_is_a_pause(tmp_path):
    def script(s, pause):
        scheduler, losses, count = s.scheduler(), [], 0
        s.track(scheduler=scheduler)
        for _ in s.run.range(6):
            losses.append(s.step(s.random_batch()).loss + len(losses))
            if pause and s.run.steps == 3:
                break
            scheduler.step()
            count += 1
        return losses, count

    def job():
        finish(lambda s: script(s, True), tmp_path / "a")
        return [finish(lambda s: script(s, False), tmp_path / each) for each in "ab"]

    [(resumed, unbroken)] = results(1, job)
    assert resumed == unbroken


def test_a_split_above_the_loop_or_a_second_in_it_does_not_get_the_saved_batch(tmp_path):
    def script(s):
        s.track()
        valid, rounds = s.random_batch(), 0
        while rounds < 4:
            s.step(s.random_batch())
            other = s.run.split((torch.ones(9, 6), torch.zeros(9).long()))
            s.step(other)
            rounds += 1
            if rounds == 3:
                s.stop = None  # the last round has no sure point
        return s.run.evaluate(lambda part: {"loss": s.loss(part)}, [valid])["loss"]

    def job():
        return finish(script, tmp_path / "a", stops=True), finish(script, tmp_path / "b")

    [(resumed, unbroken)] = results(1, job)
    assert resumed == unbroken


@pytest.mark.parametrize("is_copied", [True, False], ids=["small", "too large to copy"])
def test_an_edit_below_a_pause_is_exported_and_not_trained_on(is_copied, tmp_path):
    def script(s, pause):
        scheduler = s.scheduler()
        s.track(scheduler=scheduler)
        for step in s.run.range(6):
            s.step(s.random_batch())
            if pause and step == 2:
                break
        scheduler.step()
        s.model[0].weight.data.mul_(0.5)
        return s.model[0].weight.tolist()

    def job():
        departure._MOST_BYTES *= is_copied
        weights, _, _ = finish(lambda s: script(s, True), tmp_path / "a")
        samestep.load(tmp_path / "a", model := Script(None).model)
        assert model[0].weight.tolist() == weights
        assert len(names(tmp_path / "a")) == 1 + is_copied
        return [finish(lambda s: script(s, False), tmp_path / each) for each in "ab"]

    [(resumed, unbroken), _] = results(2, job)
    assert resumed == unbroken


def test_a_layer_s_setting_below_a_pause_is_not_trained_on_and_no_row_is_lost(tmp_path):
    def script(s, pause, edits):
        train = batches(s)
        for epoch in s.run.epochs(3):
            for batch in train:
                s.step(batch)
                if batch.index == 1:
                    break
            s.log(epoch=epoch)
            if pause and epoch == 1:
                break
        for layer in s.model.modules() if edits else ():
            if isinstance(layer, torch.nn.Dropout):
                layer.p = 0.9

    def job():
        for edits in (False, True):
            paused, unbroken = tmp_path / f"a{edits}", tmp_path / f"b{edits}"
            finish(lambda s, e=edits: script(s, True, e), paused)
            ends = [
                (
                    finish(lambda s, e=edits: script(s, False, e), each),
                    (each / "metrics.jsonl").read_text(),
                )
                for each in (paused, unbroken)
            ]
            assert ends[0] == ends[1]

    results(1, job)


def test_weights_that_are_kept_just_before_a_pause_are_those_of_then(tmp_path):
    def script(s, pause):
        train, kept = batches(s), []
        for name in ("first", "second"):
            for epoch in s.run.epochs(2, name=name):
                for batch in train:
                    s.step(batch)
                kept.append(s.model[0].bias.detach().clone())
                if pause and (name, epoch) == ("second", 0):
                    return None
            s.model[0].bias.data.mul_(0.5)
        return [each.tolist() for each in kept]

    def job():
        finish(lambda s: script(s, True), tmp_path / "a")
        return [finish(lambda s: script(s, False), tmp_path / each) for each in "ab"]

    [(resumed, unbroken)] = results(1, job)
    assert resumed == unbroken


def test_the_counter_of_a_while_loop_comes_back_in_a_later_phase(tmp_path):
    def script(s):
        train = batches(s)
        for _ in s.run.range(2):
            s.step(s.random_batch())
        epoch = 0
        while epoch < 3:
            epoch += 1
            for batch in train:
                s.step(batch)

    def job():
        with pytest.raises(SystemExit):
            play(script, tmp_path / "a", signal_at(6))
        return [play(script, tmp_path / each) for each in "ab"]

    [(resumed, unbroken)] = results(1, job)
    assert resumed == unbroken


def a_plain_range(s):
    train = batches(s)
    for _epoch in range(2):
        for batch in train:
            s.step(batch)


def a_plain_range_of_steps(s):
    s.track()
    for _step in range(5):
        s.step(s.random_batch())


def islice_alone(s):
    for batch in itertools.islice(batches(s).forever(), 5):
        s.step(batch)


def enumerated_epochs(s):
    s.track()
    for number, _ in enumerate(s.run.epochs(5)):
        s.log(number=number, loss=s.step(s.random_batch()).loss)


def a_generator_of_batches(s):
    s.track()
    source = (torch.full((9, 6), float(each)) for each in itertools.count())
    for _ in s.run.range(5):
        s.step(s.run.split((next(source), torch.zeros(9).long())))


def a_data_loader_beside_ours(s):
    train = batches(s)
    for _ in s.run.epochs(2):
        others = iter(torch.utils.data.DataLoader(torch.ones(9)))
        for batch in train:
            s.step(batch)
            next(others)


def an_odd_value(s, ignored=None):
    s.track()
    s.share = fractions.Fraction(0)
    s.run.ignore(*[ignored] * bool(ignored))
    for _ in s.run.range(5):
        s.step(s.random_batch())
        s.share += 1


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (a_plain_range, "Write `for _epoch in run.epochs(n):`"),
        (a_plain_range_of_steps, "Write `for _step in run.range(n):`"),
        (islice_alone, "Write `if batch.index == n: break`"),
        (enumerated_epochs, "enumerate counts the iterations"),
        (a_generator_of_batches, "`source` has changed"),
        (a_data_loader_beside_ours, "`others` has changed"),
        (an_odd_value, "run.ignore('share')"),
    ],
)
def test_what_cannot_come_back_is_refused_by_the_second_step(script, words, tmp_path):
    def job():
        with pytest.raises(samestep.SamestepError) as error:
            play(script, tmp_path, lambda run: run.steps < 2 or pytest.fail("it went on"))
        return str(error.value)

    assert all(words in each for each in results(2, job))


def test_an_ignored_value_and_a_loop_with_a_start_of_its_own_are_accepted(tmp_path):
    def from_the_run_s_steps(s):
        s.track()
        for step in range(s.run.steps, 4):
            s.step(s.run.split((torch.full((9, 6), step / 4), torch.zeros(9).long())))

    def job():
        assert finish(lambda s: an_odd_value(s, "share"), tmp_path / "c")[2] == 5
        return [finish(from_the_run_s_steps, tmp_path / k, stops=k == "a") for k in "ab"]

    [(resumed, unbroken)] = results(1, job)
    assert resumed == unbroken


def test_a_loop_of_splits_gets_its_batch_back_and_does_not_begin_again(tmp_path):
    def script(s):
        s.track()
        step = 0
        while step < 4:
            s.step(s.run.split((torch.full((9, 6), step / 4), torch.zeros(9).long())))
            step += 1

    def job():
        with pytest.raises(SystemExit, match="75"):
            play(script, tmp_path / "a", signal_at(1), lanes=2)
        found = [finish(script, tmp_path / each) for each in "ab"]
        with pytest.raises(samestep.SamestepError, match="own loop has begun again"):
            finish(script, tmp_path / "b")
        return found

    [(resumed, unbroken)] = results(1, job)
    assert resumed == unbroken


def test_a_late_refusal_keeps_the_weights_and_the_last_sure_checkpoint(tmp_path):
    def script(s, is_mended=False):
        s.track()
        share = 0
        for step in s.run.epochs(5):
            s.step(s.random_batch())
            share = fractions.Fraction(1) if step == 3 and not is_mended else share

    assert "`share` is new" in failure(1, finish, script, tmp_path / "a")
    assert samestep.load(tmp_path / "a", Script(None).model) == 4
    mended = [results(1, finish, lambda s: script(s, True), tmp_path / each) for each in "ab"]
    assert mended[0] == mended[1]


def test_what_the_loop_leaves_alone_is_not_saved(tmp_path):
    def script(s):
        secret, data, teacher = "a token", torch.randn(1000, 1000), torch.nn.Linear(500, 500)
        train = s.run.loader(
            torch.utils.data.TensorDataset(data[:, :6], data[:, 0].long() * 0), 500
        )
        s.track()
        for _ in s.run.epochs(1):
            for batch in train:
                s.step(batch)
        return len(secret), teacher.in_features

    results(1, finish, script, tmp_path)
    [checkpoint] = folder.listed(tmp_path)
    assert sum(each.stat().st_size for each in checkpoint.iterdir()) < 50_000
    assert b"a token" not in (checkpoint / files.STATE).read_bytes()


def test_each_process_gets_its_own_numbers_back(tmp_path):
    def script(s):
        s.track()
        mine = 0
        for _ in s.run.range(4):
            s.step(s.random_batch())
            mine += s.run.rank + 1
        return mine

    assert [each[0] for each in results(2, finish, script, tmp_path, True)] == [4, 8]


def test_a_checkpoint_cannot_ask_for_any_function_or_class():
    def job():
        with samestep.Run() as run:
            first = second = third = None
            run.account.begin(is_resume=True)
            first = second = third = torch.tanh
            entries = run.account.look().entries
            [code] = [each for each in entries if each[0] == "code"]
            for harmful in (
                ["code", "torch", None, [], "load"],
                ["code", "os", None, [], "system"],
                ["code", "builtins", None, [], "eval"],
                ["object", "subprocess:Popen", [], [], {"clocks": [], "steady": []}],
            ):
                first = second = third = None
                code[:] = json.loads(json.dumps(harmful))
                run.account.put_back(entries)
                assert (first, second, third) == (None, None, None)
            code[:] = "code", "torch", None, [], "tanh"
            run.account.put_back(entries)
            return first is torch.tanh

    assert results(1, job) == [True]


def test_credentials_stay_out_of_a_checkpoint_and_a_resume_has_its_own(tmp_path):
    def program(start):
        token, page_token = f"hidden-first-token-{start}", "page-0"
        settings = {"API_KEY": f"hidden-key-{start}", "batches": 0}
        with samestep.Run(tmp_path, lanes=1) as run:
            run.track(model=(model := torch.nn.Linear(1, 1)))
            for epoch in run.epochs(2):
                run.backward(lambda x: model(x).sum(), run.split(torch.ones(1, 1)))
                model.zero_grad()
                token, page_token = f"hidden-fresh-token-{epoch}", f"page-{epoch + 1}"
                settings["batches"] += 1
        return page_token, settings, token

    results(1, program, "a")
    stored = b"".join(each.read_bytes() for each in tmp_path.rglob("*") if each.is_file())
    assert b"page-2" in stored and b"hidden" not in stored
    settings = {"API_KEY": "hidden-key-b", "batches": 2}
    assert results(1, program, "b") == [("page-2", settings, "hidden-first-token-b")]
