"""The source for a dataset that is read by index."""

import itertools
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DistributedSampler

from samestep.base import seeds
from samestep.base.digests import checksum
from samestep.base.errors import SamestepError, require_count
from samestep.comm.membership import Membership
from samestep.data import order
from samestep.data.batch import Keys, Made, Parts, Source
from samestep.data.memory import Memory
from samestep.data.reader import Read, Reader, ReadOrder, from_start, unwrap
from samestep.data.workers import Workers
from samestep.trace import hashes

WORKER_OPTIONS = {
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
}
# DataLoader's arguments that have no work here: the run's seed fixes the order.
_IGNORED_OPTIONS = {"generator", "in_order", "pin_memory_device"}
_PROBE_EVERY = 64
# The setting that holds a checksum of a Subset's indices.
SUBSET = "subset"


class Indexed(Source):
    def __init__(
        self,
        dataset: Any,
        membership: Membership,
        batch_size: int | None,
        *,
        shuffle: bool = False,
        drop_last: bool = False,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        transform: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> None:
        _check_arguments(dataset, batch_size, shuffle, sampler, batch_sampler, options)
        if drop_last and batch_sampler is not None:
            raise SamestepError("A batch_sampler sizes the batches itself. Leave drop_last out.")
        self._membership = membership
        self._size, self._batch_size, self._shuffle = len(dataset), batch_size or 0, shuffle
        if sampler is not None:
            batch_sampler = BatchSampler(sampler, self._batch_size, drop_last)
        self._batch_sampler = batch_sampler
        if batch_sampler is not None:
            owner = getattr(batch_sampler, "sampler", batch_sampler)
            self.memory = Memory(owner, partial(_first_indices, batch_sampler))
        inner, self._subset = unwrap(dataset)
        self._may_repeat = batch_sampler is not None or (
            self._subset is not None and not np.diff(np.sort(self._subset)).all()
        )
        self._reader = Reader(inner, collate_fn, transform, membership.lanes)
        self._has_probed, self.roots = False, self._reader.seeder.roots
        options = {name: value for name, value in options.items() if name in WORKER_OPTIONS}
        self._workers = Workers(self._reader, options) if options.get("num_workers") else None
        self.settings = {
            "dataset length": self._size,
            "batch size": batch_size and int(batch_size),
            "shuffle": bool(shuffle),
            "drop_last": bool(drop_last),
        }
        if self._subset is not None:
            self.settings[SUBSET] = f"{checksum(self._subset):08x}"
        if batch_sampler is None:
            self.length = order.batch_count(self._size, self._batch_size, drop_last)
        else:
            known = isinstance(batch_sampler if sampler is None else sampler, Sized)
            self.length = len(batch_sampler) if known else None  # type: ignore[arg-type]

    def batches(self, keys: Keys, number: int, start: int) -> Generator[Made, None, None]:
        reader, draws = self._reader, self._draws(seeds.named(keys.order, "order"), number, start)
        jobs = (self._job(keys.draws, draw, draw.number == start) for draw in draws)
        # Without workers a part is read when it is first needed, so a preview costs nothing.
        ahead: Iterable[tuple[ReadOrder, Read | None]] = ((job, None) for job in jobs)
        if self._workers:
            ahead = self._workers.read(jobs, seeds.derive(keys.draws, self._membership.hosted[0]))
        for job, read in ahead:
            samples = job.draw.samples
            reads = partial(self._parts, job, [read] if read else []), partial(reader.whole, job)
            yield Made(len(samples), *reads, samples, is_stacked=reader.stacks(len(samples)))

    def fingerprint(self) -> int | None:
        return hashes.of_rows(columns) if (columns := self._reader.columns()) else None

    def matches(self, fingerprint: Any) -> bool | None:
        if isinstance(fingerprint, int):
            return super().matches(fingerprint) if self._reader.columns() else None
        lanes, key, number, samples, repeats, expected = fingerprint
        if lanes != self._membership.lanes:
            return None
        job = ReadOrder(key, order.Draw(number, np.array(samples), repeats), (0,))
        read = self._workers.read_once(job) if self._workers else self._reader.parts(job)
        return bool(hashes.of_samples(read.parts) == expected)

    def _job(self, key: int, draw: order.Draw, is_first: bool) -> ReadOrder:
        """A process reads only its own samples, so a few are read by all, to compare datasets."""
        size, is_shared, twice = len(draw.samples), self._membership.is_shared, False
        probes: list[int] = []
        if is_first and (is_shared or (self._workers and not self._has_probed)):
            probes, twice = sorted({0, size - 1}), not self._has_probed
        elif is_shared and draw.number % _PROBE_EVERY == 0:
            probes = [0]
        return ReadOrder(key, draw, self._membership.filled(size), probes, twice)

    def _parts(self, job: ReadOrder, ahead: list[Read]) -> Parts:
        """What a worker has read `ahead` serves once, and only if the lanes are still those."""
        lanes, read = self._membership.filled(len(job.draw.samples)), ahead.pop() if ahead else None
        if read is None or lanes != job.lanes:
            job = job._replace(lanes=lanes)
            read = self._workers.read_once(job) if self._workers else self._reader.parts(job)
        parts, checksums = read
        self._has_probed |= job.probes_twice
        if self.first_read is None and 0 in job.lanes:
            number, samples, repeats = job.draw
            place = self._membership.lanes, job.key, number, samples.tolist(), repeats
            self.first_read = [*place, hashes.of_samples(parts[:1])]
        fault = ""
        if any(len(set(each)) > 1 for each in checksums):
            fault = (
                f"{type(self._reader.dataset).__name__} gave two values for one sample under one "
                "seed, so the samples would depend on the processes and workers. Draw from the "
                "global generators, or from one in an attribute. Or give up equal bits with "
                "deterministic=False."
            )
        if not self._membership.is_shared:
            return Parts(list(parts), {}, fault)
        samples = job.draw.samples
        content = {"The choice of samples": zlib.crc32(samples.tobytes())}
        for row, (first, *_) in zip(job.probes, checksums, strict=True):
            content[f"The content of the dataset's sample {samples[row]}"] = first
        return Parts(list(parts), content, fault)

    def _draws(self, key: int, number: int, start: int) -> Iterator[order.Draw]:
        if self._batch_sampler is not None:
            draws = order.by_sampler(self._batch_sampler, key, number)
            draws = (d._replace(samples=from_start(d.samples, self._size)) for d in draws)
        else:
            assert self.length is not None
            first = 0 if self._may_repeat else start
            shuffle_key = key if self._shuffle else None
            draws = order.by_index(self._size, self._batch_size, self.length, shuffle_key, first)
        if (subset := self._subset) is not None:
            draws = (draw._replace(samples=subset[draw.samples]) for draw in draws)
        if self._may_repeat:
            draws = itertools.islice(order.with_repeats(draws), start, None)
        return draws


def _first_indices(batch_sampler: Iterable[Any], key: int, number: int) -> int:
    draws = order.by_sampler(batch_sampler, key, number)
    return checksum([each.samples for each in itertools.islice(draws, 16)])


def check_options(options: dict[str, Any]) -> None:
    if unknown := sorted(options.keys() - WORKER_OPTIONS - _IGNORED_OPTIONS):
        raise SamestepError(
            f"run.loader takes DataLoader's arguments, and {unknown[0]!r} isn't one."
        )


def _first_name(dataset: object) -> str | None:
    key = next(iter(dataset), None) if isinstance(dataset, Mapping) else None
    return key if isinstance(key, str) else None


def _check_arguments(
    dataset: Any,
    batch_size: int | None,
    shuffle: bool,
    sampler: object,
    batch_sampler: object,
    options: dict[str, Any],
) -> None:
    check_options(options)
    if not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")):
        raise SamestepError(
            f"run.loader needs an IterableDataset, or __len__ and __getitem__, not a "
            f"{type(dataset).__name__}. If that is a DataLoader, pass its .dataset."
        )
    if name := _first_name(dataset):
        raise SamestepError(
            f"run.loader reads samples by number, but this {type(dataset).__name__} has names as "
            f"keys. Pass one split, as in dataset[{name!r}], or make a TensorDataset of columns."
        )
    for each in (sampler, batch_sampler, getattr(batch_sampler, "sampler", None)):
        if isinstance(each, DistributedSampler):
            raise SamestepError(
                "run.loader shares each batch among the lanes itself, so a DistributedSampler "
                "would drop samples. Remove it, pass shuffle=True, and give the global batch size."
            )
    if bool(shuffle) + (sampler is not None) + (batch_sampler is not None) > 1:
        raise SamestepError("Pass only one of shuffle=True, sampler and batch_sampler.")
    if batch_sampler is None:
        require_count("batch_size", batch_size)
    elif batch_size is not None:
        raise SamestepError("A batch_sampler sizes the batches itself. Leave batch_size out.")
