"""Each private name of torch that samestep relies on does what it is used for."""

import ast
import random
import re
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.testing._internal.two_tensor
from processes import results
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint

from samestep.base import compat, seeds

SOURCE = Path(compat.__file__).parents[1]
# Private by their look, and not torch's: Python's own, and Hugging Face's.
OTHERS = {"_exit", "_getframe", "_current_frames", "_replace", "_asdict", "_make", "_proc_member"}
OTHERS |= {"_actions", "_option_string_actions", "_group_actions", "_mutually_exclusive_groups"}
OTHERS |= {"_ex_iterable", "_run_module_as_main"}
# The launcher subclasses torchelastic's agent, which names the members for subclasses so.
OTHERS |= {"_start_workers", "_monitor_workers", "_pcontext", "_worker_group"}


def test_no_other_module_uses_a_private_name_of_torch():
    trees = {path: ast.parse(path.read_text()) for path in SOURCE.rglob("*.py")}
    del trees[SOURCE / "base/compat.py"]
    # These are written against one other library each, whose tested versions pyproject.toml names.
    others = {"hf", "lightning", "meters.py"}
    trees = {k: v for k, v in trees.items() if not others & {*k.relative_to(SOURCE).parts}}
    nodes = [(path, node) for path, tree in trees.items() for node in ast.walk(tree)]
    ours = {node.name for _, node in nodes if isinstance(node, ast.FunctionDef)}
    attributes = [(path, node) for path, node in nodes if isinstance(node, ast.Attribute)]
    ours |= {
        n.attr
        for _, n in attributes
        if isinstance(n.ctx, ast.Store) and ast.unparse(n.value) == "self"
    }
    used = [(path.name, node.attr) for path, node in attributes]
    for path, node in nodes:
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith("torch"):
            used += [
                (path.name, each)
                for each in (*node.module.split("."), *(n.name for n in node.names))
            ]
    private = {each for each in used if re.match("_[a-zA-Z]", each[1])}
    assert {each for each in private if each[1] not in ours | OTHERS} == set()


def test_every_name_is_tested_here():
    tree, text = ast.parse(Path(compat.__file__).read_text()), Path(__file__).read_text()
    names = [getattr(n, "name", None) or ast.unparse(n).split()[0].rstrip(":") for n in tree.body]
    public = [
        name for name in names if name in vars(compat) and name[0] != "_" and name != "Tensors"
    ]
    assert len(public) > 25
    assert [name for name in public if not re.search(rf"compat\.{name}\b", text)] == []


def test_kernels_for_many_tensors():
    tensors = [torch.zeros(4), torch.zeros(9)]
    compat.foreach_copy_([], [])
    compat.foreach_copy_(tensors, [torch.ones(4), torch.ones(9)])
    compat.foreach_add_(tensors, 1)
    assert list(compat.foreach_norm(tensors)) == [4, 6]


@pytest.mark.parametrize("skips", [0.0, 1.0])
def test_fused_updates_obey_found_inf(skips):
    weights, flag = torch.ones(3, 1), torch.tensor(skips)
    common = {"lr": 0.5, "weight_decay": 0.0, "maximize": False, "found_inf": flag}
    sgd = {"momentum": 0.0, "dampening": 0.0, "nesterov": False, "is_first_step": False}
    compat.fused_sgd_([weights[0]], [torch.ones(1)], [], **common, **sgd)
    for weight, kernel in zip(weights[1:], (compat.fused_adam_, compat.fused_adamw_), strict=True):
        state = [torch.zeros(1)], [torch.zeros(1)], [], [torch.ones(())]
        kernel(
            [weight], [torch.ones(1)], *state, beta1=0.9, beta2=0.9, eps=0, amsgrad=False, **common
        )
    torch.testing.assert_close(weights, torch.full((3, 1), 1.0 if skips else 0.5))


