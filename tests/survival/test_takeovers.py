"""Processes die at chosen points, and the others end as one undisturbed process does."""

import os
import signal
import time

import outliving
import pytest
import torch
import torch.distributed as dist
from object_store import object_store
from outliving import die, die_in_call, is_process, record, train
from processes import Job, results

import samestep
from samestep.base.statuses import GIVEN_UP, RESTART
from samestep.survival import survivor

KILLED = -signal.SIGKILL


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    found = {}

    def of(kind):
        if kind not in found:
            folder = tmp_path_factory.mktemp(kind)
            results(1, lambda: train(kind, folder) and None)
            found[kind] = record(folder)
        return found[kind]

    return of


def outlive(count, function, *arguments, least=1, transport="auto", **variables):
    """The statuses, and all that was printed."""
    variables["SAMESTEP_MIN_PROCESSES"] = str(least)
    outcomes = Job(count, function, *arguments, transport=transport, environment=variables).wait()
    return [each.status for each in outcomes], "".join(each.output for each in outcomes)


def at_step(step, name, action=die):
    return lambda run: run.steps == step and is_process(name) and action()


def with_deaths(kind, folder, deaths, hosts):
    if hosts:
        os.environ["GROUP_RANK"] = hosts[int(os.environ["RANK"])]
    for death in deaths:
        die_in_call(*death)
    train(kind, folder)


@pytest.mark.parametrize(
    ("kind", "transport", "hosts"),
    [
        *zip(outliving.KINDS, ["auto", "network"] * 4, ["", "", "0011", ""] * 2, strict=True),
        ("sharded", "network", ""),
    ],
)
def test_two_losses_change_nothing_and_one_is_the_main_process(
    undisturbed, tmp_path, kind, transport, hosts
):
    deaths = [(2, 55, True), (0, 121, False)]
    statuses, output = outlive(4, with_deaths, kind, tmp_path, deaths, hosts, transport=transport)
    assert statuses == [KILLED, 0, KILLED, 0], output
    assert record(tmp_path) == undisturbed(kind)
    assert output.count("and no step is lost") == 2 and "Traceback" not in output


# From a step's first all-gather, through a save, to the end of an evaluation.
@pytest.mark.slow
@pytest.mark.parametrize("first", range(36, 78, 6))
def test_a_loss_at_any_all_gather(undisturbed, tmp_path, first):
    """A takeover has an all-gather too, so the next death is in it, or one later in the run."""
    for offset, is_after in (0, False), (1, True), (3, True):
        deaths = [
            (name, first + offset + 2 * index, is_after) for index, name in enumerate([3, 0, 1])
        ]
        statuses, output = outlive(4, with_deaths, "carry", tmp_path / str(offset), deaths, "")
        assert statuses == [KILLED, KILLED, 0, KILLED], output
        assert record(tmp_path / str(offset)) == undisturbed("carry")


def test_the_message_and_the_timeline_say_who_was_lost_and_who_took_over(undisturbed, tmp_path):
    statuses, output = outlive(3, lambda: train("plain", tmp_path, in_lane=at_step(7, 1)) and None)
    assert statuses == [0, KILLED, 0]
    [line] = (each for each in output.splitlines() if "killed" in each)
    assert "after step 7, process 1 on" in line and "was killed by SIGKILL" in line
    assert "Processes 0 and 2 took over lanes 2 and 3 in" in line
    assert line in (tmp_path / "logs/process-0.log").read_text()
    [loss] = outliving.losses_in(tmp_path)
    assert (loss["step"], loss["processes"], loss["steps_lost"]) == (7, 2, None)
    assert record(tmp_path) == undisturbed("plain")


