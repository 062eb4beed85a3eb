"""Each private name of torch that samestep relies on does what it is used for."""

import ast
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.testing._internal.two_tensor
from processes import results
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint

from samestep import _torch

SOURCE = Path(_torch.__file__).parent
# Private by their look, and not torch's: Python's own, and Hugging Face's.
OTHERS = {"_exit", "_getframe", "_current_frames", "_replace", "_asdict", "_make", "_proc_member"}
OTHERS |= {"_actions", "_option_string_actions", "_group_actions", "_mutually_exclusive_groups"}
OTHERS |= {"_ex_iterable"}
# The launcher subclasses torchelastic's agent, which names the members for subclasses so.
OTHERS |= {"_start_workers", "_monitor_workers", "_pcontext"}


def test_no_other_module_uses_a_private_name_of_torch():
    trees = {path: ast.parse(path.read_text()) for path in SOURCE.rglob("*.py")}
    del trees[SOURCE / "_torch.py"]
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
    tree, text = ast.parse(Path(_torch.__file__).read_text()), Path(__file__).read_text()
    names = [getattr(n, "name", None) or ast.unparse(n).split()[0].rstrip(":") for n in tree.body]
    public = [
        name for name in names if name in vars(_torch) and name[0] != "_" and name != "Tensors"
    ]
    assert len(public) > 25
    assert [name for name in public if not re.search(rf"_torch\.{name}\b", text)] == []


def test_kernels_for_many_tensors():
    tensors = [torch.zeros(4), torch.zeros(9)]
    _torch.foreach_copy_([], [])
    _torch.foreach_copy_(tensors, [torch.ones(4), torch.ones(9)])
    _torch.foreach_add_(tensors, 1)
    assert list(_torch.foreach_norm(tensors)) == [4, 6]


@pytest.mark.parametrize("skips", [0.0, 1.0])
def test_fused_updates_obey_found_inf(skips):
    weights, flag = torch.ones(3, 1), torch.tensor(skips)
    common = {"lr": 0.5, "weight_decay": 0.0, "maximize": False, "found_inf": flag}
    sgd = {"momentum": 0.0, "dampening": 0.0, "nesterov": False, "is_first_step": False}
    _torch.fused_sgd_([weights[0]], [torch.ones(1)], [], **common, **sgd)
    for weight, kernel in zip(weights[1:], (_torch.fused_adam_, _torch.fused_adamw_), strict=True):
        state = [torch.zeros(1)], [torch.zeros(1)], [], [torch.ones(())]
        kernel(
            [weight], [torch.ones(1)], *state, beta1=0.9, beta2=0.9, eps=0, amsgrad=False, **common
        )
    torch.testing.assert_close(weights, torch.full((3, 1), 1.0 if skips else 0.5))


def test_tensors():
    tensor = torch.zeros(2).add_(1)
    assert _torch.version(tensor) == 1
    _torch.set_version(tensor, 7)
    assert _torch.version(tensor) == 7
    copy = _torch.lazy_clone(tensor)
    assert tensor.sum() == 2 and _torch.data_address(tensor) == _torch.data_address(copy)
    tensor.data.mul_(2)
    assert copy.sum() == 2 and _torch.data_address(tensor) != _torch.data_address(copy)
    assert _torch.lazy_clone(torch.frombuffer(bytearray(4), dtype=torch.float)) is None
    wrapper = torch.testing._internal.two_tensor.TwoTensor(tensor, tensor)
    assert [_torch.is_plain(each) for each in (tensor, tensor.to_sparse(), wrapper)] == [1, 0, 0]
    assert _torch.is_alone(torch.ones(2)) or torch.__version__ < "2.7"
    assert not _torch.is_alone(tensor[:1])
    one, other = torch.empty(2, device="meta"), torch.empty(2, device="meta")
    assert _torch.storage_id(one) == _torch.storage_id(one[1:]) != _torch.storage_id(other)
    sparse = torch.sparse_coo_tensor([[0, 0]], [1, 2], check_invariants=True)
    assert [each.tolist() for each in _torch.uncoalesced(sparse)] == [[[0, 0]], [1, 2]]


