"""All of torch's private names that samestep uses. tests/test_torch.py has a test for each."""

import math
import re
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import partial
from itertools import product
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.library import fallthrough_kernel
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

Tensors = Sequence[torch.Tensor]

# Kernels that take many tensors in one launch.
foreach_add_ = torch._foreach_add_
foreach_norm = torch._foreach_norm
fused_sgd_ = torch._fused_sgd_
fused_adam_ = torch._fused_adam_
fused_adamw_ = torch._fused_adamw_


def foreach_copy_(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if targets and not targets[0].is_cpu and len({each.dtype for each in targets}) > 1:
        # In older releases, CUDA's kernel takes all targets to have the first one's dtype.
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
    elif targets:
        torch._foreach_copy_(targets, sources)


# Tensors.
version: Callable[[torch.Tensor], int] = attrgetter("_version")
# Unlike `data_ptr`, it leaves a tensor copy-on-write.
data_address: Callable[[torch.Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]
_IN_TUPLES = torch.__version__ >= "2.7"


def set_version(tensor: torch.Tensor, number: int) -> None:
    arguments: Any = ((tensor,), (number,)) if _IN_TUPLES else (tensor, number)
    torch._C._autograd._unsafe_set_version_counter(*arguments)


def lazy_clone(tensor: torch.Tensor) -> torch.Tensor | None:
    """A copy that is made when either is first written; None for memory that isn't torch's own."""
    try:
        return torch._lazy_clone(tensor)
    except RuntimeError:
        return None


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its elements lie in its own memory, one beside the other or by strides."""
    if getattr(tensor, "is_absent", False):  # a sharded parameter
        return False
    is_odd = tensor.is_quantized or tensor.is_nested or tensor.is_meta or tensor.is_neg()
    is_wrapper = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    is_wrapper = is_wrapper or not torch._C._has_storage(tensor)
    return tensor.layout is torch.strided and not (is_odd or is_wrapper)


# Whether `first.data = second` is allowed.
can_take_data = torch._has_compatible_shallow_copy_type
# Inside this, a subclass's `__torch_function__` isn't called.
without_subclasses = torch._C.DisableTorchFunctionSubclass
# What torch asks of a parameter that has nothing to do with its values.
TENSOR_BOOKKEEPING = (
    *("_version", "_grad", "_base", "_is_view", "_backward_hooks", "_post_accumulate_grad_hooks"),
    "_has_compatible_shallow_copy_type",
)


def make_unreadable(tensor: torch.Tensor) -> None:
    """Each operator that reads it, also from C++, now comes to `guard_unreadable`'s `check`.

    It gets the bit for a lazy negation, which views and `.data =` pass on, and which torch resolves
    with `copy_`. Native code that asks for its address gets an error of torch's.
    """
    if tensor.device.type != plugged_in_device_type():  # there `.data =` refuses that bit
        torch._C._set_neg(tensor, True)
        torch._C._set_throw_on_mutable_data_ptr(tensor)


def guard_unreadable(check: Callable[[int], None]) -> object:
    """Keep the result. `check` gets the `storage_id` of each tensor in a copy with that bit."""
    library = torch.library.Library("aten", "IMPL")
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.Negative)

    def copy_(keys: Any, target: torch.Tensor, source: torch.Tensor, *others: Any) -> Any:
        with without_subclasses():
            for each in (source, target):
                if each.is_neg():
                    check(storage_id(each))
            return torch.ops.aten.copy_.default.redispatch(keys & below, target, source, *others)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is replaced
        library.impl("copy_", copy_, "Negative", with_keyset=True)
        # `.data =` asks this, and in inference mode it would resolve the negation.
        library.impl("_has_compatible_shallow_copy_type", fallthrough_kernel, "Negative")
    return library


# The oldest releases count only in their CUDA builds.
_COUNTS_USES = hasattr(torch._C, "_storage_Use_Count")


def is_alone(tensor: torch.Tensor) -> bool:
    """Whether its memory is known to have no other tensor, such as a backward's workspace."""
    storage = tensor.untyped_storage()
    return _COUNTS_USES and bool(torch._C._storage_Use_Count(storage._cdata) == 2)


def storage_id(tensor: torch.Tensor) -> int:
    """It tells tensors on the meta device apart, which have no address."""
    return int(tensor.untyped_storage()._cdata)


def uncoalesced(tensor: torch.Tensor) -> list[torch.Tensor]:
    """A sparse tensor's indices and values as they are stored."""
    return [tensor._indices(), tensor._values()]


def relabel_generator(seed: int) -> None:
    """Changes what `torch.initial_seed` says, and none of the numbers that follow."""
    state = torch.get_rng_state()
    state[:8] = torch.tensor([seed]).view(torch.uint8)
    torch.set_rng_state(state)


def _take_function_modes() -> list[Any]:
    """Empties this thread's stack of them. The innermost comes last."""
    count = torch._C._len_torch_function_stack()
    return [torch._C._pop_torch_function_stack() for _ in range(count)][::-1]


def add_function_mode(mode: Any) -> None:
    """Beneath those of open `with` blocks, which each pop the top.

    That of `torch.set_default_device` must stay at the bottom.
    """
    modes = _take_function_modes()
    modes.insert(sum(hasattr(each, "old_device") for each in modes[:1]), mode)
    for each in modes:
        torch._C._push_on_torch_function_stack(each)


def remove_function_mode(mode: Any) -> bool:
    """From wherever it is in the stack. It says whether it was there."""
    modes = _take_function_modes()
    for each in modes:
        if each is not mode:
            torch._C._push_on_torch_function_stack(each)
    return any(each is mode for each in modes)


def schedulers_in(scheduler: Any) -> list[Any]:
    """Those that a SequentialLR or a ChainedScheduler holds."""
    return list(getattr(scheduler, "_schedulers", ()))


# Modules. Their own tables are ten times as quick to walk as the public iterators.
BatchNorm = _BatchNorm
Dropout = _DropoutNd
children_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
parameters_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
buffers_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
unsaved_buffers_of: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")
_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
_TABLES = "_modules", "_parameters", "_buffers", *_HOOKS
tables_of: Callable[[nn.Module], tuple[Any, ...]] = attrgetter(*_TABLES)
# The attributes that hold those tables, and all that every module has.
MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
BUFFERS, PARAMETERS = "_buffers", "_parameters"
MODULE_TABLES = _TABLES[:3]
# What MultiheadAttention and Transformer have in place of `reset_parameters`.
RESET_ATTENTION = "_reset_parameters"


def is_script_table(value: object) -> bool:
    """A TorchScript module's parameters or buffers, which stay in C++."""
    return type(value) is torch.jit._script.OrderedDictWrapper


@contextmanager
def hook_on_every_module(hook: Callable[[nn.Module, Any], None]) -> Iterator[None]:
    """Before its forward. Under a new key each time, a compiled model would be compiled again."""
    table = nn.modules.module._global_forward_pre_hooks
    table[-1] = hook
    try:
        yield
    finally:
        table.pop(-1, None)


def trainable(modules: Iterable[nn.Module]) -> list[torch.Tensor]:
    """Those of the modules' own parameters that require a gradient, each once."""
    tables = filter(None, map(parameters_of, modules))
    listed = [p for each in tables for p in each.values() if p is not None and p.requires_grad]
    return list(dict(zip(map(id, listed), listed, strict=True)).values())


# The attribute in which a module's state dict carries its layers' versions.
STATE_DICT_METADATA = "_metadata"


# Autograd.
_ENGINE = torch.autograd.Variable._execution_engine


def backward(roots: Tensors, seeds: Tensors, inputs: Tensors, retain_graph: bool = False) -> None:
    """`torch.autograd.backward`, on this thread alone, less checks that slow a small step."""
    if torch.overrides.has_torch_function(roots):
        torch.autograd.backward(roots, seeds, retain_graph, inputs=inputs or None)
    else:
        arguments = tuple(roots), tuple(seeds), retain_graph, False, tuple(inputs)
        _ENGINE.run_backward(*arguments, allow_unreachable=True, accumulate_grad=True)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def queue_after_backward(action: Callable[[], Any]) -> bool:
    """Returns False, and queues nothing, unless a node of a backward pass is running."""
    if is_in_a_node := in_backward() and torch._C._current_autograd_node() is not None:
        _ENGINE.queue_callback(action)
    return is_in_a_node


_LOCKS_FOR_HOOKS = torch.__version__ < "2.8"


def has_locked_a_parameter() -> bool:
    """Older releases lock a parameter while its post-accumulate hooks run."""
    node = torch._C._current_autograd_node() if _LOCKS_FOR_HOOKS else None
    return node is not None and hasattr(node, "variable") and node.variable.grad is not None


def backward_keeps_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def saved_tensors_hooks() -> Any:
    """The pair of `pack` and `unpack` that is in force, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def is_in_a_gradient_transform() -> bool:
    """Those of torch.func allow no hooks on saved tensors."""
    return torch._C._autograd._saved_tensors_hooks_get_disabled_error_message() is not None


# An `unpack` that has this attribute gives an activation back without computing anything.
KEEPS_ACTIVATIONS = "keeps_activations"


post_accumulate_hooks: Callable[[torch.Tensor], Any] = attrgetter("_post_accumulate_grad_hooks")


def search_graph(roots: Tensors) -> tuple[list[torch.Tensor], bool]:
    """The leaves under `roots`, and whether a function there may run a backward pass of its own."""
    todo: list[Any] = [root.grad_fn for root in roots]
    seen, leaves, may_reenter = set(), [], False
    while todo:
        if (node := todo.pop()) is not None and node not in seen:
            seen.add(node)
            todo += [following for following, _ in node.next_functions]
            name = node.name()
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                may_reenter |= name not in ("_RecordedBackward", "CompiledFunctionBackward")
            elif hasattr(node, "variable"):
                leaves.append(node.variable)
    return leaves, may_reenter


class Term(NamedTuple):
    """A reduction in a loss. It divides by `count`, which is None for a bare sum."""

    count: Any
    is_scaled: bool = False
    # For a cross entropy: how many targets it was given, the ignored ones included.
    targets: int = 0
    # Whether it is multiplied or divided by a tensor.
    has_factor: bool = False


_LINEAR = re.compile("(Add|Sub|Mul|Div|Neg|ToCopy|Clone|View|Squeeze|Unsqueeze|Alias)Backward")
# Any other summand.
UNKNOWN_TERM = Term(0)
# Under this key the node of a `clone` may have the terms, where the graph above it hides them.
TERMS = "samestep's terms"
# torch's numbers for the reductions.
MEAN, SUM = 1, 2


def _is_a_number(value: Any) -> bool:
    """A Python number that autograd has saved comes back as that, or as a 64-bit scalar."""
    if isinstance(value, torch.Tensor):
        return value.is_cpu and not value.dim() and value.itemsize == 8
    return value is not None


def _is_label_smoothing(node: Any) -> bool:
    for name in ("MaskedFillBackward", "NegBackward", "SumBackward1"):
        if node is None or not node.name().startswith(name):
            return False
        node = node.next_functions[0][0]
    return True


def terms_of(loss: torch.Tensor | None) -> list[Term]:
    """What a loss adds up, as far as the last few nodes of its graph show."""
    last: Any = getattr(loss, "grad_fn", None)
    is_usual = type(last).__name__ == "NllLossBackward0" and last._saved_reduction == MEAN
    if is_usual and not getattr(last._raw_saved_total_weight, "unpack_hook", None):
        return [Term(last._saved_total_weight, False, last._saved_target.numel() or 1)]

    def saved(node: Any, name: str) -> Any:
        # Under activation checkpointing, to read it would run the block again.
        unpack = getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", None)
        is_packed = unpack and not hasattr(unpack, KEEPS_ACTIVATIONS)
        return None if is_packed else getattr(node, f"_saved_{name}", None)

    def visit(node: Any, depth: int, divisor: Any, is_scaled: bool) -> list[Term]:
        if node is None or depth > 8 or not node.next_functions:
            return [] if node is None else [UNKNOWN_TERM]
        name, inputs = node.name(), [each for each, _ in node.next_functions]
        if name.startswith("Clone") and TERMS in node.metadata:
            return list(node.metadata[TERMS])
        if _LINEAR.match(name):
            factors = [saved(node, e) for e in ("other", "self") if name.startswith(("Mul", "Div"))]
            if name.startswith("Div"):
                inputs = inputs[:1]
                # As a framework divides by its accumulation.
                if _is_a_number(factors[0]) and factors[0] == 1:
                    return visit(inputs[0], depth + 1, divisor, is_scaled)
                divisor, factors = factors[0], factors[:1]
            found = [
                t for e in inputs for t in visit(e, depth + 1, divisor, is_scaled or bool(factors))
            ]
            has_factor = any(torch.is_tensor(e) and not _is_a_number(e) for e in factors)
            return [e._replace(has_factor=True) if has_factor and e.targets else e for e in found]
        kinds = {"MeanBackward0": MEAN, "SumBackward0": SUM}
        kind = kinds.get(name) or getattr(node, "_saved_reduction", None)
        if kind not in (MEAN, SUM) or inputs[0] is None:
            return [UNKNOWN_TERM]
        if kind == MEAN and name.startswith("NllLoss"):
            count, targets = saved(node, "total_weight"), saved(node, "target")
            return [UNKNOWN_TERM if count is None else Term(count, is_scaled, targets.numel() or 1)]
        elements = math.prod(inputs[0]._input_metadata[node.next_functions[0][1]].shape)
        if kind == MEAN:
            inner = visit(inputs[0], depth + 1, divisor, is_scaled) if elements == 1 else []
            return inner if any(each.targets for each in inner) else [Term(elements, is_scaled)]
        if _is_label_smoothing(inputs[0]):  # it has the count of its cross entropy
            return []
        if isinstance(divisor, torch.Tensor) and divisor.numel() == 1:
            return [Term(divisor.detach(), is_scaled)]
        return [UNKNOWN_TERM if is_scaled or elements == 1 else Term(None)]

    return visit(last, 0, None, False)


def set_engine_modes(optimizes_scripts: bool, uses_threads: bool) -> tuple[bool, bool]:
    """Sets this thread's TorchScript optimizer and autograd's threads; returns the old values."""
    before = torch._C._get_graph_executor_optimize(), torch._C._is_multithreading_enabled()
    torch._C._set_graph_executor_optimize(optimizes_scripts)
    torch._C._set_multithreading_enabled(uses_threads)
    return before


function_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack
push_function_mode: Callable[[Any], None] = torch.overrides._push_mode
pop_function_mode: Callable[[], Any] = torch.overrides._pop_mode


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


@contextmanager
def outside_a_worker() -> Iterator[None]:
    """`get_worker_info` gives None in this block."""
    module = torch.utils.data._utils.worker
    before, module._worker_info = module._worker_info, None
    try:
        yield
    finally:
        module._worker_info = before


# Optimizers.
def step_hooks(optimizer: Optimizer) -> list[Callable[..., Any]]:
    """All that run before or after its step, the global ones too."""
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    tables: Iterable[Any] = (*own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks)
    return [hook for table in tables for hook in table.values()]


_OPTIMIZER_TABLES = "defaults", "state", "param_groups"
_OPTIMIZER_BOOKKEEPING = "_optimizer_", "_opt_called", "_zero_grad_profile_name", "_warned_"


def own_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """Those that neither torch's base class nor a scheduler has given it."""
    fields = vars(optimizer)
    tables = {id(fields[name]) for name in _OPTIMIZER_TABLES if name in fields}
    names = sorted(name for name in fields if not name.startswith(_OPTIMIZER_BOOKKEEPING))
    return {name: fields[name] for name in names if id(fields[name]) not in tables}


# Inside an elementwise optimizer's `step`, below all hooks and wrappers, this method is given each
# parameter group, and lists the parameters to update.
INIT_GROUP = "_init_group"


def mark_stepped(optimizer: Optimizer) -> None:
    """Schedulers look at this to warn of a scheduler.step() before any optimizer.step()."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


# torch.compile. Its module takes seconds to import, so it is used only if the script has done that.
# Reading its settings is slow. By torch's version they belong to a thread or to a context.
_static_on_thread: ContextVar[int] = ContextVar("samestep static shapes", default=0)
_dynamic_limits: list[int] = []


def use_static_shapes() -> None:
    """Otherwise a lane's kernels depend on the shapes that its process has compiled before."""
    dynamo = sys.modules.get("torch._dynamo")
    if not dynamo or _static_on_thread.get() == threading.get_ident():
        return
    _static_on_thread.set(threading.get_ident())
    if (config := dynamo.config).automatic_dynamic_shapes:
        _dynamic_limits.append(config.cache_size_limit)
        config.automatic_dynamic_shapes = False
        # Shapes past this limit run eagerly, and which those are differs between processes.
        config.cache_size_limit = max(config.cache_size_limit, config.accumulated_cache_size_limit)


def allow_dynamic_shapes() -> None:
    """Undoes `use_static_shapes`."""
    _static_on_thread.set(0)
    if _dynamic_limits:
        config = sys.modules["torch._dynamo"].config
        config.automatic_dynamic_shapes, config.cache_size_limit = True, _dynamic_limits[0]
        _dynamic_limits.clear()


def is_tracing() -> bool:
    """Whether the caller is the compiler, which looks at all that a tensor has."""
    return "torch._dynamo" in sys.modules and torch._guards.CompileContext.try_get() is not None


def is_folding_a_constant() -> bool:
    """Whether the compiler makes this call to torch.distributed for the script, to keep its value.

    It also makes such calls for itself, as for its logs.
    """
    if not is_tracing():
        return False
    stack = traceback.walk_stack(sys._getframe(1))
    names = (frame.f_globals.get("__name__", "") for frame, _ in stack)
    callers = (each for each in names if not each.startswith(("samestep.", "torch.distributed")))
    return next(callers, "").startswith("torch._dynamo.variables")


def uncompiled(value: Any) -> Any:
    """The model inside a compiled one, so that a checkpoint has the plain model's keys."""
    dynamo = sys.modules.get("torch._dynamo")
    return value._orig_mod if dynamo and isinstance(value, dynamo.OptimizedModule) else value


def is_compiled(module: nn.Module) -> bool:
    """By `torch.compile(module)`, `module.compile()` or TorchScript."""
    is_wrapper = uncompiled(module) is not module or isinstance(module, torch.jit.ScriptModule)
    return is_wrapper or module._compiled_call_impl is not None


def plain_name(key: str) -> str:
    """The name that a tensor or a submodule would have if no part of the model were compiled."""
    if "_orig_mod" not in key:
        return key
    return ".".join(each for each in key.split(".") if each != "_orig_mod")


def takes_load_hooks(optimizer: object) -> bool:
    return "_optimizer_load_state_dict_pre_hooks" in vars(optimizer)


# Devices and process groups.
def plugged_in_device_type() -> str:
    """The name under which a package has added a device to torch."""
    return torch._C._get_privateuse1_backend_name()


_SETTINGS = {
    "cudnn.enabled": "_get_cudnn_enabled",
    "cudnn.benchmark": "_get_cudnn_benchmark",
    "cudnn.deterministic": "_get_cudnn_deterministic",
    "mkldnn.enabled": "_get_mkldnn_enabled",
    "use_deterministic_algorithms": "_get_deterministic_algorithms",
    "allow_fp16_reduced_precision_reduction": "_get_cublas_allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction": "_get_cublas_allow_bf16_reduced_precision_reduction",
    "enable_flash_sdp": "_get_flash_sdp_enabled",
    "enable_mem_efficient_sdp": "_get_mem_efficient_sdp_enabled",
    "enable_cudnn_sdp": "_get_cudnn_sdp_enabled",
    "enable_math_sdp": "_get_math_sdp_enabled",
}
_GETTERS = {name: getattr(torch._C, getter) for name, getter in _SETTINGS.items()}
if _precision := getattr(torch._C, "_get_fp32_precision_getter", None):
    for _pair in product(("cuda", "mkldnn"), ("matmul", "conv", "rnn")):
        _GETTERS["TF32 for {} {}".format(*_pair)] = partial(_precision, *_pair)
else:
    _GETTERS["TF32 for matmul"] = torch.get_float32_matmul_precision
    _GETTERS["TF32 for cudnn"] = torch._C._get_cudnn_allow_tf32


def kernel_settings() -> dict[str, Any]:
    """The process's switches that choose kernels. Their public getters are slow, and some raise."""
    return {name: getter() for name, getter in _GETTERS.items()}


def switch_off_cudnn_benchmark() -> None:
    """The public setter is slow, and raises where a script has frozen the flags."""
    torch._C._set_cudnn_benchmark(False)


@contextmanager
def kernels_replaced(device_type: str, by_name: dict[str, Callable[..., Any]]) -> Iterator[None]:
    """In this block, these are the kernels of aten's operators on one type of device."""
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is replaced
            for name, kernel in by_name.items():
                library.impl(name, kernel, torch._C._dispatch_key_for_device(device_type))
        yield
    finally:
        library._destroy()


@contextmanager
def carried_by_gloo(group: Any, device: torch.device, gloo: Any) -> Iterator[None]:
    """In this block, `group` hands its calls on that type of device to `gloo`, with its ranks."""
    kinds = torch.distributed.ProcessGroup.BackendType
    before = group._get_backend(device)
    kind = getattr(kinds, before.name().upper(), kinds.CUSTOM)
    group._register_backend(device, kinds.GLOO, gloo._get_backend(torch.device("cpu")))
    try:
        yield
    finally:
        group._register_backend(device, kind, before)


def set_timeout(group: Any, limit: timedelta) -> None:
    """For its collectives. A send or a receive under gloo keeps the one that it was made with."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of a backend that has none
        torch.distributed.distributed_c10d._set_pg_timeout(limit, group)


def abort_process_group(group: Any) -> None:
    """Unlike `destroy_process_group`, it doesn't wait for the other processes."""
    torch.distributed.distributed_c10d._abort_process_group(group)


_c10d: Any = torch.distributed.distributed_c10d
# What earlier releases call a group's methods.
OLDER_COLLECTIVES = {
    "_allgather_base": "all_gather_single",
    "_reduce_scatter_base": "reduce_scatter_single",
    "alltoall_base": "all_to_all_single",
    "allgather_into_tensor_coalesced": "all_gather_single_coalesced",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_single_coalesced",
}


def register_group(group: Any) -> None:
    """Lets the functional collectives find it by its name. It may be registered already."""
    _c10d._unregister_process_group(group.group_name)
    _c10d._register_process_group(group.group_name, group)


def set_backend_name(group: Any, name: str) -> None:
    """What `get_backend` gives, and what a new group inherits."""
    _c10d._world.pg_map[group] = name, store_of(group)
    _c10d._world.pg_backend_config[group] = str(_c10d.BackendConfig(name))


def store_of(group: Any) -> Any:
    return _c10d._world.pg_map[group][1]


def awaited(tensor: torch.Tensor) -> torch.Tensor:
    """The values behind a functional collective's result, or any other tensor as it is."""
    module = sys.modules.get("torch.distributed._functional_collectives")
    is_pending = module and isinstance(tensor, module.AsyncCollectiveTensor)
    return tensor.trigger_wait() if is_pending else tensor  # type: ignore[attr-defined]


def reroute_operators(kind: type, devices: Iterable[str]) -> object:
    """Keep the result. A few operators look for a C++ backend, which a group of `kind` lacks."""
    library, functional = torch.library.Library("c10d", "IMPL"), torch.ops._c10d_functional

    def kernel(method: str) -> Callable[..., Any]:
        def call(output: Any, input: Any, boxed: Any, *_: object) -> Any:
            group = _c10d.ProcessGroup.unbox(boxed)
            device = (output[0] if isinstance(output, list) else output).device
            target = group if isinstance(group, kind) else group._get_backend(device)
            getattr(target, method)(output, input).wait()
            return output, finished_work([]).boxed()

        return call

    def batch(names: Any, peers: Any, tags: Any, tensors: Any, group_name: str) -> list[Any]:
        group, results = _c10d._resolve_process_group(group_name), []
        for name, tensor, *route in zip(names, tensors, peers, tags, strict=True):
            is_send = name == "isend"
            results.append(tensor.new_empty(0) if is_send else tensor)
            work = (group.send if is_send else group.recv)([tensor], *route)
            torch._C._distributed_c10d._register_work(results[-1], work)
        return results

    others = torch.library.Library("_c10d_functional", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is replaced
        for key in map(torch._C._dispatch_key_for_device, devices):
            library.impl("_allgather_base_", kernel("_allgather_base"), key)
            library.impl("alltoall_", kernel("alltoall"), key)
            if hasattr(functional, "batch_p2p_ops"):
                others.impl("batch_p2p_ops", batch, key)
    return library, others


def finished_work(result: Any) -> Any:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(list(result))
    return torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]
