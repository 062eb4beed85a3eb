"""What a script can do with a sharded model, and what it is told when it can't."""

import contextlib
import copy
import gc
import weakref

import pytest
import torch
from processes import results
from safetensors.torch import load_file, save_file
from sharded_models import WORDS, Block, Language, adamw, data, loss_of
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import samestep
from samestep import SamestepError, cli

TOKENS = torch.arange(20).view(4, 5)


def started(folder=None, **options):
    run = samestep.Run(folder, lanes=4, progress=False, **options)
    plain = Language()
    model = run.shard(copy.deepcopy(plain))
    run.track(model=model, optimizer=(optimizer := adamw(model)))
    return run, plain, model, optimizer


def step(run, model, optimizer):
    return run.step(loss_of(model), run.split((TOKENS, TOKENS)), optimizer)


def test_reading_editing_and_running_it_outside_a_step(tmp_path):
    def program():
        run, plain, model, optimizer = started(tmp_path / "run")
        torch.testing.assert_close(
            weights := model.state_dict(), plain.state_dict(), rtol=0, atol=0
        )
        assert weights["head.weight"] is weights["embed.weight"]
        assert repr(model) == repr(plain)
        assert model.to(run.device).float() is model
        with torch.inference_mode():
            assert torch.equal(model.eval()(TOKENS), plain.eval()(TOKENS))
        with contextlib.suppress(KeyError), run.gathered(model.blocks[1]):
            model.blocks[1].up.weight.data.mul_(2)
            raise KeyError
        plain.blocks[1].up.weight.data.mul_(2)
        with run.gathered(model):
            twin = copy.deepcopy(model)
            assert not run.is_main or torch.equal(model(TOKENS), plain(TOKENS))
        assert samestep.digest(model) == samestep.digest(twin) == samestep.digest(plain)
        assert torch.equal(twin(TOKENS), plain(TOKENS))
        step(run, model, optimizer)
        run.save()
        trained = samestep.digest(model)
        model.load_state_dict(plain.state_dict())
        assert trained != samestep.digest(model) == samestep.digest(plain)
        run.load(model)
        samestep.load(tmp_path / "run", plain)
        assert trained == samestep.digest(model) == samestep.digest(plain)
        return trained

    [trained] = set(results(3, program))
    assert cli.main(["export", str(tmp_path / "run"), "-o", str(tmp_path / "out.safetensors")]) == 0
    assert samestep.digest(load_file(tmp_path / "out.safetensors")) == trained


def test_a_weight_that_isnt_here_raises_with_the_way_to_get_it():
    def program():
        run, _, model, optimizer = started()
        weight = model.head.weight
        for touch in (
            weight.sum,
            weight.tolist,
            weight.data_ptr,
            lambda: weight.detach().numpy(),
            lambda: weight.data.mul_(2),
            lambda: weight[0],
            lambda: torch.zeros(WORDS, 12).copy_(weight),
            lambda: torch.cat([weight, weight]),
            lambda: copy.deepcopy(model),
            lambda: setattr(weight, "data", torch.zeros(WORDS, 12)),
            # These go past its class.
            lambda: torch.tensor(weight),
            lambda: torch.ones(1).new_tensor(weight),
            lambda: (setattr(other := torch.ones(1), "data", weight), other.sum()),
            lambda: torch.ones(12) @ weight.as_subclass(torch.Tensor).T,
        ):
            with pytest.raises(SamestepError, match=r"embed.weight is spread .* run.gathered"):
                touch()
        with pytest.raises(RuntimeError, match=r"embed.weight is spread"):
            torch.jit.CompilationUnit("def twice(x):\n  return 2 * x\n").twice(weight)
        assert torch.tensor(1j).conj().imag.clone() == -1 and weight.new_ones(()) == 1
        with pytest.raises(RuntimeError, match="incompatible tensor type"):
            nn.Linear(12, WORDS).weight.data = weight.data
        with pytest.raises(SamestepError, match=r"can't be moved or cast"):
            model.double()
        with pytest.raises(SamestepError, match=r"outside run.step"):
            model(TOKENS).sum().backward()
        model.zero_grad()
        for alone in model.state_dict, lambda: model(TOKENS), run.gathered(model).__enter__:
            if run.is_main:
                with pytest.raises(SamestepError, match="only some processes came"):
                    alone()
            step(run, model, optimizer)
        with (
            pytest.raises(SamestepError, match="differ between the processes"),
            run.gathered(model),
        ):
            model.head.bias.data += run.rank
        if run.rank == 1:
            model.head.bias.data.copy_(torch.ones(WORDS))
        with pytest.raises(SamestepError, match=r"head.bias differs between processes 0 and 1"):
            step(run, model, optimizer)

    results(3, program)