def test_modules():
    model = nn.Sequential(nn.BatchNorm2d(2), nn.Dropout1d())
    norm, dropout = _torch.children_of(model).values()
    assert isinstance(norm, _torch.BatchNorm) and isinstance(dropout, _torch.Dropout)
    norm.register_buffer("cache", None, persistent=False)
    norm.bias.requires_grad_(False)
    assert list(_torch.parameters_of(norm)) == ["weight", "bias"]
    assert list(map(id, _torch.trainable([model, norm, norm]))) == [id(norm.weight)]
    assert list(_torch.buffers_of(norm))[-2:] == ["num_batches_tracked", "cache"]
    assert _torch.unsaved_buffers_of(norm) == {"cache"}
    assert "cache" in vars(norm)[_torch.BUFFERS] and "bias" in vars(norm)[_torch.PARAMETERS]
    dropout.register_forward_hook(print)
    assert [len(each) for each in _torch.tables_of(dropout)] == [0, 0, 0, 0, 1, 0, 0]
    assert vars(dropout).keys() - _torch.MODULE_ATTRIBUTES == {"p", "inplace"}
    assert not _torch.is_script_table(_torch.buffers_of(norm))
    assert getattr(model.state_dict(), _torch.STATE_DICT_METADATA)["0"] == {"version": 2}


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch has dropped TorchScript")
def test_a_script_module():
    assert _torch.is_script_table(_torch.buffers_of(torch.jit.script(nn.BatchNorm1d(2))))


def test_backward_and_what_a_hook_can_learn_of_it():
    x, y, seen = torch.ones((), requires_grad=True), torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: seen.append((_torch.in_backward(), _torch.backward_keeps_graph())))
    _torch.backward([x * y], [torch.tensor(2.0)], [x])
    assert (x.grad, y.grad) == (2, None)
    _torch.backward([x * y], [torch.tensor(2.0)], [])
    assert (x.grad, y.grad) == (4, 2)
    (x * y).backward(retain_graph=True)
    assert seen == [(True, False), (True, False), (True, True)] and not _torch.in_backward()
    assert not _torch.post_accumulate_hooks(x)
    handles = [x.register_post_accumulate_grad_hook(print) for _ in range(2)]
    assert list(_torch.post_accumulate_hooks(x)) == [each.id for each in handles]


def test_the_compiler_s_own_calls_are_told_from_those_that_it_folds():
    def compile_once():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        # It stands where samestep's own group asks, whose frames don't count as the caller's.
        names = {"__name__": "samestep.group", "_torch": _torch, "seen": (seen := [])}
        rank = "lambda _: seen.append(_torch.is_folding_a_constant()) or 0"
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
    monkeypatch.setattr(_torch, "_LOCKS_FOR_HOOKS", True)
    x, seen = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: seen.append(_torch.has_locked_a_parameter()))
    x.register_post_accumulate_grad_hook(lambda _: seen.append(_torch.has_locked_a_parameter()))
    x.sin().backward()
    assert seen == [False, True] and not _torch.has_locked_a_parameter()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_search_of_the_graph(reentrant):
    x = torch.ones((), requires_grad=True)
    root = checkpoint(torch.sin, x * x, use_reentrant=reentrant)
    leaves, may_reenter = _torch.search_graph([root])
    assert (list(map(id, leaves)), may_reenter) == ([id(x)], reentrant)


def test_modes_of_a_thread():
    before = _torch.set_engine_modes(False, False)
    assert _torch.set_engine_modes(*before) == (False, False) != before
    with torch.device("meta"):
        [mode] = _torch.function_modes()
    _torch.push_function_mode(mode)
    made = torch.ones(1)
    _torch.pop_function_mode()
    assert made.is_meta and torch.ones(1).is_cpu
    with torch.profiler.profile():
        assert _torch.is_profiling()
    assert not _torch.is_profiling()


@pytest.mark.filterwarnings("error")
def test_optimizers():
    optimizer, calls = torch.optim.SGD([nn.Parameter(torch.ones(1))]), []
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    _torch.mark_stepped(optimizer)
    scheduler.step()
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    setattr(optimizer, _torch.INIT_GROUP, lambda group, *_: calls.append(group["lr"]))
    optimizer.step()
    assert calls == ["before", optimizer.param_groups[0]["lr"], "after"]
    with register_optimizer_step_pre_hook(print):
        assert print in _torch.step_hooks(optimizer) and len(_torch.step_hooks(optimizer)) == 3


def test_compiling():
    def static():
        from torch._dynamo import config

        model = nn.Linear(1, 1)
        assert _torch.uncompiled(torch.compile(model)) is _torch.uncompiled(model) is model
        before = config.automatic_dynamic_shapes
        _torch.use_static_shapes()
        during = config.automatic_dynamic_shapes
        _torch.allow_dynamic_shapes()
        assert config.automatic_dynamic_shapes == before
        nested = nn.Sequential(torch.compile(model))
        assert list(map(_torch.plain_name, nested.state_dict())) == ["0.weight", "0.bias"]
        return before, during

    assert results(1, static) == [(True, False)]


@pytest.mark.skipif(
    torch.__version__ < "2.7" and not dist.is_nccl_available(), reason="only NCCL is aborted"
)
def test_devices_and_process_groups():
    def abort():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        _torch.abort_process_group(None)
        torch.utils.rename_privateuse1_backend("ours")
        return dist.is_initialized(), _torch.plugged_in_device_type()

    assert results(1, abort) == [(False, "ours")]