def test_tensors():
    tensor = torch.zeros(2).add_(1)
    assert compat.version(tensor) == 1
    compat.set_version(tensor, 7)
    assert compat.version(tensor) == 7
    copy = compat.lazy_clone(tensor)
    assert tensor.sum() == 2 and compat.data_address(tensor) == compat.data_address(copy)
    tensor.data.mul_(2)
    assert copy.sum() == 2 and compat.data_address(tensor) != compat.data_address(copy)
    assert compat.lazy_clone(torch.frombuffer(bytearray(4), dtype=torch.float)) is None
    wrapper = torch.testing._internal.two_tensor.TwoTensor(tensor, tensor)
    assert [compat.is_plain(each) for each in (tensor, tensor.to_sparse(), wrapper)] == [1, 0, 0]
    assert compat.is_alone(torch.ones(2)) or torch.__version__ < "2.7"
    assert not compat.is_alone(tensor[:1])
    one, other = torch.empty(2, device="meta"), torch.empty(2, device="meta")
    assert compat.storage_id(one) == compat.storage_id(one[1:]) != compat.storage_id(other)
    sparse = torch.sparse_coo_tensor([[0, 0]], [1, 2], check_invariants=True)
    assert [each.tolist() for each in compat.uncoalesced(sparse)] == [[[0, 0]], [1, 2]]


def test_modules():
    model = nn.Sequential(nn.BatchNorm2d(2), nn.Dropout1d())
    norm, dropout = compat.children_of(model).values()
    assert isinstance(norm, compat.BatchNorm) and isinstance(dropout, compat.Dropout)
    norm.register_buffer("cache", None, persistent=False)
    norm.bias.requires_grad_(False)
    assert list(compat.parameters_of(norm)) == ["weight", "bias"]
    assert list(map(id, compat.trainable([model, norm, norm]))) == [id(norm.weight)]
    assert list(compat.buffers_of(norm))[-2:] == ["num_batches_tracked", "cache"]
    assert compat.unsaved_buffers_of(norm) == {"cache"}
    assert all(isinstance(vars(norm)[each], dict) for each in compat.MODULE_TABLES)
    assert "cache" in vars(norm)[compat.BUFFERS] and "bias" in vars(norm)[compat.PARAMETERS]
    dropout.register_forward_hook(print)
    assert [len(each) for each in compat.tables_of(dropout)] == [0, 0, 0, 0, 1, 0, 0]
    assert vars(dropout).keys() - compat.MODULE_ATTRIBUTES == {"p", "inplace"}
    assert not compat.is_script_table(compat.buffers_of(norm))
    assert getattr(model.state_dict(), compat.STATE_DICT_METADATA)["0"] == {"version": 2}


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch has dropped TorchScript")
def test_a_script_module():
    assert compat.is_script_table(compat.buffers_of(torch.jit.script(nn.BatchNorm1d(2))))


def test_backward_and_what_a_hook_can_learn_of_it():
    x, y, seen = torch.ones((), requires_grad=True), torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: seen.append((compat.in_backward(), compat.backward_keeps_graph())))
    compat.backward([x * y], [torch.tensor(2.0)], [x])
    assert (x.grad, y.grad) == (2, None)
    compat.backward([x * y], [torch.tensor(2.0)], [])
    assert (x.grad, y.grad) == (4, 2)
    (x * y).backward(retain_graph=True)
    assert seen == [(True, False), (True, False), (True, True)] and not compat.in_backward()
    assert not compat.post_accumulate_hooks(x)
    handles = [x.register_post_accumulate_grad_hook(print) for _ in range(2)]
    assert list(compat.post_accumulate_hooks(x)) == [each.id for each in handles]


def test_the_compiler_s_own_calls_are_told_from_those_that_it_folds():
    def compile_once():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        # It stands where samestep's own group asks, whose frames don't count as the caller's.
        names = {"__name__": "samestep.group", "compat": compat, "seen": (seen := [])}
        rank = "lambda _: seen.append(compat.is_folding_a_constant()) or 0"
        dist.ProcessGroup.rank = eval(rank, names)
        # A backend runs while the compiler does, as its logging does.
        torch.compile(torch.sin, backend=lambda graph, _: (dist.get_rank(), graph)[1])(
            torch.ones(1)
        )
        own, seen[:] = set(seen), []
        torch.compile(lambda x: x + dist.get_rank(), backend="eager")(torch.ones(1))
        return own, any(seen)

    assert results(1, compile_once) == [({False}, True)]