def test_what_doesnt_work_is_refused_before_any_update():
    def program():
        run = samestep.Run(lanes=4)
        tied = Language()
        tied.head.weight = nn.Parameter(tied.embed.weight.data)
        for text, model, units in [
            ("share memory", tied, None),
            ("compiled", torch.compile(Language()), None),
            ("Give a lazy module its shapes", nn.LazyLinear(3), None),
            ("has no Conv2d", Language(), nn.Conv2d),
            ("takes module classes", Language(), "Block"),
        ]:
            with pytest.raises(SamestepError, match=text):
                run.shard(model, units)
        model = run.shard(Language(), Block)
        run.track(model=model)
        before, hooked = samestep.digest(model), adamw(model)
        hooked.register_step_pre_hook(lambda *_: None)
        batch = run.split((TOKENS, TOKENS))
        model.blocks[0].norm.requires_grad_(False)

        def writes(part):
            handle = model.blocks[0].norm.register_forward_hook(
                lambda m, *_: m.bias.data.__setitem__(-1, 0)
            )
            with handle:
                return loss_of(model)(part)

        def writes_outside(part):
            model.blocks[0].norm.weight.data.clamp_(max=0.5)
            return loss_of(model)(part)

        def transforms(part):
            return torch.func.grad(lambda x: model.head(x).sum())(torch.ones(12)).sum()

        for text, call in {
            "norm.weight was changed in": lambda: run.step(writes_outside, batch, adamw(model)),
            "jacrev can't run": lambda: run.step(transforms, batch, adamw(model)),
            "sharded already": lambda: run.shard(model),
            "compiled": lambda: run.track(model=torch.compile(model)),
            "Adafactor can't": lambda: step(run, model, torch.optim.Adafactor(model.parameters())),
            "has a hook": lambda: step(run, model, hooked),
            "leaves the whole gradient": lambda: run.backward(loss_of(model), batch),
            "norm.bias was changed in place": lambda: run.step(writes, batch, adamw(model)),
        }.items():
            with pytest.raises(SamestepError, match=text):
                call()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            run.step(
                lambda _: model.head(x := torch.ones(12)).sum() + x.add_(1).sum(),
                batch,
                adamw(model),
            )
        assert samestep.digest(model) == before
        run.track(other=(other := Language()))
        with pytest.raises(SamestepError, match="comes too late"):
            run.shard(other)

    results(2, program)


def test_a_batch_and_a_pass_that_were_begun_before_run_shard():
    """It deals the lanes out anew, so their parts are cut again."""

    def program(shard):
        run = samestep.Run(lanes=4)
        model, early, batches = Language(), run.split((TOKENS, TOKENS)), iter(data(run))
        first = next(batches)
        model = run.shard(model) if shard else model
        run.track(model=model, optimizer=(optimizer := adamw(model)))
        for batch in early, first, next(batches):
            run.step(loss_of(model), batch, optimizer)
        return samestep.digest(model)

    assert results(2, program, True) == results(1, program, False) * 2


def test_a_sharded_teacher_and_an_ordinary_student():
    def program(shard):
        run = samestep.Run(lanes=5)
        teacher, student, loader = Language().requires_grad_(False), Language(), data(run)
        teacher = run.shard(teacher) if shard else teacher
        optimizer = adamw(student)
        run.track(teacher=teacher, student=student, optimizer=optimizer)

        def loss(part):
            return (student(part[0]) - teacher(part[0])).square().mean()

        for batch in loader:
            run.step(loss, batch, optimizer, clip=1)
        for batch in loader:
            for part in run.parts(batch):
                loss(part).backward()
            optimizer.step()
            optimizer.zero_grad()
        return samestep.digest(student)

    assert results(3, program, True) == results(1, program, False) * 3


class Watch(TorchDispatchMode):
    """Notes the tensors of one shape that are made empty, as gathered weights are."""

    def __init__(self, shape):
        super().__init__()
        self.shape, self.storages, self.dtypes, self.most = shape, [], set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        made = func(*args, **kwargs or {})
        if func is torch.ops.aten.empty_like.default and made.shape == self.shape and made.is_cpu:
            self.storages.append(weakref.ref(made.untyped_storage()))
            self.dtypes.add(made.dtype)
        self.most = max(self.most, sum(each() is not None for each in self.storages))
        return made


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float), ("bf16", torch.bfloat16)])
def test_only_the_running_unit_and_the_next_are_here(precision, dtype):
    def program():
        run = samestep.Run(lanes=2, precision=precision)
        model = Language()
        model.blocks.extend(Block(12) for _ in range(5))
        optimizer = adamw(run.shard(model))
        run.track(model=model, optimizer=optimizer)
        step(run, model, optimizer)
        with Watch((37, 12)) as watch:
            step(run, model, optimizer)
        return watch.most, len(watch.storages), watch.dtypes

    assert results(2, program) == [(2, 16, {dtype})] * 2