def test_the_record_of_process_groups():
    def look():
        from samestep.lanes.process_group import group_of

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        assert _torch.world().default_pg is dist.group.WORLD
        assert callable(_torch.new_group_function())
        _torch.set_new_group_function(lambda ranks, *_, **__: ranks)
        assert dist.new_group([7]) == [7]
        for _ in range(2):
            _torch.register_group(group_of((1, 2)))
        assert dist.distributed_c10d._resolve_process_group(group_of((1, 2)).group_name)
        assert all(hasattr(dist.ProcessGroup, name) for name in _torch.OLDER_COLLECTIVES)
        return _torch.finished_work([torch.ones(())]).get_future().wait()

    assert results(1, look) == [[1]]


def test_kernel_settings():
    def changed():
        before = _torch.kernel_settings()
        from torch.backends import cuda, cudnn

        cudnn.benchmark = cuda.matmul.allow_tf32 = True
        return [name for name, now in _torch.kernel_settings().items() if now != before[name]]

    benchmark, tf32, *_ = results(1, changed)[0]
    assert benchmark == "cudnn.benchmark" and tf32.startswith("TF32")


def test_a_hook_on_every_module():
    seen, model = [], nn.Sequential(nn.Identity())
    with _torch.hook_on_every_module(lambda module, _: seen.append(module)):
        model(0)
    model(0)
    assert seen == [model, model[0]]


def test_the_terms_of_a_loss():
    x, y = torch.ones(3, 2, requires_grad=True), torch.tensor([0, 1, -100])
    entropy = nn.functional.cross_entropy(x, y)
    assert _torch.terms_of(entropy / 4 + 0.1 * x.mean()) == [(2, True, True), (6, True, False)]
    terms = _torch.terms_of(x.sum() / torch.tensor(5) - x.sum())
    assert terms == [(5, True, False), (None, False, False)]
    assert _torch.terms_of(nn.functional.mse_loss(x[:2], x[1:])) == [_torch.Term(4)]


@pytest.mark.skipif(torch.__version__ < "2.7", reason="a saved tensor doesn't show its hook")
def test_the_terms_of_a_checkpointed_loss_are_not_read():
    x, y = torch.ones(3, 2, requires_grad=True), torch.tensor([0, 1, -100])
    assert _torch.terms_of(checkpoint(nn.functional.nll_loss, x, y, use_reentrant=False)) == []


def test_the_compiler_s_own_work_is_told_from_the_script_s():
    seen = []

    def backend(graph, inputs):
        seen.append(_torch.is_tracing())
        return graph

    def job():
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
        return [*seen, _torch.is_tracing()]

    assert results(1, job) == [[True, False]]


@pytest.mark.skipif(torch.__version__ < "2.8", reason="run.shard needs 2.8")
def test_what_sharding_needs():
    class Deaf(nn.Parameter):
        @classmethod
        def __torch_function__(cls, *_):
            raise LookupError

    parameter = Deaf(torch.ones(2))
    with _torch.without_subclasses():
        assert parameter.shape == (2,)
    assert all(hasattr(torch.Tensor, e) or hasattr(torch, e) for e in _torch.TENSOR_BOOKKEEPING)
    assert _torch.can_take_data(torch.ones(2), torch.ones(3).double())
    assert not _torch.can_take_data(torch.ones(2), torch.ones(2).to_sparse())
    assert hasattr(nn.MultiheadAttention, _torch.RESET_ATTENTION)
    models = [nn.ReLU(), nn.ReLU(), torch.compile(nn.ReLU())]
    models[1].compile()
    assert list(map(_torch.is_compiled, models)) == [False, True, True]

    def unpack(saved):
        return saved

    assert _torch.saved_tensors_hooks() is None and not _torch.is_in_a_gradient_transform()
    assert torch.func.grad(lambda x: x * _torch.is_in_a_gradient_transform())(torch.ones(())) == 1
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
        assert _torch.saved_tensors_hooks() == (torch.Tensor.detach, unpack)
        logits = torch.ones(3, 2, requires_grad=True)
        loss = nn.functional.cross_entropy(logits, torch.tensor([0, 1, -100]))
    assert _torch.terms_of(loss) == []
    setattr(unpack, _torch.KEEPS_ACTIVATIONS, True)
    assert _torch.terms_of(loss)[0].count == 2


def test_a_worker_can_be_hidden():
    def look(_):
        with _torch.outside_a_worker():
            hidden = torch.utils.data.get_worker_info()
        return hidden, torch.utils.data.get_worker_info().id

    def read():
        return list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=look))

    assert results(1, read) == [[(None, 0)]]