def test_a_lock_on_a_parameter(monkeypatch):
    monkeypatch.setattr(compat, "_LOCKS_FOR_HOOKS", True)
    x, seen = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: seen.append(compat.has_locked_a_parameter()))
    x.register_post_accumulate_grad_hook(lambda _: seen.append(compat.has_locked_a_parameter()))
    x.sin().backward()
    assert seen == [False, True] and not compat.has_locked_a_parameter()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_search_of_the_graph(reentrant):
    x = torch.ones((), requires_grad=True)
    root = checkpoint(torch.sin, x * x, use_reentrant=reentrant)
    leaves, may_reenter = compat.search_graph([root])
    assert (list(map(id, leaves)), may_reenter) == ([id(x)], reentrant)


def test_modes_of_a_thread():
    before = compat.set_engine_modes(False, False)
    assert compat.set_engine_modes(*before) == (False, False) != before
    with torch.device("meta"):
        [mode] = compat.function_modes()
    compat.push_function_mode(mode)
    made = torch.ones(1)
    compat.pop_function_mode()
    assert made.is_meta and torch.ones(1).is_cpu
    with torch.profiler.profile():
        assert compat.is_profiling()
    assert not compat.is_profiling()


@pytest.mark.filterwarnings("error")
def test_optimizers():
    optimizer, calls = torch.optim.SGD([nn.Parameter(torch.ones(1))]), []
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    compat.mark_stepped(optimizer)
    scheduler.step()
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    setattr(optimizer, compat.INIT_GROUP, lambda group, *_: calls.append(group["lr"]))
    optimizer.step()
    assert calls == ["before", optimizer.param_groups[0]["lr"], "after"]
    with register_optimizer_step_pre_hook(print):
        assert print in compat.step_hooks(optimizer) and len(compat.step_hooks(optimizer)) == 3


def test_compiling():
    def static():
        from torch._dynamo import config

        model = nn.Linear(1, 1)
        assert compat.uncompiled(torch.compile(model)) is compat.uncompiled(model) is model
        before = config.automatic_dynamic_shapes
        compat.use_static_shapes()
        during = config.automatic_dynamic_shapes
        compat.allow_dynamic_shapes()
        assert config.automatic_dynamic_shapes == before
        nested = nn.Sequential(torch.compile(model))
        assert list(map(compat.plain_name, nested.state_dict())) == ["0.weight", "0.bias"]
        return before, during

    assert results(1, static) == [(True, False)]


@pytest.mark.skipif(
    torch.__version__ < "2.7" and not dist.is_nccl_available(), reason="only NCCL is aborted"
)
def test_devices_and_process_groups():
    def abort():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        compat.set_timeout(dist.group.WORLD, limit := timedelta(seconds=7))
        assert dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout == limit
        compat.abort_process_group(None)
        torch.utils.rename_privateuse1_backend("ours")
        return dist.is_initialized(), compat.plugged_in_device_type()

    assert results(1, abort) == [(False, "ours")]


def test_only_an_optimizer_that_was_built_takes_load_hooks():
    assert compat.takes_load_hooks(torch.optim.SGD([torch.zeros(1)]))
    assert not compat.takes_load_hooks(object.__new__(torch.optim.SGD))


def test_the_record_of_process_groups():
    def look():
        from samestep.lanes.process_group import group_of

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        for _ in range(2):
            compat.register_group(group_of((1, 2)))
        assert dist.distributed_c10d._resolve_process_group(group_of((1, 2)).group_name)
        assert all(hasattr(dist.ProcessGroup, name) for name in compat.OLDER_COLLECTIVES)
        return compat.finished_work([torch.ones(())]).get_future().wait()

    assert results(1, look) == [[1]]


def test_kernel_settings():
    def changed():
        before = compat.kernel_settings()
        from torch.backends import cuda, cudnn

        cudnn.benchmark = cuda.matmul.allow_tf32 = True
        return [name for name, now in compat.kernel_settings().items() if now != before[name]]

    benchmark, tf32, *_ = results(1, changed)[0]
    assert benchmark == "cudnn.benchmark" and tf32.startswith("TF32")


def test_a_hook_on_every_module():
    seen, model = [], nn.Sequential(nn.Identity())
    with compat.hook_on_every_module(lambda module, _: seen.append(module)):
        model(0)
    model(0)
    assert seen == [model, model[0]]