class Scaled(Language):
    def __init__(self):
        super().__init__()
        self.scale, self.norm = nn.Parameter(torch.ones(3)), nn.BatchNorm1d(4)

    def reset_parameters(self):
        nn.init.ones_(self.scale)
        self.blocks[2].down.weight.data.mul_(0.001)


def test_a_model_from_the_meta_device_has_one_digest():
    def program():
        run = samestep.Run(lanes=4)
        with torch.device("meta"):
            model, unset = Scaled(), nn.ParameterList([torch.ones(3)])
        weights = run.shard(model).state_dict()
        assert model.head.weight is model.embed.weight
        assert weights["scale"].eq(1).all() and weights["norm.running_var"].eq(1).all()
        spreads = [weights[f"blocks.{index}.down.weight"].std() for index in range(3)]
        assert 0.05 < spreads[0] != spreads[1] > 0.05 > 100 * spreads[2] > 0
        with pytest.raises(SamestepError, match="Nothing gives 0 first values"):
            run.shard(unset)
        return samestep.digest(model)

    assert results(3, program) == results(1, program) * 3


class ScaledAfterwards(nn.Sequential):
    """As GPTs are often written: one rule for all modules, and then another for a few."""

    def __init__(self, scales):
        super().__init__(nn.Linear(4, 4), nn.TransformerEncoderLayer(4, 2, 8), nn.Linear(4, 4))
        self.apply(self._init_weights)
        if scales:
            nn.init.normal_(self[2].weight, std=0.001)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight, std=0.02)


def test_first_values_that_the_meta_device_would_lose_are_refused():
    def program():
        run = samestep.Run(lanes=2)
        with torch.device("meta"):
            zeroed, scaled, plain = Language(), ScaledAfterwards(True), ScaledAfterwards(False)
        nn.init.zeros_(zeroed.blocks[1].down.weight)
        for model, name in (zeroed, "blocks.1.down.weight"), (scaled, "2.weight"):
            with pytest.raises(SamestepError, match=f"wrote to {name} is lost"):
                run.shard(model)
        assert 0.01 < run.shard(plain).state_dict()["2.weight"].std() < 0.04

    results(1, program)


def test_weights_from_a_file(tmp_path):
    plain = Language().half()
    stored = {k: v for k, v in plain.state_dict().items() if k != "head.weight"}
    save_file(stored, tmp_path / "model.safetensors")
    save_file({k: v for k, v in stored.items() if "1.up" not in k}, tmp_path / "less.safetensors")
    save_file({**stored, "head.weight": -stored["embed.weight"]}, tmp_path / "untied.safetensors")
    renamed = {k.replace("embed", "words"): v for k, v in stored.items()}
    save_file(renamed, tmp_path / "renamed.safetensors")
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "less.safetensors").read_bytes()[:-9])

    def program():
        run = samestep.Run(lanes=4)
        with torch.device("meta"):
            model, wider = Language(), Language(16)
        for text, path in {
            "has no blocks.1.up": "less",
            "can't be read": "cut",
            "is tied": "untied",
            "has words.weight, which the model lacks": "renamed",
        }.items():
            with pytest.raises(SamestepError, match=text):
                run.shard(model, weights=tmp_path / f"{path}.safetensors")
        with pytest.raises(SamestepError, match=r"\[16\] in the model and \[12\] in"):
            run.shard(wider, weights=tmp_path)
        return samestep.digest(run.shard(model, weights=tmp_path))

    assert results(3, program) == [samestep.digest(plain.float())] * 3


def test_process_0_s_buffers_count_and_a_dropped_model_is_freed():
    def program():
        with samestep.Run(lanes=2) as run:
            model, kept = nn.BatchNorm1d(3), run.shard(nn.Linear(2, 2))
            model.running_mean.fill_(run.rank + 1)
            assert run.shard(model).running_mean.eq(1).all()
            run.evaluate(lambda x: {"y": model(x).sum(1)}, run.split(torch.randn(4, 3)))
            weight = weakref.ref(model.weight)
            model = None
            gc.collect()  # the modules
            gc.collect()  # and then their units
            assert weight() is None
        with pytest.raises(SamestepError, match="a run that has ended"):
            kept(torch.ones(2))

    results(2, program)


def test_a_matrix_that_autocast_would_cast_by_itself_too_is_refused():
    def program():
        run, _, model, optimizer = started(precision="bf16")

        def loss(x):
            own = torch.linalg.vecdot(torch.ones(12), model.blocks[0].up.weight)
            return model(x).mean() + own.mean()

        with pytest.raises(SamestepError, match=r"blocks.0.up.weight is used both by its layer"):
            run.step(loss, run.split(TOKENS), optimizer)

    results(1, program)
