"""The sim device's operators: CPU kernels on the same memory, under CUDA's rules."""

import functools
import math
import warnings

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._device import _device_constructors

from . import device, memory

aten = torch.ops.aten

# CPU kernels that touch no data.
_METADATA = {
    "as_strided",
    "view",
    "_reshape_alias",
    "unfold",
    "view_as_real",
    "view_as_complex",
    "set_",
    "is_set_to",
}
# Composite kernels that touch no data, although their schemas don't say that they make views.
_UNMARKED_VIEWS = {
    "_unsafe_view",
    "unsafe_split",
    "unsafe_split_with_sizes",
    "lift",
    "is_same_size",
    "_has_same_storage_numel",
    "is_pinned",
}
_INDEXING = {"index", "_unsafe_index", "index_put", "index_put_", "_index_put_impl_"}
_HOST_RESULTS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
# On CUDA these add with atomics. They are left to the fallback, since Python can give an operator
# only one kernel for a device, and samestep brings some of its own.
_ATOMIC = {
    *("nll_loss2d_forward", "grid_sampler_2d_backward", "adaptive_max_pool2d_backward"),
    *("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward"),
    "adaptive_max_pool3d_backward",
}

_AUTOCAST_DOWN = (
    "linear conv1d conv2d conv3d conv_transpose2d.input matmul mm bmm addmm baddbmm einsum "
    "scaled_dot_product_attention"
)
_AUTOCAST_UP = (
    "layer_norm group_norm softmax.int log_softmax.int nll_loss mse_loss l1_loss smooth_l1_loss "
    "binary_cross_entropy_with_logits exp log pow.Tensor_Scalar sum sum.dim_IntList"
)

# A library's registrations end when it is collected.
_libraries = []


def _overload(name):
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, torch.Tensor) else []


def _map(function, value):
    if isinstance(value, list | tuple):
        return type(value)(_map(function, each) for each in value)
    return function(value) if isinstance(value, torch.Tensor) else value


def _unobserved(kernel):
    """Hides a kernel's own CPU calls from the caller's modes and from the CPU's autocast."""

    def hidden(*args, **kwargs):
        with (
            torch._C.DisableTorchFunction(),
            torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastCPU)),
        ):
            return kernel(*args, **kwargs)

    return hidden


def _devices(name, given, written):
    """The devices of the tensors that CUDA would want on one device."""
    found = set()
    for key, value in given.items():
        scalars_pass = key not in written and (key == "lr" or not name.startswith("_fused_"))
        indices_pass = key == "indices" and name in _INDEXING
        for tensor in _tensors(value):
            if not (tensor.is_cpu and (indices_pass or (scalars_pass and tensor.dim() == 0))):
                found.add(tensor.device)
    if name in _INDEXING:
        found.add(given["self"].device)
    return found


def _waits(op, name, given):
    if name not in _INDEXING:
        return not _HOST_RESULTS.isdisjoint(op.tags) and given.get("output_size") is None
    indices = _tensors(given["indices"])
    masks = [each for each in indices if each.dtype in (torch.bool, torch.uint8)]
    if masks and len(indices) == 1 and "values" in given and given["values"].dim() == 0:
        return False  # `x[mask] = 0` is a masked fill.
    return bool(masks) or any(each.is_cpu for each in indices)


def _alert(name):
    if torch.are_deterministic_algorithms_enabled():
        text = f"{name} does not have a deterministic implementation"
        if not torch.is_deterministic_algorithms_warn_only_enabled():
            raise RuntimeError(text)
        warnings.warn(text, stacklevel=1)


def _compute(op, *args, **kwargs):
    """Any operator that has no kernel of its own below."""
    name, parameters = op._opname, op._schema.arguments
    given = {each.name: value for each, value in zip(parameters, args, strict=False)} | kwargs
    written = [each.name for each in parameters if each.is_write]
    devices = _devices(name, given, written) or {device.resolve(given.get("device"))}
    if name.startswith("_foreach_") and len(devices) > 1:
        # CUDA's slow path too takes one tensor at a time.
        return memory.cpu_kernel(op, *args, **kwargs)
    if len(devices) > 1:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {name} found at least two "
            f"devices, {' and '.join(sorted(map(str, devices)))}!"
        )
    (where,) = devices
    if name in _ATOMIC and given.get("reduction") != 0:
        _alert(name)
    if name != "resize_":
        device.launch(name)
    if _waits(op, name, given):
        device.wait("item" if name == "_local_scalar_dense" else name)

    hosted = {key: _map(memory.on_host, value) for key, value in given.items()}
    if "device" in hosted:
        hosted["device"] = torch.device("cpu")
    if hosted.get("generator") is None and any(each.name == "generator" for each in parameters):
        hosted["generator"] = device.default_generators[where.index]
    # Torch hands Python a number where it had wrapped one in a tensor, and the packet finds the
    # overload that takes it.
    unwrapped = any(
        isinstance(given.get(each.name), int | float | complex) and str(each.type) == "Tensor"
        for each in parameters
    )
    values = list(hosted.values())
    result = (op.overloadpacket if unwrapped else op)(
        *values[: len(args)], **dict(list(hosted.items())[len(args) :])
    )

    originals = {}
    for key in written:
        for tensor, alias in zip(_tensors(given.get(key)), _tensors(hosted.get(key)), strict=True):
            originals[id(alias)] = tensor
            if (tensor.shape, tensor.stride()) != (alias.shape, alias.stride()):
                memory.follow_host(tensor.untyped_storage())
                memory.place(tensor, tensor.untyped_storage(), alias)
            if name.startswith("_foreach_"):
                # These alone leave the version counter to their kernels.
                torch.autograd.graph.increment_version(tensor)
    return _map(
        lambda each: (
            originals[id(each)] if id(each) in originals else memory.on_device(each, where)
        ),
        result,
    )


