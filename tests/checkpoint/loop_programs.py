"""Generates training scripts as text, stops each at some point, and resumes it."""

import contextlib
import io
import itertools
import os
import random
import shutil
import signal
import tempfile
from pathlib import Path

import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from loop_shapes import rows
from torch import nn
from tqdm import tqdm

import samestep
from samestep.base import seeds


def indented(lines):
    return ["    " + line for line in lines]


LOADER = st.sampled_from("aab")
EXTRAS = st.lists(
    st.one_of(
        st.sampled_from(
            [
                ["schedule.step()"],
                ["s.evaluate()"],
                ["s.log(noise=random.random())"],
                ["s.count()"],
                ["n = s.count()", "if n % 2:", "    s.evaluate()", "    s.log(n=n)"],
                ["model[0].bias.data += 0.01 * torch.randn(4)"],
                ["model[1].p = 0.1 + 0.3 * random.random()"],
                ["try:", "    s.fail()", "except ValueError:", "    s.count()"],
            ]
        ),
        st.builds(
            lambda form, loader: [line.format(loader) for line in form],
            st.sampled_from(
                [
                    ["next(iter({}))"],
                    ["for _ in {}:", "    break"],
                    ["s.log(first=next(iter({})).whole().sum())"],
                    ["s.log(all=sum(each.size for each in {}))"],
                ]
            ),
            LOADER,
        ),
    ),
    max_size=2,
).map(lambda blocks: [line for block in blocks for line in block])

# Each has the names of two loaders to fill in, and BODY, which trains on `batch`.
PASSES = [
    ["for batch in {0}:", "    BODY"],
    ["for batch in {0}:", "    BODY"],
    ["for batch in tqdm({0}, file=io.StringIO()):", "    BODY"],
    ["for _, batch in enumerate(tqdm({0}, file=io.StringIO())):", "    BODY"],
    ["for batch in itertools.islice({0}, 2):", "    BODY"],
    ["for batch in itertools.islice(tqdm({0}, file=io.StringIO()), 3):", "    BODY"],
    ["for _, batch in zip(range(3), {0}):", "    BODY"],
    ["for batch, other in zip({0}, {1}):", "    s.step(other)", "    BODY"],
    ["for batch in {0}:", "    s.step(next(endless))", "    BODY"],
    ["for batch in {0}:", "    if batch.index == 2:", "        break", "    BODY"],
    ["for batch in {0}:", "    BODY", "    if batch.index == 1:", "        break"],
    ["for batch in {0}:", "    if batch.index == 1:", "        continue", "    BODY"],
    ["for batch in ahead({0}):", "    BODY"],
    ["for whole in {0}:", "    batch = run.split(whole.whole() * 2)", "    BODY"],
    ["for batch in itertools.islice(endless, 3):", "    BODY"],
    ["for batch in itertools.islice(cycling, 2):", "    BODY"],
    [
        *("try:", "    for batch in {0}:", "        BODY", "        if batch.index == 2:"),
        *("            raise KeyError", "except KeyError:", "    s.count()"),
    ],
]
STEPS = [
    ["batch = next(endless)", "BODY"],
    ["batch = next(cycling)", "BODY"],
    ["s.step(next(endless))", "batch = next(endless)", "BODY"],
    ["batch = next(iter({0}))", "BODY"],
    ["batch = run.split(torch.randn(4, 3))", "BODY"],
    ["batch = run.split(drawn)", "BODY", "drawn = torch.randn(4, 3)"],
    ["batch = fetched", "BODY", "fetched = next(feed)"],
    ["batch, fetched = fetched, next(feed)", "BODY"],
    [
        *("try:", "    batch = next(renewed)", "except StopIteration:"),
        *("    renewed = iter(c)", "    batch = next(renewed)", "BODY"),
    ],
]
SET_UP = {
    "endless": ["endless = c.forever()"],
    "cycling": ["cycling = cycle(d)"],
    "drawn": ["drawn = torch.randn(4, 3)"],
    "fetched": ["feed = e.forever()", "fetched = next(feed)"],
    "renewed": ["renewed = iter(c)"],
}


@st.composite
def training(draw, forms):
    first, body = draw(LOADER), ["s.step(batch)", *draw(EXTRAS)]
    lines = []
    for line in draw(st.sampled_from(forms)):
        margin, _, _ = line.partition("BODY")
        lines += [margin + each for each in body] if "BODY" in line else [line]
    return [line.format(first, "ab".replace(first, "")) for line in lines]


