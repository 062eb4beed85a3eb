"""What all processes must share is compared in each call: one checksum, and details if it differs.

The weights have a check of their own below, and the modules' other values in `state/agreement.py`.
"""

import marshal
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from samestep.base import compat, sites
from samestep.base.digests import Heads
from samestep.base.errors import SamestepError, notice_once
from samestep.base.scalars import Scalar
from samestep.comm.values import differences
from samestep.data.batch import Batch, content_of, require_repeatable, sums_on_device
from samestep.parallel.sharded.shards import shard_of, signs_of
from samestep.state.draws import Draws
from samestep.state.tracked import Tracked

_PLAIN = (bool, int, float, str)
_OPERATION = "a comparison of the processes"
_MODES = "eval", "train"
_SAME_DATA = (
    "Every process must hold the same data, which samestep then shares among the lanes. Remove any "
    "sharding by rank and any unseeded generator, and make random splits below samestep.Run."
)
_FIXES = {
    "data": _SAME_DATA,
    "modes": "Call train() and eval() on every process; run.evaluate does both by itself.",
    "hyper-parameters": "Step schedulers and edit the optimizer on every process.",
    "kernels": "Set it on every process, since it changes the bits.",
}


class Agreement:
    def __init__(self, tracked: Tracked, draws: Draws, deterministic: bool) -> None:
        self._tracked, self._comm = tracked, tracked.comm
        self._draws, self._deterministic = draws, deterministic
        # By topic, and then by name.
        self._facts: dict[str, dict[str, Any]] = {}
        self._modules: list[nn.Module] = []
        self._modes: list[bool] = []
        # After draws on some processes above the loop: the message, and the code that was checked.
        self.drew_apart, self.checked = "", set[Any]()

    def note_step(
        self, batch: Batch, stepped: Sequence[Optimizer], clip: Any, tensors: list[torch.Tensor]
    ) -> int | None:
        """For a split batch on a GPU, it appends checksums to `tensors`, and says where."""
        if self._comm.size == 1 or not isinstance(batch, Batch):
            return None
        optimizers = self._tracked.optimizers()
        for index, optimizer in enumerate(stepped):
            if not any(optimizer is each for each in optimizers.values()):
                optimizers[f"optimizer {index}" if index else "the optimizer"] = optimizer
        self._facts["hyper-parameters"] = {"clip": plain_setting(clip)} | {
            f"{key} of {name}'s group {index}": plain_setting(value)
            for name, each in optimizers.items()
            for index, group in enumerate(each.param_groups)
            for key, value in group.items()
            if key != "params"
        }
        if not self._deterministic or (sums := sums_on_device(batch)) is None:
            return None
        tensors.append(sums)
        return len(tensors) - 1

    def note_call(self, batch: Batch, modules: list[nn.Module]) -> None:
        """Before the lanes run. The modes of `modules` are compared."""
        if self._deterministic:
            require_repeatable(batch)
            if self._comm.device.type != "cpu":  # it chooses kernels by timing them
                compat.switch_off_cudnn_benchmark()
        if self._comm.size == 1:
            return
        self._facts["data"] = data = content_of(batch)
        if "hyper-parameters" not in self._facts and (sums := sums_on_device(batch)) is not None:
            data["The content of the batch on the GPU"] = hash(tuple(sums.tolist()))
        self._modules, self._modes = modules, [each.training for each in modules]
        self._facts["kernels"] = kernels = compat.kernel_settings()
        kernels["The number of threads"] = torch.get_num_threads()
        kernels["The default dtype"] = str(torch.get_default_dtype())
        kernels["Autocast"] = torch.is_autocast_enabled(self._comm.device.type)

    def checksum(self) -> int:
        if self._comm.size == 1:
            return 0
        values = [[*each.values()] for each in self._facts.values()]
        # Unlike later ones, this version gives equal values equal bytes, whoever else holds them.
        return zlib.crc32(marshal.dumps((values, self._draws.ends(), bytes(self._modes)), 2))

    def forget(self) -> None:
        self._facts, self._modules = {}, []
        self._draws.forget()

    def where(self) -> str:
        lines = ", ".join(map(sites.describe, list(self._draws.lines)[:-4:-1]))
        if not lines:
            return f"\nThis was found at {sites.describe(sites.find())}."
        return f"\nSince the last call, the script has branched on the rank at {lines}."

    def explain(self) -> None:
        """Every process calls this if the checksums differ. It raises, unless no harm is done."""
        modes = {str(position): mode for position, mode in enumerate(self._modes)}
        for position, rank, first, other in differences(self._comm, _OPERATION, modes):
            if None not in (first, other):
                what = f"The mode of {self._tracked.name_of(self._modules[int(position)])}"
                raise self._error("modes", what, rank, _MODES[first], _MODES[other])
        shifted = self._draws.shifted()
        table = {f"{topic}: {k}": v for topic, each in self._facts.items() for k, v in each.items()}
        for name, rank, first, other in differences(self._comm, _OPERATION, table):
            topic, _, what = name.partition(": ")
            error = self._error(topic, what, rank, first, other)
            self._refuse(error, topic, topic != "data" or self._deterministic, shifted)
        if shifted:
            name, rank, is_set_up = shifted
            error = SamestepError(
                f"Processes 0 and {rank} drew different numbers from {name} generator"
                f"{' before the first step' * is_set_up}. What was drawn later differs too, unless "
                "it is a tracked weight. Draw on every process, or put one process's draws under "
                f"`with torch.random.fork_rng():`.{self.where()}"
            )
            if is_set_up and self._deterministic:
                self.drew_apart = str(error)
            else:
                self._refuse(error, "draws", self._deterministic, None)

    def _refuse(self, error: SamestepError, topic: str, stops: bool, shifted: Any) -> None:
        if shifted and topic == "data":
            error = SamestepError(
                f"{error}\nThey also drew different numbers from {shifted[0]} generator."
            )
        if stops:
            raise error
        if self._comm.rank == 0:
            notice_once(f"the processes' {topic}", str(error)[0].lower() + str(error)[1:])

    def _error(self, topic: str, what: str, rank: int, first: Any, other: Any) -> SamestepError:
        if topic == "data":
            difference = f"{what} differs between processes 0 and {rank}"
        else:
            difference = f"{what} is {first} on process 0 and {other} on process {rank}"
        return SamestepError(f"{difference}. {_FIXES[topic]}{self.where()}")


