"""Generates training scripts as text. `loop_trials` stops each at some point, and resumes it."""

import ast
import random
import re
import textwrap
from typing import NamedTuple


class Habit(NamedTuple):
    """One thing that scripts do, as the lines that it adds to each place."""

    names: str = ""  # the variables that are compared at the end
    above: str = ""
    top: str = ""  # of an epoch
    step: str = ""  # after each step, which has given `result`
    end: str = ""  # of an epoch, after the evaluation that has given `score`
    below: str = ""  # each loop
    last: str = ""
    scale: str = ""  # a term of the loss's factor, so that the weights depend on the habit
    stop: str = ""  # the condition of a `break` at an epoch's end
    leave: str = ""  # that of a `break` after a step


VARIABLES = [
    Habit("best", "best = float('inf')", end="best = min(best, score)"),
    Habit(
        "lowest bad",
        "lowest, bad = float('inf'), 0",
        end="if score < lowest - 0.02:\n    lowest, bad = score, 0\nelse:\n    bad += 1",
        stop="bad >= 1",
    ),
    Habit(
        "means",
        "means = []",
        top="total, seen = 0.0, 0",
        step="total += result.loss\nseen += 1",
        end="means.append(total / max(seen, 1))",
    ),
    Habit("count", "count = 0", step="count += 1", scale="min(count, 5) / 10"),
    Habit("done", "done = 0", step="done += 1", leave="done >= 5", stop="done >= 5"),
    Habit("", top="taken = 0", step="taken += 1", leave="taken == 2"),
    Habit(
        "warm",
        "warm = 0",
        step="warm += 1\noptimizer.param_groups[0]['lr'] = 0.01 * min(warm, 4)",
    ),
    Habit(
        "history",
        "history = {'loss': [], 'score': []}",
        step="history['loss'].append(result.loss)",
        end="history['score'].append(score)",
    ),
    Habit(
        "by_epoch",
        "by_epoch = collections.defaultdict(list)",
        step="by_epoch[epoch].append((run.steps, result.loss))",
    ),
    Habit(
        "recent",
        "recent = collections.deque(maxlen=3)",
        step="recent.append(result.loss)",
        scale="sum(recent) / 10",
    ),
    Habit("signs", "signs = set()", step="signs.add(round(result.loss, 1))"),
    Habit(
        "smooth",
        "smooth = None",
        step="smooth = result.loss if smooth is None else 0.9 * smooth + 0.1 * result.loss",
    ),
    Habit("sums", "sums = torch.zeros(3)", step="sums += batch.whole().sum(0)"),
    Habit(
        "center",
        "center = torch.zeros(3)",
        step="center = 0.9 * center + 0.1 * batch.whole().mean(0)",
        scale="center.sum().item() / 10",
    ),
    Habit("table", "table = np.zeros(4)", step="table[run.steps % 4] += result.loss"),
    Habit("curve", "curve = np.empty(0)", end="curve = np.append(curve, score)"),
    Habit(
        "draw",
        "rng, draw = random.Random(1), 0.0",
        step="draw = rng.random()",
        scale="draw",
    ),
    Habit(
        "mix",
        "numpy_rng, mix = np.random.default_rng(2), 0.0",
        top="mix = numpy_rng.beta(1, 1)",
        scale="mix",
    ),
    Habit(
        "",
        "generator = torch.Generator().manual_seed(3)",
        step="model[0].bias.data += 0.01 * torch.randn(4, generator=generator)",
    ),
    Habit(
        "", "args = argparse.Namespace(weight=0.5)", end="args.weight *= 0.5", scale="args.weight"
    ),
    # These are first bound inside the loop.
    Habit("last_loss", step="last_loss = result.loss"),
    Habit("last_score last_epoch", end="last_score, last_epoch = score, epoch"),
    Habit(
        "record record_epoch",
        "record = float('inf')",
        end="if score < record:\n    record, record_epoch = score, epoch",
    ),
]
HELPERS = [
    Habit(
        "ticks",
        "def make_counter():\n    calls = 0\n    def tick(by):\n        nonlocal calls\n"
        "        calls += by\n        return calls\n    return tick\ntick = make_counter()",
        step="tick(1)",
        last="ticks = tick(0)",
        scale="tick(0) / 20",
    ),
    Habit(
        "averages",
        "meter, averages = Meter(), []",
        top="meter.reset()",
        step="meter.update(result.loss)",
        end="averages.append(meter.sum / max(meter.count, 1))",
    ),
    Habit(
        "epoch_sums",
        "epoch_sums = []",
        top="meters = {'loss': Meter()}",
        step="meters['loss'].update(result.loss)",
        end="epoch_sums.append(meters['loss'].sum)",
    ),
    Habit("stopper", "stopper = Stopper()", end="stopper.see(score)", stop="stopper.should_stop"),
    Habit("stopper2", "stopper2 = Stopper()", stop="stopper2.see(score)"),
    Habit("", "decay = lr_scheduler.ExponentialLR(optimizer, 0.9)", step="decay.step()"),
    Habit(
        "",
        "plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.2)",
        end="plateau.step(score)",
    ),
    Habit("ema", "ema = swa_utils.AveragedModel(model)", step="ema.update_parameters(model)"),
    Habit(
        "shadow",
        "shadow = {k: v.clone() for k, v in model.state_dict().items()}",
        step="for key in shadow:\n    shadow[key].lerp_(model.state_dict()[key], 0.1)",
    ),
    Habit(
        "best_model",
        "best_model, best_score = None, float('inf')",
        end="if score < best_score:\n    best_model, best_score = copy.deepcopy(model), score",
    ),
    Habit(
        "kept_score",
        "kept, kept_score = copy.deepcopy(model.state_dict()), float('inf')",
        end="if score < kept_score:\n"
        "    kept, kept_score = copy.deepcopy(model.state_dict()), score",
        below="model.load_state_dict(kept, strict=False)",
    ),
    Habit("first", "first = copy.deepcopy(model)", scale="first[0].bias.sum().item() / 10"),
]
FILES = [
    Habit(
        above="log = open('log.csv', 'w')\nlog.write('step,loss\\n')",
        step="print(run.steps, result.loss, sep=',', file=log)",
        last="log.close()",
    ),
    Habit(
        above="Path('scores.txt').write_text('score\\n')",
        end="with open('scores.txt', 'a') as file:\n    file.write(f'{score}\\n')",
    ),
    Habit(
        above="scores = []\nPath('scores.json').write_text('[]')",
        end="scores.append(score)\nPath('scores.json').write_text(json.dumps(scores))",
    ),
    Habit(
        above="losses = []",
        step="losses.append(result.loss)",
        last="np.savetxt('losses.txt', losses)",
    ),
    Habit(
        above="to_beat = float('inf')",
        end="if score < to_beat:\n    to_beat = score\n"
        "    torch.save(model.state_dict(), 'best.pt')",
    ),
    Habit(end="torch.save(model.state_dict(), f'epoch-{epoch}.pt')"),
    Habit(below="torch.save(model.state_dict(), PHASE + '.pt')"),
]
# Lines that may stand anywhere.
ASIDES = [
    "evaluate()",
    "run.log({'noise': random.random()}, show=False)",
    "run.state['count'] = run.state.get('count', 0) + 1",
    "model[0].bias.data += 0.01 * torch.randn(4)",
    "model[1].p = 0.1 + 0.3 * random.random()",
    "try:\n    run.evaluate(lambda x: int('no number'), valid)\nexcept ValueError:\n    pass",
    "next(iter(train))",
    "for _ in train:\n    break",
    "run.log({'first': next(iter(other)).whole().sum()}, show=False)",
    "run.log({'all': sum(each.size for each in other)}, show=False)",
]

