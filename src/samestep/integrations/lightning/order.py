"""The order that Lightning's DDP gives the training data, by the sampler that it puts in."""

import os
from collections.abc import Sized
from contextlib import suppress
from typing import Any

from lightning.pytorch.utilities.data import _update_dataloader
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.utils import data

from samestep.base import sites
from samestep.base.errors import SamestepError
from samestep.integrations.front.feeds import Dealt, sampler_of, with_sampler
from samestep.integrations.lightning.sources import RANKS


def _is_stream(loader: Any) -> bool:
    return isinstance(loader.dataset, data.IterableDataset)


def refuse_a_share(loader: Any, site: sites.Site, adds_sampler: bool) -> None:
    """For a loader that was made from the rank, which is a process's, and the number of lanes."""
    is_indexed = isinstance(loader, data.DataLoader) and not _is_stream(loader)
    # The feed replaces the first. With the second, DDP would share out a share again.
    if is_indexed and (isinstance(sampler_of(loader), data.DistributedSampler) or adds_sampler):
        return
    raise SamestepError(
        f"The data is chosen by the rank and the world size, at {sites.describe(site)}. But one "
        "loader serves all lanes, and samestep shares it out itself. Give the whole dataset, or "
        f"use a DistributedSampler. {RANKS}"
    )


def as_under_ddp(loader: Any, lanes: int, adds_sampler: bool, shuffles: bool) -> Any:
    """A copy of `loader` that gives each lane its rank's samples, or else `loader` itself."""
    if not isinstance(loader, data.DataLoader) or _is_stream(loader):
        return loader
    given, batches = sampler_of(loader), loader.batch_sampler
    samples: Any = range(len(loader.dataset))  # type: ignore[arg-type]
    multiple = 1
    if isinstance(given, data.DistributedSampler):
        if type(given).__iter__ is not data.DistributedSampler.__iter__:
            return loader  # the feed refuses it
        samples = range(len(given.dataset))  # type: ignore[arg-type]
        seed, multiple = given.seed if given.shuffle else None, lanes if given.drop_last else 1
    elif adds_sampler and isinstance(loader.sampler, Sized):
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if shuffles else None
        if not isinstance(loader.sampler, data.RandomSampler | data.SequentialSampler):
            samples = loader.sampler
    else:
        return loader
    size = getattr(batches, "batch_size", None) or 1
    is_plain = type(batches) in (data.BatchSampler, type(None))
    if is_plain and getattr(batches, "drop_last", False):
        multiple = size * lanes
    dealt = Dealt(samples, len(samples) // multiple * multiple, seed, lanes, size)
    if is_plain:
        return with_sampler(loader, dealt)
    # DDP refuses a batch sampler that takes no sampler. Here its batches go to the lanes in turn.
    with suppress(TypeError, MisconfigurationException):
        loader = _update_dataloader(loader, dealt)
    return loader