def different_split(step: int) -> SamestepError:
    return SamestepError(
        f"The content of the batch given to run.split differs between the processes in step {step}"
        f". {_SAME_DATA}"
    )


def plain_setting(value: Any) -> Any:
    """To read a tensor on a GPU the host would have to wait, and an object's text may be its id."""
    if value is None or type(value) in _PLAIN:
        return value
    if isinstance(value, _PLAIN):  # such as NumPy's float64
        return next(kind(value) for kind in _PLAIN if isinstance(value, kind))
    if isinstance(value, tuple):
        return [plain_setting(each) for each in value]
    return value.tolist() if isinstance(value, torch.Tensor) and value.is_cpu else None


# Catches an edit of the weights on one process, before a sharded update half keeps it.


class Sign(NamedTuple):
    """What the processes compare in each step."""

    # The parameters that were written since the last update, by their version counters.
    edited: list[int]
    # On a CPU, that of the parameters' `Heads`.
    checksum: int
    # On a GPU, where the checksums of the edited parameters are among the step's tensors.
    position: int | None


class DesyncCheck:
    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._parameters = parameters
        self._versions = [-1] * len(parameters)
        self._heads, self._whole = Heads(), [each for each in parameters if not shard_of(each)]

    def note_update(self) -> None:
        self._versions = list(map(compat.version, self._parameters))

    def sign(self, tensors: list[torch.Tensor], device: torch.device) -> Sign:
        before, now = self._versions, list(map(compat.version, self._parameters))
        edited = [] if before == now else [i for i, each in enumerate(now) if each != before[i]]
        if device.type != "cpu":
            if edited:
                tensors.append(signs_of([self._parameters[each] for each in edited], device))
            return Sign(edited, 0, len(tensors) - 1 if edited else None)
        return Sign(edited, zlib.crc32(b"".join(self._heads.read(self._whole))), None)


def weights_differ(signs: Sequence[Sign], sent: Sequence[Sequence[torch.Tensor]]) -> Scalar:
    """Whether the weights differ, on the device; or else whether the host must look."""
    edited, checksums, positions = zip(*signs, strict=True)
    if positions[0] is None or edited.count(edited[0]) < len(signs):
        return any(edited) or len(set(checksums)) > 1
    return tensors_differ(positions, sent)


def tensors_differ(positions: Sequence[int], sent: Sequence[Sequence[torch.Tensor]]) -> Scalar:
    sums = torch.stack([theirs[at] for at, theirs in zip(positions, sent, strict=True)])
    return (sums != sums[0]).any()
