"""What the lanes' steps have returned, as one step on the whole batch would have returned it.

A list may have the samples' items or a few fields, and an integer may be a count or a constant.
A reading is taken only if the values, in this batch or an earlier one, have ruled out the others.
"""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from samestep.base import records
from samestep.base.errors import SamestepError
from samestep.metrics import padded

# By a place in the output, the readings that all its values so far allow.
Readings = dict[str, list[str]]


@dataclasses.dataclass(eq=False)
class Missing:
    """In place of a value that can't be given. To use it is an error."""

    why: str

    def refuse(self, *_: object, **__: object) -> NoReturn:
        raise SamestepError(self.why)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or name == "why":
            raise AttributeError(name)
        self.refuse()

    def __format__(self, _: str) -> NoReturn:
        self.refuse()

    __bool__ = __len__ = __iter__ = __getitem__ = __int__ = __float__ = __index__ = refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __array__ = refuse
    __truediv__ = __rtruediv__ = __lt__ = __le__ = __gt__ = __ge__ = __eq__ = refuse
    __hash__ = object.__hash__


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number | np.bool_) or getattr(value, "ndim", 1) == 0


def _could_be_a_field(value: Any, size: int) -> bool:
    """Whether it looks like something of a whole part: rows, an item for each sample, a figure."""
    if isinstance(value, Mapping):
        return all(_could_be_a_field(each, size) for each in value.values())
    if isinstance(value, list | tuple):
        return len(value) == size or all(_could_be_a_field(each, size) for each in value)
    if isinstance(value, torch.Tensor | np.ndarray):
        return not value.ndim or len(value) == size
    return not isinstance(value, str)


def _kind(value: Any) -> tuple[Any, ...]:
    keys = frozenset(value) if isinstance(value, Mapping) else None
    return type(value), getattr(value, "dtype", None), getattr(value, "ndim", None), keys


