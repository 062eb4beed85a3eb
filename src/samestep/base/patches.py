"""Every global of Python or of a library that samestep replaces, with the reason.

The replacement lives beside the code that needs it. `tests/test_patches.py` holds that nothing
else is patched, and that a run puts all of these back.
"""

import importlib
import sys
from functools import cached_property, reduce
from typing import Any

_INHERITED = object()


class Applied:
    """A patch that is in place, until `undo` or the end of its `with` block."""

    def __init__(self, owner: Any, replacements: dict[str, Any], gives_way: bool) -> None:
        self._owner, self._replacements, self._gives_way = owner, replacements, gives_way
        self._before: dict[str, Any] = {}
        for name, replacement in replacements.items():
            is_class = name == "__class__"
            self._before[name] = type(owner) if is_class else vars(owner).get(name, _INHERITED)
            setattr(owner, name, replacement)

    def undo(self) -> None:
        while self._before:
            name, before = self._before.popitem()
            if self._gives_way and vars(self._owner).get(name) is not self._replacements[name]:
                continue
            if before is _INHERITED:
                delattr(self._owner, name)
            else:
                setattr(self._owner, name, before)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.undo()


class Patch:
    """Attributes of the object at "module:path". Without `names`, the caller chooses them.

    One that `gives_way` isn't undone if the script has since put its own replacement on top.
    """

    def __init__(self, path: str, *names: str, gives_way: bool = False) -> None:
        self.path, self.names, self._gives_way = path, names, gives_way

    @cached_property
    def owner(self) -> Any:
        module, _, attributes = self.path.partition(":")
        return reduce(getattr, attributes.split(), importlib.import_module(module))

    def original(self) -> Any:
        """What the first name stands for now."""
        return getattr(self.owner, self.names[0])

    def apply(self, *replacements: Any, **by_name: Any) -> Applied:
        by_name.update(zip(self.names, replacements, strict=True))
        return Applied(self.owner, by_name, self._gives_way)


# While lanes run.

# torch keeps its default group and its tables in this object. In a lane they are the lanes'.
WORLD = Patch("torch.distributed.distributed_c10d:_world", "__class__")
# Behind every form of `new_group`. In a lane it makes a group of lanes.
NEW_GROUP = Patch("torch.distributed.distributed_c10d", "_new_group_with_tag")
# In a `run.parts` body or a framework's step, `loss.backward()` is the lane's backward pass.
BACKWARD = Patch("torch.autograd", "backward")
# And there `.grad` isn't the whole batch's yet, so a use of it is refused.
PARAMETER_GRAD = Patch("torch.nn:Parameter", "grad")

# Between two calls.

# Where lane 0 has a blank attribute and another lane hasn't, a reset leaves no trace. So
# `state/own.py` replaces `__setattr__` of that object's class.

# During an evaluation.

# `fn` may ask for training mode, as Monte Carlo dropout does, and must keep it.
MODULE_TRAIN = Patch("torch.nn:Module", "train")
# There is no graph in which to find how many targets a loss is a mean of.
CROSS_ENTROPY = Patch("torch._C:_nn", "cross_entropy_loss", "nll_loss_nd")

# Between `run.track` and the first loop, where a resume must know what the script uses.

# A forward pass is one use of a model, and runs without the function mode that finds the others.
MODULE_CALL = Patch("torch.nn:Module", "__call__", gives_way=True)
# It keeps a model's `__call__`, which must be torch's own.
COMPILE = Patch("torch", "compile", gives_way=True)
# A learning rate is a plain number, so only these show that it is read.
OPTIMIZER_FIELDS = Patch("torch.optim:Optimizer", "param_groups", "state")
LAST_RATE = Patch("torch.optim.lr_scheduler:LRScheduler", "get_last_lr", gives_way=True)

# For a run's life.