@pytest.mark.parametrize("name", [0, 2])
def test_a_frozen_process_is_killed_and_replaced(undisturbed, tmp_path, name):
    def script():
        freeze = at_step(4, name, lambda: os.kill(os.getpid(), signal.SIGSTOP))
        train("plain", tmp_path, in_lane=freeze, timeout_s=2)

    statuses, output = outlive(3, script)
    assert statuses == [KILLED * (each == name) for each in range(3)], output
    assert f"process {name} on" in output and "had been frozen for" in output
    assert record(tmp_path) == undisturbed("plain")


@pytest.mark.parametrize("name", [0, 1])
def test_a_process_freezes_just_as_the_others_connect_anew(undisturbed, tmp_path, name):
    def script():
        plain = survivor.reconnect

        def reconnect(*arguments):
            if is_process(name):
                os.kill(os.getpid(), signal.SIGSTOP)
            return plain(*arguments)

        survivor.reconnect = reconnect
        train("plain", tmp_path, in_lane=at_step(3, 3), timeout_s=1.5)

    job = Job(4, script, environment={"SAMESTEP_MIN_PROCESSES": "1"})
    job.processes[2].join(60)
    job.send(signal.SIGCONT, [name])
    statuses = [each.status for each in job.wait()]
    assert statuses == [*([GIVEN_UP, 0] if name == 0 else [0, GIVEN_UP]), 0, KILLED]
    assert record(tmp_path) == undisturbed("plain")


def test_a_slow_process_is_waited_for_also_in_a_takeover(undisturbed, tmp_path):
    def mishaps(run):
        at_step(3, 1)(run)
        at_step(3, 2, lambda: time.sleep(4))(run)

    statuses, output = outlive(
        3, lambda: train("plain", tmp_path, after_step=mishaps, timeout_s=2) and None
    )
    assert statuses == [0, KILLED, 0], output
    assert record(tmp_path) == undisturbed("plain")