def test_the_terms_of_a_loss():
    x, y = torch.ones(3, 2, requires_grad=True), torch.tensor([0, 1, -100])
    entropy = nn.functional.cross_entropy(x, y)
    assert compat.terms_of(entropy / 4 + 0.1 * x.mean()) == [
        (2, True, 3, False),
        (6, True, 0, False),
    ]
    assert compat.terms_of(entropy + x.norm())[1] is compat.UNKNOWN_TERM
    (copy := x.sum().clone()).grad_fn.metadata[compat.TERMS] = [compat.Term(7)]
    assert compat.terms_of(copy) == [compat.Term(7)]
    assert list(map(nn._reduction.get_enum, ("mean", "sum"))) == [compat.MEAN, compat.SUM]
    terms = compat.terms_of(x.sum() / torch.tensor(5) - x.sum())
    assert terms == [(5, True, 0, False), compat.Term(None)]
    assert compat.terms_of(entropy * torch.tensor(0.5)) == [(2, True, 3, True)]
    assert compat.terms_of(nn.functional.mse_loss(x[:2], x[1:])) == [compat.Term(4)]


@pytest.mark.skipif(torch.__version__ < "2.7", reason="a saved tensor doesn't show its hook")
def test_the_terms_of_a_checkpointed_loss_are_not_read():
    x, y = torch.ones(3, 2, requires_grad=True), torch.tensor([0, 1, -100])
    assert compat.terms_of(checkpoint(nn.functional.nll_loss, x, y, use_reentrant=False)) == [
        compat.UNKNOWN_TERM
    ]


def test_the_compiler_s_own_work_is_told_from_the_script_s():
    seen = []

    def backend(graph, inputs):
        seen.append(compat.is_tracing())
        return graph

    def job():
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
        return [*seen, compat.is_tracing()]

    assert results(1, job) == [[True, False]]


@pytest.mark.skipif(torch.__version__ < "2.8", reason="run.shard needs 2.8")
def test_what_sharding_needs():
    class Deaf(nn.Parameter):
        @classmethod
        def __torch_function__(cls, *_):
            raise LookupError

    parameter = Deaf(torch.ones(2))
    with compat.without_subclasses():
        assert parameter.shape == (2,)
    assert all(hasattr(torch.Tensor, e) or hasattr(torch, e) for e in compat.TENSOR_BOOKKEEPING)
    assert compat.can_take_data(torch.ones(2), torch.ones(3).double())
    assert not compat.can_take_data(torch.ones(2), torch.ones(2).to_sparse())
    assert hasattr(nn.MultiheadAttention, compat.RESET_ATTENTION)
    models = [nn.ReLU(), nn.ReLU(), torch.compile(nn.ReLU())]
    models[1].compile()
    assert list(map(compat.is_compiled, models)) == [False, True, True]

    def unpack(saved):
        return saved

    assert compat.saved_tensors_hooks() is None and not compat.is_in_a_gradient_transform()
    assert torch.func.grad(lambda x: x * compat.is_in_a_gradient_transform())(torch.ones(())) == 1
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
        assert compat.saved_tensors_hooks() == (torch.Tensor.detach, unpack)
        logits = torch.ones(3, 2, requires_grad=True)
        loss = nn.functional.cross_entropy(logits, torch.tensor([0, 1, -100]))
    assert compat.terms_of(loss) == [compat.UNKNOWN_TERM]
    setattr(unpack, compat.KEEPS_ACTIVATIONS, True)
    assert compat.terms_of(loss)[0].count == 2


def test_a_worker_can_be_hidden():
    def look(_):
        with compat.outside_a_worker():
            hidden = torch.utils.data.get_worker_info()
        return hidden, torch.utils.data.get_worker_info().id

    def read():
        return list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=look))

    assert results(1, read) == [[(None, 0)]]


@pytest.mark.parametrize("drawn", range(3))
def test_a_generator_s_checksum_follows_its_state_alone(drawn):
    draw = (lambda: torch.rand(1), np.random.rand, random.random)[drawn]
    seeds.seed_all(5)
    seen = [seeds.checksums(seeds.CPU)]
    for _ in range(700):  # past the end of the twister's words
        draw()
        seen.append(seeds.checksums(seeds.CPU))
    assert [len(set(each)) for each in zip(*seen, strict=True)] == [
        701 if each == drawn else 1 for each in range(3)
    ]
    seeds.seed_all(5)
    assert seeds.checksums(seeds.CPU) == seen[0]