# A group that was captured outside `fn` has to work inside it. It is a C++ object, so it is its
# class that passes the calls on.
GROUP_METHODS = Patch("torch.distributed:ProcessGroup")
# Gives a wait in the script's own collective a Python frame, so that the watchdog can name it.
WORK_WAIT = Patch("torch.distributed:Work", "wait")
# A compiled graph hides its cross entropies, so it is made to give out their targets too.
FX_COMPILE = Patch("torch._dynamo.output_graph:OutputGraph", "call_user_compiler", gives_way=True)
# The watchdog reports an uncaught error once for all processes.
EXCEPTHOOK = Patch("sys", "excepthook", gives_way=True)
# Around `init_process_group`, whose own wrapper is dropped.
EXCEPTHOOK_KEPT = Patch("sys", "excepthook")
# Python doesn't tell an exit handler the status, and a failed script must not save its end.
EXIT = Patch("sys", "exit", gives_way=True)
# What a process prints goes to its log too.
STDOUT, STDERR = Patch("sys", "stdout", gives_way=True), Patch("sys", "stderr", gives_way=True)
# A resume passes through code again, which must not put an older file in place of a newer one.
FILE_WRITERS = [
    Patch("builtins", "open", gives_way=True),
    Patch("io", "open", gives_way=True),
    Patch("os", "rename", "replace", "remove", "unlink", gives_way=True),
    Patch("torch", "save", gives_way=True),
    Patch("safetensors.torch", "serialize_file", gives_way=True),
]
if sys.version_info < (3, 11):  # its pathlib keeps references of its own
    FILE_WRITERS.append(Patch("pathlib:_normal_accessor", "open", "rename", "replace", "unlink"))
# Under deterministic mode a GPU's own kernels for these operators raise, since they add with
# atomics. They are in torch's dispatcher, so `compat.kernels_replaced` applies this one.
ATOMIC_KERNELS = (
    "nll_loss2d_forward",
    *("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward"),
    *("adaptive_max_pool2d_backward", "adaptive_max_pool3d_backward"),
)

# For a front's life.

# In a lane, Accelerate's count and index of processes are the lanes'.
ACCELERATE_STATES = [Patch(f"accelerate.state:{each}State") for each in ("Partial", "Accelerator")]
# A script scales a rate or a count by it, so for the script's own code it is the number of lanes.
# In `samestep.hf.lanes_as_ranks` it is for all: GRPO's arguments size its batches by it.
WORLD_SIZE = Patch("transformers:TrainingArguments", "world_size", gives_way=True)
# During an epoch. Before transformers 5.25, a resume has no method by which to skip batches.
SKIP_BATCHES = Patch("transformers.trainer", "skip_first_batches")
# During training under `--min-processes`. Trainer's own calls to the default group, in its log and
# in its save, couldn't be made again after a loss.
TRAINER_COLLECTIVES = Patch("transformers.trainer", "dist", "nested_gather")
# During an evaluation. It would cut an evaluator's texts into batches by the number of processes.
SHARED_EVALUATOR = Patch("sentence_transformers.base.trainer", "distributed_evaluation")
# The lanes' calls of `self.log` are joined, and each lane transfers its own part of a batch.
LIGHTNING_MODULE = Patch("lightning.pytorch:LightningModule", "log", "_on_before_batch_transfer")
# Lightning calls each hook in this block, so it is where a hook gets its view of the world.
LIGHTNING_HOOKS = Patch("lightning.pytorch.profilers:Profiler", "profile")
# In a Lightning step, the value of a call to a metric is followed to `self.log`, and `compute` has
# all lanes' states. In a hook the state is whole already.
METRIC = Patch("torchmetrics:Metric", "forward", "sync")


def on_the_script_s_class(kind: type, name: str, replacement: property) -> Applied:
    """An attribute in which a Lightning hook has stored the rank must give a lane its own."""
    return Applied(kind, {name: replacement}, gives_way=True)


# For the process's life.

# Once a model is sharded, `compat.guard_unreadable` adds a kernel to torch's dispatcher, so that
# an absent weight can't be read past its class.

# Behind every group that torch.distributed makes. Under `--ranks` it makes one of samestep's.
MAKE_GROUP = Patch("torch.distributed.distributed_c10d", "_new_process_group_helper")
# A rank has imported torch already. Until the script does so, this watches for that moment.
IMPORT = Patch("builtins", "__import__", gives_way=True)
# Lightning drops the scheme from what it lists, so ckpt_path="last" finds nothing in a store. It
# looks before a strategy is called, so this stays in place, and acts only for samestep's.
FIND_LAST = Patch("lightning.pytorch.callbacks:ModelCheckpoint", "_find_last_checkpoints")
# A script scales its rate by it, so under samestep's strategy it counts lanes. It may be read
# before a run has begun.
NUM_DEVICES = Patch("lightning.pytorch:Trainer", "num_devices")
# The store's client draws its pauses from Python's generator, on a thread of its own. That would
# shift the numbers that the script draws.
STORE_JITTER = [
    Patch(each, "random")
    for each in ("botocore.retryhandler", "botocore.utils", "aiohttp.connector")
]
# A trial of `samestep check` must not replace a trained model's file.
TORCH_SAVE, SAFETENSORS_SAVE = Patch("torch", "save"), Patch("safetensors.torch", "serialize_file")