def _allocate(op, *args, **kwargs):
    where = device.resolve(kwargs.pop("device"))
    if kwargs.pop("pin_memory", False):
        raise RuntimeError("Only dense CPU tensors can be pinned")
    return memory.on_device(op(*args, **kwargs, device="cpu"), where)


def _copy(destination, source, non_blocking=False):
    source = torch.as_tensor(source)
    name = "copy_to_host" if destination.is_cpu else "copy_to_device" if source.is_cpu else "copy_"
    if destination.numel():
        device.launch(name, destination.nbytes if destination.is_cpu else 0)
        if name != "copy_" and not non_blocking:
            device.wait(name)
    if destination.is_cpu and non_blocking:
        device.hold_back(destination, memory.on_host(source))
    else:
        memory.on_host(destination).copy_(memory.on_host(source))
    return destination


def _to_copy(tensor, *, non_blocking=False, **options):
    target = options.get("device")
    if not (non_blocking and target is not None and target.type == "cpu"):
        return memory.cpu_kernel(
            aten._to_copy.default, tensor, non_blocking=non_blocking, **options
        )
    # Torch's kernel would ask for a pinned allocator, which Python can't supply.
    return _copy(_pinned(torch.empty_like(tensor, **options)), tensor, non_blocking=True)


def _fill(tensor, value):
    # The CPU skips this check for a tensor of one element.
    if tensor.is_floating_point() and torch.finfo(tensor.dtype).max < abs(value) < math.inf:
        raise RuntimeError(f"value cannot be converted to type {tensor.dtype} without overflow")
    return _compute(aten.fill_.Scalar, tensor, value)


def _dropout(tensor, p, train):
    # The CPU's kernel takes no generator.
    device.launch("native_dropout")
    values, kept = memory.on_host(tensor), 1 if train is False else 1 - p
    generator = device.default_generators[tensor.device.index]
    mask = torch.empty_like(values, dtype=torch.bool).bernoulli_(kept, generator=generator)
    result = values * mask * (1 / kept if kept else 0)
    return memory.on_device(result, tensor.device), memory.on_device(mask, tensor.device)


def _pinned(tensor):
    tensor.untyped_storage().pinned = True
    return tensor


def _pinning(factory):
    @functools.wraps(factory)
    def make(*args, pin_memory=False, **kwargs):
        tensor = factory(*args, **kwargs)
        if pin_memory and not tensor.is_cpu:
            raise RuntimeError("Only dense CPU tensors can be pinned")
        return _pinned(tensor) if pin_memory else tensor

    return make


def _new_storage(cls, *args, **kwargs):
    # `deepcopy` and `torch.load` make storages, for which C++ has no allocator on this device.
    where = kwargs.get("device")
    if where is None or torch.device(where).type != "sim":
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)
    return memory.storage_over(torch.UntypedStorage(*args), device.resolve(where))


def _autocast(op, up, *args, **kwargs):
    dtype = torch.float32 if up else torch.get_autocast_dtype("sim")

    def cast(tensor):
        eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if eligible and not tensor.is_cpu else tensor

    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastPrivateUse1)):
        return op(*_map(cast, args), **kwargs)


def _kernel(name):
    """The kernel for an operator, or None where torch's composite one will do."""
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    native = has("CPU")
    if not (native or has("CompositeExplicitAutograd")):
        return None
    op = _overload(name)
    if name.removeprefix("aten::") in _ATOMIC:
        return None
    if op._opname in _METADATA:
        return functools.partial(memory.cpu_kernel, op) if native else None
    # A composite that makes views or new tensors is built from the other operators.
    if not native and (
        op.is_view
        or op._opname in _UNMARKED_VIEWS
        or torch.Tag.inplace_view in op.tags
        or torch.Tag.nondeterministic_seeded in op.tags
        or any(each.name == "device" for each in op._schema.arguments)
    ):
        return None
    return functools.partial(_compute, op)


def register():
    names = torch._C._dispatch_get_all_op_names()
    kernels = {name[6:]: _kernel(name) for name in names if name.startswith("aten::")} | {
        "empty.memory_format": functools.partial(_allocate, aten.empty.memory_format),
        "empty_strided": functools.partial(_allocate, aten.empty_strided.default),
        "set_": lambda tensor: tensor.set_(torch.UntypedStorage(device=tensor.device)),
        "copy_": _copy,
        "_to_copy": _to_copy,
        "fill_.Scalar": _fill,
        "native_dropout": _dropout,
    }
    library, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([library, fallbacks])
    for name, kernel in kernels.items():
        if kernel:
            library.impl(name, _unobserved(kernel), "PrivateUse1")
    fallbacks.fallback(_unobserved(_compute), "PrivateUse1")

    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for up, group in (False, _AUTOCAST_DOWN), (True, _AUTOCAST_UP):
        for name in group.split():
            kernel = functools.partial(_autocast, _overload(name), up)
            library.impl(name, kernel, "AutocastPrivateUse1")

    torch.Tensor.pin_memory = lambda self: self if self.is_pinned() else _pinned(self.clone())
    torch.Tensor.is_pinned = lambda self: hasattr(self.untyped_storage(), "pinned")
    # Torch's own takes only its own type of stream, and nothing here frees memory early.
    torch.Tensor.record_stream = lambda self, stream: None
    # `with torch.device(...)` looks for the original factories in this set, which is cached.
    _device_constructors()
    for name in "empty", "zeros", "empty_like":
        setattr(torch, name, _pinning(getattr(torch, name)))
    torch.UntypedStorage.__new__ = _new_storage