# Each form has its weight. BODY trains on `batch`.
PASSES = {
    "for batch in train:\n    BODY": 60,
    "for batch in tqdm(train, file=io.StringIO()):\n    BODY": 8,
    "for i, batch in enumerate(train):\n    BODY\n    run.log({'i': i}, show=False)": 6,
    "for i, batch in enumerate(train):\n    BODY\n    if i == 1:\n        break": 2,
    "for _, batch in enumerate(tqdm(train, file=io.StringIO())):\n    BODY": 2,
    "for batch in itertools.islice(train, 2):\n    BODY": 2,
    "for _, batch in zip(range(2), train):\n    BODY": 1,
    "for batch, second in zip(train, other):\n    train_on(second)\n    BODY": 2,
    "for batch in train:\n    train_on(next(endless))\n    BODY": 1,
    "for batch in train:\n    if batch.index == 2:\n        break\n    BODY": 1,
    "for batch in train:\n    BODY\n    if batch.index == 1:\n        break": 1,
    "for batch in train:\n    if batch.index == 1:\n        continue\n    BODY": 1,
    "for batch in ahead(train):\n    BODY": 1,
    "for whole in train:\n    batch = run.split(whole.whole() * 2)\n    BODY": 1,
    "for batch in itertools.islice(endless, 3):\n    BODY": 1,
    "for batch in itertools.islice(cycling, 2):\n    BODY": 1,
    "for batch in other:\n    train_on(batch)\nfor batch in train:\n    BODY": 2,
    "try:\n    for batch in train:\n        BODY\n        if batch.index == 1:\n"
    "            raise KeyError\nexcept KeyError:\n    pass": 1,
}
STEPS = {
    "batch = next(endless)\nBODY": 8,
    "batch = run.split(torch.randn(4, 3))\nBODY": 6,
    "batch = next(cycling)\nBODY": 2,
    "train_on(next(endless))\nbatch = next(endless)\nBODY": 1,
    "batch = next(iter(train))\nBODY": 1,
    "batch = run.split(drawn)\nBODY\ndrawn = torch.randn(4, 3)": 2,
    "batch = fetched\nBODY\nfetched = next(feed)": 1,
    "batch, fetched = fetched, next(feed)\nBODY": 1,
    "try:\n    batch = next(renewed)\nexcept StopIteration:\n"
    "    renewed = iter(spare)\n    batch = next(renewed)\nBODY": 2,
}
LOOPS = {
    "for epoch in run.epochs(COUNT, name=PHASE):": 62,
    "for epoch in tqdm(run.epochs(COUNT, name=PHASE), file=io.StringIO()):": 6,
    "for epoch in run.range(2 * COUNT, name=PHASE):": 20,
    "for epoch in range(COUNT):": 6,
    "epoch = 0\nwhile epoch < COUNT:\n    epoch += 1": 2,
    "for turn in run.epochs(2, name=PHASE):\n    for epoch in run.epochs(2, name='inner'):": 4,
}
LAYOUTS = {"module": 4, "main": 3, "fit": 2}
STOPS = {"signal": 8, "kill": 6, "error": 2, "finished": 2}