@st.composite
def loops(draw, name, depth=0):
    kind = draw(st.sampled_from(["epochs", "epochs", "range", "nested"][: 4 - depth]))
    count = draw(st.integers(3, 6) if kind == "range" else st.integers(1, 3 - (kind == "nested")))
    numbers = f"run.{'range' if kind == 'range' else 'epochs'}({count}, name={name!r})"
    if draw(st.booleans()):
        numbers = f"tqdm({numbers}, file=io.StringIO())"
    body = draw(EXTRAS)
    if kind == "nested":
        body += draw(loops(name + "i", 1))
    for _ in range({"epochs": draw(st.integers(1, 2)), "range": 1, "nested": 0}[kind]):
        body += draw(training(STEPS if kind == "range" else PASSES)) + draw(EXTRAS)
    ending = draw(st.sampled_from([None, None, "break", "early stop", "error", "new layer"]))
    if ending == "new layer":
        body = [f"if {name} == 1:", "    s.grow()", *body]
    elif ending:
        leave = "    raise KeyError" if ending == "error" else "    break"
        body += [*["s.evaluate()"] * (ending == "early stop"), f"if {name} == 1:", leave]
    lines = [f"for {name} in {numbers}:", *indented(body)]
    return (
        ["try:", *indented(lines), "except KeyError:", "    pass"] if ending == "error" else lines
    )


@st.composite
def programs(draw):
    lines = draw(EXTRAS)
    for name in "pq"[: draw(st.integers(1, 2))]:
        lines += draw(loops(name)) + draw(EXTRAS)
    text = "\n".join(lines)
    return "\n".join([line for k, v in SET_UP.items() if k in text for line in v] + lines)


# How the run is stopped, and where: as a share of its calls to step and evaluate.
STOPS = st.tuples(st.sampled_from(["signal", "signal", "kill", "caught"]), st.floats(0, 0.999))


def ahead(loader):
    batches = iter(loader)
    batch = next(batches, None)
    while batch is not None:
        following = next(batches, None)
        yield batch
        batch = following


def cycle(loader):
    while True:
        yield from loader


class Crash(Exception):
    pass


class Caught(Exception):
    pass


class Script:
    def __init__(self, run, stop):
        self.run, self.stop, self.calls = run, stop, 0
        self.model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.2), nn.Linear(4, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.02, momentum=0.5)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.95)
        self.optimizer._opt_called = True
        run.track(model=self.model, optimizer=self.optimizer, schedule=self.schedule)

    def strike(self, how):
        if self.stop == (how, self.calls):
            if how != "signal":
                # Outside its loops, a script that catches an error has simply ended.
                raise Caught if how == "caught" and self.run.position.open else Crash
            os.kill(os.getpid(), signal.SIGTERM)

    def step(self, batch):
        self.calls += 1
        self.strike("signal")
        self.strike("kill")
        scale = 1 + random.random() + self.run.state.get("count", 0) / 50
        result = self.run.step(lambda x: scale * self.model(x).tanh().mean(), batch, self.optimizer)
        self.strike("caught")
        self.log(loss=result.loss)

    def evaluate(self):
        def score(x):
            self.strike("signal")
            return {"score": self.model(x).mean()}

        self.calls += 1
        self.strike("kill")
        self.log(**self.run.evaluate(score, [self.batch] * 2))
        self.strike("caught")

    def fail(self):
        self.run.evaluate(lambda x: int("no number"), [self.batch])

    def grow(self):
        self.model.append(nn.Linear(1, 1))
        self.optimizer.add_param_group({"params": self.model[-1].parameters(), "initial_lr": 0.02})

    def count(self):
        self.run.state["count"] = self.run.state.get("count", 0) + 1
        return self.run.state["count"]

    def log(self, **values):
        self.run.log(values, show=False)


def play(program, folder, stop=None):
    """The weights, steps and state at the end; the rows; and the number of calls."""
    with samestep.Run(folder, lanes=1, threads=1, progress=False, save_every=2, keep=2) as run:
        s = Script(run, stop)
        s.batch = run.split(torch.ones(2, 3))
        sizes = zip("abcde", (8, 5, 6, 5, 4), strict=True)
        names = {k: run.loader(torch.randn(n, 3), 2, shuffle=True) for k, n in sizes}
        names |= {"s": s, "run": run, "model": s.model, "schedule": s.schedule}
        modules = {
            each.__name__: each for each in (io, itertools, random, torch, ahead, cycle, tqdm)
        }
        with contextlib.suppress(Caught):
            exec(program, names := {**names, **modules})
    return (samestep.digest(s.model), run.steps, run.state), s.calls


def outcome(program, stop):
    """ "exact", "other rows" (with the same bits), "refused: ..." or "WRONG"."""
    root = Path(tempfile.mkdtemp())
    try:
        with contextlib.redirect_stderr(io.StringIO()), seeds.preserved():
            expected, calls = play(program, root / "unbroken")
            with contextlib.suppress(SystemExit, Crash):
                play(program, root / "stopped", (stop[0], 1 + int(stop[1] * calls)))
            try:
                found, _ = play(program, root / "stopped")
            except samestep.SamestepError as error:
                return f"refused: {error}"
        if found != expected:
            return "WRONG"
        return "exact" if rows(root / "stopped") == rows(root / "unbroken") else "other rows"
    finally:
        shutil.rmtree(root)


def generate(count, first_seed, attempt):
    """Calls `attempt(program, stop)` so many times. A failure isn't shrunk, which would be slow."""
    options = settings(
        max_examples=count,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    seed(first_seed)(options(given(programs(), STOPS)(attempt)))()
