"""Makes Accelerate see the run's processes, and inside a lane the lanes."""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

from accelerate import DistributedType
from accelerate.state import PartialState
from torch.utils.data import DataLoader

from samestep.base import patches, seeds, sites
from samestep.base.errors import SamestepError, require_count
from samestep.integrations.front import Front, View, detect_placement, readers, view

_UNPREPARED = "samestep_unprepared"
_BY_PROCESS = re.compile(r"process_index|(^|get_|local_|global_)rank$|^(all_)?(gather|reduce)")
_plain_world_size = patches.WORLD_SIZE.original().fget


def _kind(size: int, device_type: str) -> DistributedType:
    if size == 1:
        return DistributedType.NO
    return DistributedType.MULTI_CPU if device_type == "cpu" else DistributedType.MULTI_GPU


_IN_A_LANE: dict[str, Callable[[View], Any]] = {
    "num_processes": lambda seen: seen.size,
    "process_index": lambda seen: seen.rank,
    "local_process_index": lambda seen: seen.rank,
    "distributed_type": lambda seen: _kind(seen.size, seen.device.type),
}


_alone: list[View] = []


@contextmanager
def alone(front: Front) -> Iterator[None]:
    """In this block Accelerate takes this process for the only one."""
    _alone.append(View(0, 1, 1, front.device))
    try:
        yield
    finally:
        _alone.pop()


def _by_lane(name: str) -> property:
    def get(state: Any) -> Any:
        if seen := view() or next(iter(_alone), None):
            return _IN_A_LANE[name](seen)
        if name not in vars(state):
            raise AttributeError(name)
        return vars(state)[name]

    return property(get, lambda state, value: vars(state).update({name: value}))


class _WorldSize(property):
    """`args.world_size`. The libraries count the processes, and the script's own code the lanes."""

    front: Front


def _world_size(front: Front, args: Any) -> int:
    processes: int = _plain_world_size(args)
    code = readers.reader().f_code
    if (
        view()
        or not (sites.is_script(code.co_filename) and front.is_open)
        or processes == front.lanes
    ):
        return processes
    if not (site := readers.use(may_keep_a_test=True)):
        return processes
    # A feed takes the place of such a sampler.
    if "DistributedSampler" not in code.co_names and any(map(_BY_PROCESS.search, code.co_names)):
        raise SamestepError(
            f"{sites.describe(site)} computes with args.world_size beside a rank or a collective. "
            f"That code runs once on each of {processes} process(es), which stand for "
            f"{front.lanes} lanes. Write trainer.lanes to scale a rate or a count, and "
            "trainer.accelerator.num_processes to share out work. Or keep the stock trainer, and "
            "start the script with `samestep run --ranks R`."
        )
    return front.lanes


def show(front: Front, args: Any) -> None:
    """Accelerate sees only some launchers, and each new TrainingArguments resets what it knows."""
    run = front.run
    facts = {
        "num_processes": run.world_size,
        "process_index": front.rank,
        "local_process_index": detect_placement().local_rank,
        "distributed_type": _kind(run.world_size, run.device.type),
        "backend": None if run.world_size == 1 else "gloo" if run.device.type == "cpu" else "nccl",
        "device": run.device,
    }
    args.distributed_state = PartialState(cpu=args.use_cpu)
    # With several GPUs in sight, one process would use DataParallel.
    vars(args).update(_setup_devices=run.device, _n_gpu=min(args.n_gpu, 1))
    now = patches.WORLD_SIZE.original()
    if isinstance(now, property) and getattr(now, "front", None) is not front:
        (size := _WorldSize(partial(_world_size, front))).front = front
        front.on_close(patches.WORLD_SIZE.apply(size).undo)
    for patch in patches.ACCELERATE_STATES:
        if patch.owner._shared_state:
            patch.owner._shared_state.update(facts)
        names = _IN_A_LANE.keys() - vars(patch.owner).keys()
        front.on_close(patch.apply(**{name: _by_lane(name) for name in names}).undo)


def outliving(front: Front) -> AbstractContextManager[object]:
    """Around training. Every process has the whole loss, so Trainer needn't gather that."""
    if not front.outlives:
        return nullcontext()
    own = vars(patches.TRAINER_COLLECTIVES.original())
    dist = SimpleNamespace(**own | {"barrier": partial(front.barrier, "Trainer's barrier")})
    return patches.TRAINER_COLLECTIVES.apply(dist, lambda loss, *_: loss)


def lanes_as_ranks(lanes: int) -> AbstractContextManager[None]:
    """In this block `args.world_size` is `lanes`, for arguments that are computed from it."""
    require_count("lanes", lanes)
    return patches.WORLD_SIZE.apply(lanes)


def prepare_loader(plain: Callable[..., Any], loader: Any, **options: Any) -> Any:
    """A script's own loop gets what Accelerate makes. Trainer's gets the loader as it was."""
    if hasattr(loader, _UNPREPARED):
        return loader
    twin = with_batches(loader, copy.copy(loader.batch_sampler))  # Accelerate may edit that
    with seeds.preserved():
        prepared = plain(twin, **options)
    vars(prepared)[_UNPREPARED] = loader
    return prepared


def unprepared(loader: Any) -> Any:
    return getattr(loader, _UNPREPARED, loader)


def with_batches(loader: DataLoader[Any], batch_sampler: Any) -> DataLoader[Any]:
    twin = copy.copy(loader)
    vars(twin)["batch_sampler"] = batch_sampler
    return twin
