"""`samestep.launch`, from a script and from a real Jupyter kernel."""

import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from launcher_checks import LIMIT_S, is_running, last_line, plain_digest, wait_until

import samestep
from samestep.launching.parcel import Parcel


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    """Runs a cell, and gives what it printed and the exception that it raised."""
    reason = "Jupyter isn't installed; run `make launchers`"
    pytest.importorskip("ipykernel", reason=reason)
    client = pytest.importorskip("jupyter_client", reason=reason)
    folder = tmp_path_factory.mktemp("notebook")
    manager = client.KernelManager(connection_file=str(folder / "kernel.json"))
    # No kernel that the user has installed may stand in for this environment's own.
    manager.kernel_spec_manager.kernel_dirs = []
    manager.start_kernel(cwd=str(folder), env={**os.environ, "IPYTHONDIR": str(folder)})
    kernel = manager.client()

    def run(cell, interrupt_on=()):
        printed, cues = [], list(interrupt_on)

        def hear(message):
            if message["msg_type"] == "stream":
                printed.append(message["content"]["text"])
            if cues and cues[0] in "".join(printed):
                del cues[0]
                manager.interrupt_kernel()

        reply = kernel.execute_interactive(cell, output_hook=hear, timeout=LIMIT_S)["content"]
        return "".join(printed), reply.get("ename") and f"{reply['ename']}: {reply['evalue']}"

    try:
        kernel.start_channels()
        kernel.wait_for_ready(LIMIT_S)
        here = str(Path(__file__).parent)
        assert run(f"import os, signal, sys, time, samestep; sys.path.append({here!r})")[1] is None
        yield run
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)


TRAIN = """
def train(folder, hold):
    import launched_script

    def after_step(run):
        if hold:
            launched_script.await_signal(run)

    return os.environ["RANK"], launched_script.train(folder, after_step)
"""


def test_a_cell_is_interrupted_and_goes_on_to_the_same_digest(notebook):
    notebook(TRAIN)
    printed, error = notebook("samestep.launch(train, 2, args=('run', True))", ["waiting"])
    assert error == "KeyboardInterrupt: ", printed
    printed, error = notebook("print(samestep.launch(train, processes=2, args=('run', False)))")
    assert error is None
    assert last_line(2, first_step=4) in printed
    assert printed.endswith(f"{('0', plain_digest())}\n")


FAIL = """
def fail():
    run = samestep.Run()
    if run.rank == 1:
        raise ValueError(f"{run.lanes} lanes")
    run.gather(0)

samestep.launch(fail, 2, lanes=5)
"""


def test_a_failure_raises_the_report_with_the_line_of_the_cell(notebook):
    _, error = notebook(FAIL)
    assert error.startswith("SamestepError")
    assert "process 1 failed" in error
    assert 'raise ValueError(f"{run.lanes} lanes")\nValueError: 5 lanes' in error


IGNORE = """
def ignore():
    signal.signal(signal.SIGINT, lambda *_: os.write(1, b"ignored"))
    print(f"<{os.getpid()}>")
    while True:  # a signal that comes just before a sleep is handled only after it
        time.sleep(0.05)

samestep.launch(ignore, 1)
"""


def test_a_second_interrupt_ends_a_function_that_ignores_the_first(notebook):
    printed, error = notebook(IGNORE, [">", "ignored"])
    assert error == "KeyboardInterrupt: "
    assert not is_running(re.search(r"<(\d+)>", printed)[1])


def test_the_processes_end_with_a_script_that_is_killed(tmp_path):
    (tmp_path / "script.py").write_text("import os, signal, time, samestep" + IGNORE)
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"],
        env={**os.environ, "TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        text=True,
    ) as script:
        pid = int(script.stdout.readline().strip("<>\n"))
        assert is_running(pid)
        script.kill()
    wait_until(lambda: not is_running(pid))


def round_trip(folder, call):
    caller, process = Parcel(folder), Parcel(folder)
    caller.write_call(call)
    process.write_result(process.read_call()())
    return caller.read_result()


def test_a_result_has_the_class_of_the_caller_and_leaves_it_alone(tmp_path):
    class Net:
        def forward(self):
            pass

    caller, process = Parcel(tmp_path), Parcel(tmp_path)
    caller.write_call(Net)
    process.write_result(process.read_call()())
    forward = Net.forward
    assert type(caller.read_result()) is Net
    assert Net.forward is forward


def test_a_returned_view_leaves_its_buffer_behind(tmp_path):
    weight = round_trip(tmp_path, lambda: torch.nn.Parameter(torch.arange(1000.0)[3:5]))
    assert isinstance(weight, torch.nn.Parameter)
    assert (weight.tolist(), weight.untyped_storage().nbytes()) == ([3, 4], 8)


@pytest.mark.parametrize(
    ("fn", "processes", "options", "words"),
    [
        (None, 2, {}, "without calling it"),
        (print, 0, {}, "at least 1"),
        (print, 2, {"lanes": 1.5}, "lanes must be"),
        (print, 2, {"args": "name"}, "must be a tuple"),
        (print, 2, {"args": (threading.Lock(),)}, "inside the function"),
    ],
)
def test_a_wrong_call_is_refused(fn, processes, options, words):
    with pytest.raises(samestep.SamestepError, match=words):
        samestep.launch(fn, processes, **options)
