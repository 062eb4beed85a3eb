"""Each global that samestep replaces is named in one module, and a run puts it back."""

import ast
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from processes import results

import samestep
from samestep.base import patches

SOURCE = Path(samestep.__file__).parent
LISTED = {name: each for name, each in vars(patches).items() if isinstance(each, patches.Patch)}
OF_A_RUN = [
    name for name, each in LISTED.items() if each.path.startswith(("torch:", "torch.", "sys"))
]


def test_no_other_module_assigns_to_what_it_has_imported():
    found = []
    for path in set(SOURCE.rglob("*.py")) - {Path(patches.__file__)}:
        nodes = list(ast.walk(ast.parse(path.read_text())))
        imported = {
            (alias.asname or alias.name).partition(".")[0]
            for node in nodes
            if isinstance(node, ast.Import | ast.ImportFrom)
            if not (getattr(node, "module", None) or "").startswith("samestep")
            for alias in node.names
        }
        targets = [n for n in nodes if isinstance(n, ast.Attribute) and type(n.ctx) is not ast.Load]
        calls = [n for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func) == "setattr"]
        texts = map(ast.unparse, [*targets, *(call.args[0] for call in calls)])
        found += [text for text in texts if text.partition(".")[0] in imported and "(" not in text]
    assert found == ["rank_zero_only.rank"]  # which Lightning asks a strategy to set


def test_each_is_used():
    text = "".join(path.read_text() for path in SOURCE.rglob("*.py"))
    assert [name for name in LISTED if f"patches.{name}" not in text] == []


def test_a_run_applies_them_and_puts_them_back(tmp_path):
    def now():
        return {
            name: [type(each.owner), *map(vars(each.owner).get, each.names or ["allreduce"])]
            for name, each in vars(patches).items()
            if name in OF_A_RUN
        }

    def script():
        import transformers  # noqa: F401  (only then is cross_entropy replaced)

        before, seen = now(), set()

        def look(x):
            seen.update(name for name, value in now().items() if value != before[name])
            return {"loss": model(x).sum()}

        with samestep.Run(tmp_path, lanes=2) as run:
            run.track(model=(model := torch.nn.Linear(2, 1)))
            look(torch.ones(2))
            for x in run.parts(batch := run.split(torch.ones(2, 2))):
                look(x)["loss"].backward()
            run.evaluate(look, [batch])
        assert now() == before
        return set(OF_A_RUN) - seen

    assert results(2, script) == [{"MAKE_GROUP"}] * 2  # a rank's


def test_the_script_s_own_replacement_stays_where_a_patch_gives_way(monkeypatch):
    monkeypatch.setattr(sys, "exit", sys.exit)
    with patches.EXIT.apply(print):
        sys.exit = repr
    assert sys.exit is repr


def test_every_form_of_new_group_comes_to_the_one_function():
    def script():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        assert patches.WORLD.owner.default_pg is dist.group.WORLD
        with patches.NEW_GROUP.apply(lambda ranks, *_, **__: ranks):
            return dist.new_group([7])

    assert results(1, script) == [[7]]