def test_a_main_process_that_wakes_after_it_was_given_up_writes_nothing(undisturbed, tmp_path):
    def script():
        def freeze_with_its_daemon():
            daemon = samestep.watchdog.client._open[0]._daemon.pid
            os.mkdir(tmp_path / f"frozen-{daemon}")
            os.kill(daemon, signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            for _ in range(50):
                samestep.run._open_runs[0].log({"written": "by a ghost"})
            samestep.run._open_runs[0].save()

        train(
            "plain", tmp_path / "run", after_step=at_step(8, 0, freeze_with_its_daemon), timeout_s=2
        )

    job = Job(3, script, environment={"SAMESTEP_MIN_PROCESSES": "2"})
    for process in job.processes[1:]:
        process.join(60)
    before = {path: path.read_bytes() for path in (tmp_path / "run").rglob("*.json*")}
    os.kill(int(next(tmp_path.glob("frozen-*")).name[7:]), signal.SIGCONT)
    job.send(signal.SIGCONT, [0])
    assert [each.status for each in job.wait()] == [GIVEN_UP, 0, 0]
    assert {path: path.read_bytes() for path in (tmp_path / "run").rglob("*.json*")} == before
    assert record(tmp_path / "run") == undisturbed("plain")


def test_the_heir_prints_what_the_main_process_died_before(tmp_path):
    def script():
        run = train("plain", tmp_path)
        at_step(12, 0)(run)
        run.print("the last line")

    statuses, output = outlive(3, script)
    assert statuses == [KILLED, 0, 0] and output.count("the last line") == 1


def test_an_exception_in_the_script_is_no_loss(tmp_path):
    statuses, output = outlive(
        3, lambda: train("plain", tmp_path, in_lane=at_step(4, 1, lambda: 1 / 0))
    )
    assert statuses == [1, 1, 1]
    assert output.count("ZeroDivisionError") == 1 and "took over" not in output


def test_with_too_few_left_the_run_saves_and_stops(undisturbed, tmp_path):
    statuses, output = outlive(3, lambda: train("plain", tmp_path, in_lane=at_step(7, 2)), least=3)
    assert statuses == [75, 75, KILLED]
    assert "stopped by a loss that left fewer than 3 processes after step 8, and saved" in output
    results(2, lambda: train("plain", tmp_path) and None)
    assert record(tmp_path) == undisturbed("plain")


def both_copies(run):
    at_step(8, 1)(run)
    at_step(8, 2)(run)


def asks_for_the_rank(run):
    if run.is_main:
        at_step(8, 0)(run)


def in_a_gather(run):
    at_step(8, 1)(run)
    run.gather(1)


def in_its_own_collective(run):
    at_step(8, 1)(run)
    dist.barrier()


@pytest.mark.parametrize(
    ("kind", "mishap", "reason"),
    [
        ("sharded", both_copies, "has no mirror left"),
        ("plain", asks_for_the_rank, "the main process had work of its own"),
        ("plain", in_a_gather, "a call that can't be made again"),
        ("plain", in_its_own_collective, "a call that can't be made again"),
    ],
)
def test_what_cannot_be_taken_over_is_a_restart(undisturbed, tmp_path, kind, mishap, reason):
    statuses, output = outlive(4, lambda: train(kind, tmp_path, after_step=mishap))
    assert set(statuses) == {KILLED, RESTART}, output
    assert (
        output.count("The run has to restart from the checkpoint of step 6") == 1
        and reason in output
    )
    assert outliving.losses_in(tmp_path)[-1]["steps_lost"] == 2
    results(3, lambda: train(kind, tmp_path) and None)
    assert record(tmp_path) == undisturbed(kind)


def test_a_main_process_with_variables_of_its_own_has_no_heir(tmp_path):
    def script():
        history = []

        def after_step(run):
            if is_process(0):  # which the run doesn't hear of
                history.append(run.steps)
            at_step(8, 0)(run)

        train("plain", tmp_path, after_step=after_step)

    assert outlive(2, script)[0] == [KILLED, RESTART]


def test_the_default_group_is_that_of_those_who_are_left(tmp_path):
    def script():
        run = train("plain", tmp_path, in_lane=at_step(3, 1))
        dist.all_reduce(total := torch.ones(()))
        assert total == run.world_size == dist.get_world_size() == 2
        assert run.gather(run.rank) == [0, 1]

    assert outlive(3, script)[0] == [0, KILLED, 0]


def test_a_script_that_asks_the_environment_finds_the_new_main_process(tmp_path):
    def script():
        train("plain", tmp_path, in_lane=at_step(8, 0))
        if os.environ["RANK"] == "0":
            (tmp_path / "final").write_text(os.environ["WORLD_SIZE"])

    assert outlive(3, script)[0] == [KILLED, 0, 0]
    assert (tmp_path / "final").read_text() == "2"


def test_without_a_folder_only_one_host_will_do(tmp_path):
    def script(hosts):
        os.environ["GROUP_RANK"] = hosts[int(os.environ["RANK"])]
        run, model = samestep.Run(lanes=2), torch.nn.Linear(2, 1)
        run.track(model=model)
        for _ in range(3):
            at_step(1, 0)(run)
            run.backward(lambda x: model(x).mean(), run.split(torch.ones(2, 2)))
        assert model.bias.grad == 3

    assert outlive(2, script, "00", SAMESTEP_ENDED=str(tmp_path))[0] == [KILLED, 0]
    statuses, output = outlive(2, script, "01", SAMESTEP_ENDED=str(tmp_path))
    assert statuses == [1, 1] and "hosts agree through the run's folder" in output


@pytest.mark.slow
def test_in_an_object_store(undisturbed, tmp_path):
    def script():
        run = train("plain", "s3://runs/name", in_lane=at_step(3, 1))
        run.print(samestep.digest(run.engine.tracked.objects["model"]))

    with object_store(tmp_path) as store:
        statuses, output = outlive(3, script, **store.environment)
        assert len(store.keys("name/.members/")) == 1
    assert statuses == [0, KILLED, 0], output
    assert undisturbed("plain")["digest"]["model"] in output