# What a script gets if it uses the name. Each may use those before it.
DEFINITIONS = {
    "Meter": """class Meter:
    def __init__(self):
        self.reset()
    def reset(self):
        self.sum, self.count = 0.0, 0
    def update(self, value):
        self.sum += value
        self.count += 1""",
    "Stopper": """@dataclasses.dataclass
class Stopper:
    best: float = float('inf')
    should_stop: bool = False
    def see(self, score):
        self.should_stop = score > self.best - 0.02
        self.best = min(self.best, score)
        return self.should_stop""",
    "ahead": """def ahead(loader):
    batches = iter(loader)
    batch = next(batches, None)
    while batch is not None:
        following = next(batches, None)
        yield batch
        batch = following""",
    "cycle": "def cycle(loader):\n    while True:\n        yield from loader",
}
SOURCES = {
    "other": "other = run.loader(torch.randn(4, 3), 2, shuffle=True)",
    "endless": "endless = run.loader(torch.randn(5, 3), 2, shuffle=True).forever()",
    "cycling": "cycling = cycle(run.loader(torch.randn(5, 3), 2, shuffle=True))",
    "drawn": "drawn = torch.randn(4, 3)",
    "fetched": "feed = run.loader(torch.randn(4, 3), 2).forever()\nfetched = next(feed)",
    "renewed": "spare = run.loader(torch.randn(6, 3), 2, shuffle=True)\nrenewed = iter(spare)",
}
IMPORTS = """import argparse, collections, copy, dataclasses, io, itertools, json, random
from pathlib import Path
import numpy as np, samestep, torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from tqdm import tqdm
from loop_trials import Interrupted, is_out_of_time, may_stop, phase_ends, report"""
RUN = "with samestep.Run('run', lanes=1, threads=1, progress=False, save_every={}) as run:"
SET_UP = """model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.2), nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
train = run.loader(torch.randn(6, 3), 2, shuffle=True)
valid = [run.split(torch.randn(2, 3))]
run.track(model=model, optimizer=optimizer)
def train_on(batch, scale=1.0):
    may_stop()
    loss = lambda x: scale * (model(x).tanh() - x[:, :1]).square().mean()
    return run.step(loss, batch, optimizer)
def evaluate():
    def scores(x):
        may_stop()
        return {'score': (model(x).tanh() - x[:, :1]).square().mean()}
    return run.evaluate(scores, valid)['score']"""