@dataclasses.dataclass
class Joiner:
    """Joins the lanes' values of one batch."""

    readings: Readings = dataclasses.field(default_factory=dict)
    # The integers that a step may pass on unchanged, such as `batch_idx`, by name.
    constants: Mapping[str, int] = dataclasses.field(default_factory=dict)
    # Predictions are refused at once, and a single number among them may be a sample's.
    are_predictions: bool = False
    # A batch's list has fields, unless it can't have.
    is_batch: bool = False
    # With several loaders the sizes are the first one's. These are the others', and their sum.
    other_sizes: Sequence[tuple[int, ...]] = ()

    def join(self, values: Sequence[Any], sizes: Sequence[int], place: str) -> Any:
        """`sizes` are the lanes' numbers of samples, and `place` names the value."""
        pairs = [(v, size) for v, size in zip(values, sizes, strict=True) if v is not None]
        if not pairs:
            return None
        if missing := [each for each, _ in pairs if isinstance(each, Missing)]:
            return self._missing(missing[0].why)
        values, sizes = zip(*pairs, strict=True)
        first: Any = values[0]
        whole: Any
        if isinstance(first, np.ndarray | np.generic) and first.dtype.kind in "biufc":
            whole = self.join([torch.as_tensor(each) for each in values], sizes, place)
            return whole if isinstance(whole, Missing) else whole.numpy()[()]
        if isinstance(first, torch.Tensor | int | float):
            return self._numbers(values, sizes, place)
        if len(pairs) == 1 and not isinstance(first, Mapping | list | tuple):
            return first
        if isinstance(first, Mapping):
            whole = copy.copy(first)
            for key in dict.fromkeys(key for each in values for key in each):
                whole[key] = self.join([e.get(key) for e in values], sizes, f"{place}[{key!r}]")
            return whole
        if dataclasses.is_dataclass(first):
            whole = copy.copy(first)
            for name in records.fields_of(first):
                value = self.join([getattr(e, name) for e in values], sizes, f"{place}.{name}")
                object.__setattr__(whole, name, value)
            return whole
        if isinstance(first, list | tuple):
            return self._sequences(values, sizes, place)
        if all(each is first or np.array_equal(each, first) for each in values):
            return first
        return self._unclear(place, "differs between the lanes", "a list with an item a sample")

    def _allowed(self, place: str, now: Mapping[str, bool]) -> list[str]:
        """The readings that fit now and have always fitted; or if none has, those that fit now."""
        fitting = [name for name, fits in now.items() if fits]
        always = [name for name in self.readings.get(place, fitting) if name in fitting]
        self.readings[place] = always or fitting
        return always or fitting

    def _missing(self, why: str) -> Missing:
        return Missing(why).refuse() if self.are_predictions else Missing(why)

    def _unclear(self, place: str, what: str, fix: str) -> Missing:
        return self._missing(
            f"{place} {what}, so samestep can't tell what one device would give for the whole "
            f"batch. Return {fix}. Or run the stock script with `samestep run --ranks`."
        )

    def _numbers(self, values: Sequence[Any], sizes: Sequence[int], place: str) -> Any:
        first, lengths = values[0], [None if _is_number(each) else len(each) for each in values]
        # `squeeze()` takes the rows away from a part with one sample.
        counts = tuple(1 if each is None else each for each in lengths)
        fits = {
            "figure": set(lengths) == {None},
            "samples": counts == sizes or counts in self.other_sizes,
            "fixed": None not in lengths and len(set(lengths)) == 1,
            "rows": None not in lengths,
        }
        before = self.readings.get(f"{place}, its form", [])
        form = self._allowed(f"{place}, its form", fits)
        if form[:1] == ["fixed"] and not self.is_batch and (len(values) > 1 or "samples" in before):
            what = f"has {lengths[0]} rows in every lane, which isn't one for each sample"
            fix = "a tensor whose first dimension is the samples, or log it with torchmetrics"
            return self._unclear(place, what, fix)
        if "figure" not in form and len(values) > 1:
            return padded(place, [torch.atleast_1d(torch.as_tensor(e)) for e in values], None)
        is_same = len(values) == 1 or all(each == first for each in values)
        if type(first) is int:
            fits = {name: is_same and first == each for name, each in self.constants.items()}
            fits |= {"samples": values == sizes, "constant": is_same, "count": True}
            reading = self._allowed(place, fits)
        if len(values) == 1:
            return first
        if type(first) is int and reading[0] in self.constants:
            return first
        if self.are_predictions and "samples" in form and (not is_same or torch.is_tensor(first)):
            fix = "a tensor with a row for each sample, without `item()` or `squeeze()`"
            return self._unclear(place, "is one number, from lanes that have one sample each", fix)
        if type(first) is int and reading[0] == "constant" and first and not self.is_batch:
            fix = "a count as a tensor, and a constant as a float"
            return self._unclear(place, f"is {first} in every lane", fix)
        if type(first) is int:
            return first if reading[0] == "constant" else sum(values)
        if torch.is_tensor(first) and not (first.is_floating_point() or first.is_complex()):
            return sum(values)
        if is_same:
            return first
        return sum(value * (size / sum(sizes)) for value, size in zip(values, sizes, strict=True))

    def _sequences(self, values: Sequence[Any], sizes: Sequence[int], place: str) -> Any:
        first, pairs = values[0], list(zip(values, sizes, strict=True))
        items = [item for each in values for item in each]
        is_list, is_ragged = isinstance(first, list), len(set(map(len, values))) > 1
        is_plain = all(isinstance(each, str) or (is_list and _is_number(each)) for each in items)
        is_uniform = len({_kind(each) for each in items if each is not None}) < 2
        has_one_each = all(len(value) == size for value, size in pairs)
        has_fields = all(_could_be_a_field(item, size) for value, size in pairs for item in value)
        fits = {
            "items": is_ragged or (has_one_each and is_uniform) or (is_list and is_plain),
            "fields": not is_ragged and (has_fields or not (has_one_each and is_uniform)),
        }
        allowed = ["fields"] if hasattr(first, "_fields") else self._allowed(place, fits)
        if len(values) == 1:
            return first
        if allowed == ["items"] or (is_plain and "items" in allowed):
            return type(first)(items)
        # A dict names its fields itself, so a list of like dicts has the samples' items.
        if is_list and "items" in allowed and isinstance(items[0], Mapping):
            return items
        if is_list and not self.is_batch and ("items" in allowed or not has_fields):
            fix = "fields in a tuple or a dict, and what belongs to one sample in a dict of its own"
            return self._unclear(place, "is a list that may have fields, or samples' items", fix)
        columns = enumerate(zip(*values, strict=True))
        fields = [self.join(column, sizes, f"{place}[{index}]") for index, column in columns]
        return type(first)(*fields) if hasattr(first, "_fields") else type(first)(fields)
