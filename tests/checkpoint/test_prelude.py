"""The code between `run.track` and the loop sees in a resume what it saw the first time."""

import copy
import linecache
import os
import runpy
import textwrap

import pytest
import torch
from earlier_releases import as_released
from processes import Job, results

import samestep

SCRIPT = """\
import copy, torch, samestep
from torch import nn; from torch.nn.utils import prune
with samestep.Run(OUT, lanes=2, progress=False) as run:
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
    model = run.shard(model, units=nn.Linear) if SHARDS else model
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    x, seen = torch.randn(8, 3), []
    train, test = run.loader(x, 4, shuffle=True), run.loader(x, 4)
    loss = lambda part: model(part).square().mean()
    score = lambda part: {{"score": model(part).mean()}}
    run.track(model=model, optimizer=optimizer)
{above}
    for epoch in () if LOOKS else run.epochs(EPOCHS):
        for batch in train:
            run.step(loss, batch, optimizer)
        optimizer.param_groups[0]["lr"] /= 2
{below}
    digest = None if LOOKS else samestep.digest(model)
"""


def start(folder, above, epochs=2, below="", name="train.py", looks=False, shards=False, out="r"):
    """What the script has put into `seen`, and the digest of its last weights."""
    above, below = (textwrap.indent(textwrap.dedent(each), "    ") for each in (above, below))
    text = SCRIPT.format(above=above, below=below)
    if name == "look.py":
        text = text[: text.index("    for epoch")] + "digest = None"
    # Each process has a copy of its own, and linecache must not remember an earlier one.
    path = folder / os.environ["RANK"] / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    linecache.clearcache()
    flags = {"OUT": out and folder / out, "EPOCHS": epochs, "LOOKS": looks, "SHARDS": shards}
    found = runpy.run_path(str(path), flags)
    return found["seen"], found["digest"]


REFERENCE = """
reference = copy.deepcopy(model).requires_grad_(False).eval()
loss = lambda part: (model(part) - reference(part) - 1).square().mean()
"""
BASELINE = "seen.append(run.evaluate(score, test))\n"
USES = {
    "a reference": REFERENCE,
    "after a preview": "next(iter(train))" + REFERENCE,
    "after a save": "run.save()" + REFERENCE,
    "before pruning": REFERENCE + "prune.l1_unstructured(model[0], 'weight', 0.5)",
    "a baseline": BASELINE,
    "a baseline in parts": """
        with torch.no_grad():
            for batch in test:
                for part in run.parts(batch):
                    run.record(score(part))
        seen.append(run.figures())
    """,
    "a file": """
        torch.save(model.state_dict(), init := f"{__file__}.pt")
        seen.append(samestep.digest(torch.load(init)))
    """,
    "a forward pass": "seen.append(model(x).tolist())",
    "a compiled one": """
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        seen.append(compiled(x).tolist())
    """,
    "a norm": "seen.append(torch.cat([p.view(-1) for p in model.parameters()]).norm().item())",
    "a rate": "seen.append(optimizer.param_groups[0]['lr'])",
    "a scaled rate": "optimizer.param_groups[0]['lr'] *= 3",
    "a scheduler's rate": """
        run.track(scheduler=(scheduler := torch.optim.lr_scheduler.StepLR(optimizer, 1)))
        seen.append(scheduler.get_last_lr())
    """,
}


def test_each_use_sees_the_first_values_in_a_resume_and_in_a_finished_run(tmp_path):
    def job():
        for name, above in USES.items():
            whole = start(tmp_path / name, above, 3, out="whole")
            start(tmp_path / name, above, 1)
            assert [start(tmp_path / name, above, 3) for _ in range(2)] == [whole] * 2, name

    results(1, job)


@pytest.mark.parametrize("shards", [False, True])
def test_it_holds_on_other_processes_and_where_only_the_main_one_looks(shards, tmp_path):
    above = BASELINE + textwrap.dedent("""
        if LOOKS:
            with run.gathered(model):
                seen = model[0].weight.tolist()
        elif run.is_main and not SHARDS:
            seen.append(samestep.digest(model))
    """)
    below = (
        "with run.gathered(model):\n    seen = seen if LOOKS else [*seen, model[0].weight.tolist()]"
    )

    def job(epochs, **options):
        return start(tmp_path, above, epochs, below, shards=shards, **options)

    whole, _ = results(1, lambda: (job(3, out=None), job(1)))[0]
    resumed, (looked, _) = results(2, lambda: (job(3), job(3, looks=True)))[0]
    assert resumed == whole and looked == whole[0][-1]


LOOKS = {
    "an evaluation": "seen = run.evaluate(score, test)",
    "a forward pass": "model.eval()\n    seen = model(x).tolist()",
    "an export": "seen = samestep.digest(model.state_dict())",
    "an edit": "model[3].weight.data.zero_()\n    seen = run.evaluate(score, test)",
    "the optimizer": "seen = optimizer.state_dict()['param_groups'], samestep.digest(model)",
}