NEW_LAYER = """if epoch == 1:
    model.append(nn.Linear(1, 1))
    optimizer.add_param_group({'params': model[-1].parameters()})"""


def block(*parts):
    return "\n".join(part for part in parts if part)


def under(header, *parts):
    """`parts`, as the body of the last `for`, `while` or other statement in `header`."""
    opening = [line for line in header.splitlines() if line.endswith(":")][-1]
    margin = " " * (len(opening) - len(opening.lstrip()) + 4)
    return block(header, textwrap.indent(block(*parts), margin))


def uses(text, name):
    return bool(re.search(rf"\b{name}\b", text))


def assigned(text):
    nodes = ast.walk(ast.parse(text))
    return {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}


class Writer:
    """Draws one script."""

    def __init__(self, rng):
        self.rng = rng
        self.layout = self.pick(LAYOUTS)
        self.habits = [
            *rng.sample(VARIABLES, rng.randint(1, 3)),
            *rng.sample(HELPERS, rng.randint(0, 2)),
            *rng.sample(FILES, rng.randint(0, 2)),
        ]
        self.names = self.lines("names").split()
        self.shared = set()  # what an epoch's function assigns for the code around it

    def pick(self, weights):
        return self.rng.choices(list(weights), weights.values())[0]

    def sometimes(self, chance, text):
        return text if self.rng.random() < chance else ""

    def aside(self):
        return self.sometimes(0.08, self.rng.choice(ASIDES))

    def lines(self, place):
        return block(*(getattr(habit, place) for habit in self.habits))

    def breaks(self, place):
        return block(*(f"if {each}:\n    break" for each in self.lines(place).splitlines()))

    def training(self, forms, *more):
        scale = " + ".join(["1", *self.lines("scale").splitlines()])
        step = f"result = train_on(batch, {scale})"
        body = block(step, "may_stop()", self.lines("step"), self.aside(), *more)
        return re.sub(r"( *)BODY", lambda m: textwrap.indent(body, m[1]), self.pick(forms))

    def loop(self, is_last):
        header = self.pick(LOOPS).replace("COUNT", str(self.rng.randint(2, 3)))
        top, function = self.lines("top"), ""
        log = "run.log({'score': score}, show=False)"
        end = block("score = evaluate()", log, self.lines("end"), "may_stop()", self.aside())
        # Below an inner loop's break the script would train on, and so not stop at all.
        can_stop = is_last and "turn" not in header
        limit = self.sometimes(0.15 * can_stop, "if is_out_of_time():\n    break")
        breaks = block(self.breaks("stop"), limit)
        if "run.range" in header:
            now_and_then = under("if epoch % 2 == 1:", end, breaks, top)
            text = block(top, under(header, self.training(STEPS), now_and_then))
        else:
            grows = self.sometimes(0.04 * ("optimizer" not in self.lines("above")), NEW_LAYER)
            grows = "" if uses(self.lines("above"), "ema") else grows
            epoch = block(
                grows, top, self.aside(), self.training(PASSES, self.breaks("leave")), end
            )
            if self.rng.random() < 0.3:
                function, epoch = self.as_function(epoch), "score = one_epoch(epoch)"
            text = under(header, epoch, breaks)
        if self.sometimes(0.15 * is_last, "caught"):
            text = block(under("try:", text), "except Interrupted:\n    pass")
        return block(function, text, self.lines("below"), "phase_ends(run)", self.aside())

    def as_function(self, epoch):
        outer = assigned(epoch) & {*assigned(self.lines("above")), *self.names}
        self.shared |= outer
        keyword = "global" if self.layout == "module" else "nonlocal"
        declaration = f"{keyword} {', '.join(sorted(outer))}" if outer else ""
        return under("def one_epoch(epoch):", declaration, epoch, "return score")

    def above(self):
        """`nonlocal` needs a variable, even one that has no value yet."""
        text = self.lines("above")
        unbound = sorted(self.shared - assigned(text)) if self.layout != "module" else []
        return block(text, *(f"{name}: float" for name in unbound), self.aside())

    def script(self):
        phases = ["'first'", "'second'"][: 1 + (self.rng.random() < 0.25)]
        values = ", ".join(f"{name}={name}" for name in self.names)
        if self.layout == "fit":
            loop = self.loop(is_last=len(phases) == 1).replace("PHASE", "phase")
            fit = under("def fit(phase):", self.above(), loop, self.lines("last"))
            calls = [f"of_{each[1:-1]} = fit({each})" for each in phases]
            body = block(fit, f"    return dict({values})", *calls)
            values = ", ".join(f"of_{each[1:-1]}=of_{each[1:-1]}" for each in phases)
        else:
            loops = [self.loop(each == phases[-1]).replace("PHASE", each) for each in phases]
            body = block(self.above(), *loops, self.lines("last"))
        sources = block(*(text for name, text in SOURCES.items() if uses(body, name)))
        if self.layout == "fit" and (outer := assigned(sources) & assigned(fit)):
            declaration = f"def fit(phase):\n    global {', '.join(sorted(outer))}"
            body = body.replace("def fit(phase):", declaration)
        header = RUN.format(self.rng.choice([None, 2, 2]))
        text = under(header, SET_UP, sources, body, f"report(run, model, {values})")
        if self.layout == "main":
            text = block(under("def main():", text), "main()")
        return block(IMPORTS, *(v for k, v in DEFINITIONS.items() if uses(text, k)), text) + "\n"

    def stops(self, script):
        """How each start but the last one ends, and where: as a share of the places for it."""
        kinds = dict(STOPS)
        if "is_out_of_time()" in script:
            kinds["time limit"] = sum(kinds.values())
        count = 1 + (self.rng.random() < 0.15)
        return [(self.pick(kinds), round(self.rng.uniform(0, 0.99), 2)) for _ in range(count)]


def generate(count, seed):
    """So many scripts, each with its stops."""
    for number in range(count):
        writer = Writer(random.Random(f"{seed}/{number}"))
        yield (script := writer.script()), writer.stops(script)
