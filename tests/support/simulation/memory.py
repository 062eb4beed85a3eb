"""A sim tensor is a plain tensor whose storage points into a CPU storage, its `host`."""

import ctypes

import torch

_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET = torch.ops.aten.set_.source_Storage_storage_offset
_DL_EXTENSION_DEVICE = 12
_storage_at = torch._C._construct_storage_from_data_pointer
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensorHead(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
    )


def cpu_kernel(op, *args, **kwargs):
    """Runs the CPU's kernel whatever the device, which is sound if it reads only metadata."""
    return op.redispatch(_CPU_KERNEL, *args, **kwargs)


def storage_over(host, device):
    storage = _storage_at(host.data_ptr(), device, host.nbytes())
    # Torch keeps a storage's Python object, and so this owner, for as long as any tensor needs it.
    storage.host = host
    return storage


def follow_host(storage):
    """Points a storage, and so all its views, at its host's memory again after a resize."""
    host = storage.host
    if (storage.data_ptr(), storage.nbytes()) != (host.data_ptr(), host.nbytes()):
        storage._swap_data_ptr_(storage_over(host[:0], storage.device))
        storage._swap_data_ptr_(storage_over(host, storage.device))


def place(tensor, storage, like):
    """Makes `tensor` view `storage` as `like` views its own."""
    cpu_kernel(_SET, tensor, storage, like.storage_offset(), like.shape, like.stride())
    if like.is_conj():
        torch._C._set_conj(tensor, True)
    if like.is_neg():
        torch._C._set_neg(tensor, True)
    return tensor


def on_host(tensor):
    """The same memory as a CPU tensor."""
    if not tensor.is_sim:
        return tensor
    blank, storage = torch.empty(0, dtype=tensor.dtype, device="cpu"), tensor.untyped_storage()
    if not hasattr(storage, "host"):
        # C++ has made it from an address, as unpickling does, and someone else owns the memory.
        storage.host = _storage_at(storage.data_ptr(), blank.device, storage.nbytes())
    return place(blank, storage.host, tensor)


def on_device(tensor, device):
    """The memory of a CPU tensor as a sim tensor."""
    # DLPack is the one way to a tensor on another index than 0 that needs no allocator.
    capsule = torch._C._to_dlpack(torch.empty(0, dtype=tensor.dtype, device="cpu"))
    head = _DLTensorHead.from_address(_capsule_pointer(capsule, b"dltensor"))
    head.device_type, head.device_id = _DL_EXTENSION_DEVICE, device.index
    blank = torch._C._from_dlpack(capsule)
    return place(blank, storage_over(tensor.untyped_storage(), device), tensor)


def poison(tensor):
    """Fills a CPU tensor with 0xFF bytes: NaN as a float, and -1 as a signed integer."""
    ones = torch.full((tensor.element_size(),), 0xFF, dtype=torch.uint8, device="cpu")
    tensor.copy_(ones.view(tensor.dtype)[0])