def test_a_flag_that_only_looks_gets_the_saved_values_though_it_was_added_later(tmp_path):
    def job():
        above = REFERENCE + BASELINE + "optimizer.zero_grad()\n"
        start(tmp_path, above)
        for name, look in LOOKS.items():
            expected = start(tmp_path, above, below=f"if True:\n    {look}", out=name)[0]
            first = f"if LOOKS:\n    {look}\n    found = seen\n    seen = []\n"
            assert start(tmp_path, first + above, below="seen = found", looks=True)[0] == expected
            assert start(tmp_path, f"{above}if LOOKS:\n    {look}", looks=True)[0] == expected, name

    results(1, job)


def test_another_script_gets_the_saved_weights_and_a_renamed_one_the_first(tmp_path):
    def job():
        whole = start(tmp_path, BASELINE + REFERENCE, 3, out=None)
        trained = start(tmp_path, BASELINE + REFERENCE, 1, below="seen = run.evaluate(score, test)")
        assert start(tmp_path, BASELINE, name="look.py", looks=True)[0] == [trained[0]]
        assert start(tmp_path, "# again\n" + BASELINE + REFERENCE, 2, name="v2.py")[0] == whole[0]
        reworded = "print(samestep.digest(model))\n" + REFERENCE.replace("reference", "frozen")
        assert start(tmp_path, BASELINE + reworded, 3, name="v2.py") == whole

    results(1, job)


def test_a_script_that_ends_without_its_weights_fails_with_the_fix(tmp_path):
    [(trained, _)] = results(1, start, tmp_path, BASELINE, 2, "seen = [run.evaluate(score, test)]")
    [outcome] = Job(1, lambda: start(tmp_path, BASELINE, looks=True)).wait()
    assert outcome.status == 1 and "train.py:12" in outcome.error
    assert "call run.load(model) above that line" in outcome.error
    mended = "if LOOKS:\n    run.load(model)\n" + BASELINE
    assert results(1, lambda: start(tmp_path, mended, looks=True))[0][0] == trained


def test_a_look_at_the_saved_weights_above_the_reference_is_refused(tmp_path):
    def job():
        above = "if run.steps:\n    " + BASELINE + REFERENCE
        start(tmp_path, above, 1)
        with pytest.raises(samestep.SamestepError, match=r"py:13, .*Move that line below .*py:15"):
            start(tmp_path, above)

    results(1, job)


def test_a_rate_that_is_newly_set_there_stands_once(tmp_path):
    def job():
        below, rates = "seen = optimizer.param_groups[0]['lr']", []
        for epochs, rate in enumerate([0.4, 0.4, 0.8, 0.8], 1):
            rates.append(
                start(tmp_path, f"optimizer.param_groups[0]['lr'] = {rate}", epochs, below)
            )
        return [rate for rate, _ in rates]

    assert results(1, job) == [[0.2, 0.1, 0.4, 0.2]]


def test_a_checkpoint_without_the_note_is_restored_at_once(tmp_path):
    def job():
        above = "seen = samestep.digest(model)"
        _, trained = start(tmp_path, above, 1)
        as_released(tmp_path / "r")
        for epochs in 2, 3:
            seen, now = start(tmp_path, above, epochs)
            assert seen == trained
            trained = now

    results(1, job)


def test_a_function_without_source_and_without_a_loop_of_the_run(tmp_path):
    def train(out, steps):
        with samestep.Run(out, progress=False) as run:
            model, x = torch.nn.Linear(3, 1), torch.randn(4, 3)
            run.track(model=model, optimizer=(optimizer := torch.optim.Adam(model.parameters())))
            reference = copy.deepcopy(model).requires_grad_(False)
            while run.steps < steps:
                run.step(lambda x: (model(x) * reference(x)).mean(), run.split(x), optimizer)
            return samestep.digest(model)

    def job():
        return [train(tmp_path, steps) for steps in (2, 4, 4)][1:] == [train(None, 4)] * 2

    assert results(1, job) == [True]


def test_the_watch_changes_no_bits_and_is_gone_in_the_loop(tmp_path):
    def job(out):
        call = torch.nn.Module.__call__
        with samestep.Run(out) as run, torch.no_grad():
            layer, x = (
                torch.nn.TransformerEncoderLayer(32, 2, batch_first=True),
                torch.randn(2, 9, 32),
            )
            run.track(model=layer.eval())
            found = layer(x).tolist(), copy.deepcopy(layer)(x).tolist()
            for _ in run.range(1):
                assert not torch.overrides.has_torch_function([x])
                assert torch.nn.Module.__call__ is call
        return found

    assert results(1, lambda: job(tmp_path) == job(None)) == [True]