def test_an_action_can_follow_a_backward_pass():
    x, seen = torch.ones(1, requires_grad=True), []

    def last():
        seen.append((x.grad.item(), compat.queue_after_backward(print)))

    x.register_hook(lambda _: seen.append(compat.queue_after_backward(last)))
    (2 * x).backward()
    assert seen == [True, (2, False)] and not compat.queue_after_backward(print)


def test_what_a_backend_of_ours_needs():
    def look():
        from torch.backends import cudnn
        from torch.distributed import _functional_collectives as functional

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        group, x, out = dist.group.WORLD, torch.ones(2), torch.zeros(2)
        assert isinstance(compat.store_of(group), dist.Store)
        pending = functional.all_reduce(x, "sum", group)
        assert type(pending) is not torch.Tensor and type(compat.awaited(pending)) is torch.Tensor
        assert compat.awaited(x) is x

        # A group of another kind keeps its own backend's calls.
        libraries = compat.reroute_operators(int, ["cpu"])
        group._allgather_base(out, x).wait()
        assert libraries and out.equal(x)

        cudnn.benchmark = True
        compat.switch_off_cudnn_benchmark()
        compat.set_backend_name(group, "nccl")
        return cudnn.benchmark, dist.get_backend(), dist.get_backend_config()

    assert results(1, look) == [(False, "nccl", "cuda:nccl")]


def test_a_kernel_can_be_replaced_for_a_while():
    def look():
        x = torch.ones(1)
        with compat.kernels_replaced("cpu", {"sinc": torch.neg}):
            inside = x.sinc().item()
        return inside, round(x.sinc().item())

    assert results(1, look) == [(-1, 0)]


def test_a_group_s_calls_can_be_carried_by_gloo_for_a_while():
    def sums():
        import torch.testing._internal.distributed.fake_pg  # its calls do nothing

        def total():
            dist.all_reduce(x := torch.ones(1))
            return x.item()

        dist.init_process_group("cpu:fake")
        gloo = dist.new_group(backend="gloo")
        with compat.carried_by_gloo(dist.group.WORLD, torch.device("cpu"), gloo):
            inside = total()
        return inside, total()

    assert results(2, sums) == [(2, 1)] * 2


def test_a_generator_s_label_changes_none_of_its_numbers():
    with torch.random.fork_rng():
        torch.manual_seed(5)
        compat.relabel_generator(1 << 40)
        assert torch.initial_seed() == 1 << 40
        assert torch.rand(3).equal(torch.rand(3, generator=torch.Generator().manual_seed(5)))


def test_a_function_mode_outlives_the_blocks_that_were_open():
    class Counting(torch.overrides.TorchFunctionMode):
        calls = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.calls += 1
            return function(*args, **kwargs or {})

    mode, other = Counting(), Counting()
    with torch.device("cpu"), other:
        compat.add_function_mode(mode)
    torch.ones(1)
    assert compat.remove_function_mode(mode) and not compat.remove_function_mode(mode)
    torch.ones(1)
    assert (mode.calls, other.calls) == (1, 0)
    torch.set_default_device("cpu")
    compat.add_function_mode(mode)
    torch.set_default_device(None)
    assert compat.remove_function_mode(mode)


def test_the_schedulers_inside_a_scheduler():
    schedulers = torch.optim.lr_scheduler
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    inner = [schedulers.LinearLR(optimizer), schedulers.StepLR(optimizer, 2)]
    assert compat.schedulers_in(schedulers.SequentialLR(optimizer, inner, [2])) == inner
    assert compat.schedulers_in(schedulers.ChainedScheduler(inner)) == inner
    assert compat.schedulers_in(inner[0]) == []


def test_an_unreadable_tensor_is_reported_by_any_operator():
    def program():
        seen, tensor = [], torch.ones(()).expand(3)
        library = compat.guard_unreadable(seen.append)
        compat.make_unreadable(tensor)
        tensor[1:].sum()
        assert library and seen == [compat.storage_id(tensor)]

    results(1, program)


def test_an_optimizer_s_own_attributes():
    optimizer = torch.optim.Adam(nn.Linear(1, 1).parameters())
    optimizer.step()
    optimizer.count, optimizer.alias = 3, optimizer.state
    assert compat.own_attributes(optimizer) == {"count": 3}
