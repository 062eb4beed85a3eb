"""The arithmetic of each collective. All are linear, so each has another as its backward.

`combine` gets the members' requests in lane order and returns new tensors for the given positions.
`adjoint` gets the lengths of their tensors, their details, and the caller's position.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from samestep.lanes import memory
from samestep.partition import share


def _sum(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    first, second, *others = tensors
    if first.nbytes < memory.LARGE_BYTES:
        total = first + second
    else:
        total = torch.add(first, second, out=memory.large_like(first))
    for tensor in others:
        total += tensor
    return total


def _for_each(result: torch.Tensor, positions: list[int]) -> list[torch.Tensor]:
    return [result] + [result.clone() for _ in positions[1:]]


def even_sizes(rows: int, members: int) -> list[int]:
    return [len(share(rows, members, position)) for position in range(members)]


class Operation(ABC):
    # What the other lanes must know of this call. With None, the lanes' shapes must be equal.
    detail: Any = None

    @abstractmethod
    def combine(
        self, tensors: list[torch.Tensor], details: list[Any], positions: list[int]
    ) -> list[torch.Tensor]: ...

    @abstractmethod
    def adjoint(self, rows: list[int], details: list[Any], position: int) -> "Operation": ...


class Sum(Operation):
    def combine(
        self, tensors: list[torch.Tensor], details: list[Any], positions: list[int]
    ) -> list[torch.Tensor]:
        return _for_each(_sum(tensors), positions)

    def adjoint(self, rows: list[int], details: list[Any], position: int) -> Operation:
        return self


class Gather(Operation):
    def __init__(self, equal: bool = False) -> None:
        self.detail = None if equal else "any rows"

    def combine(
        self, tensors: list[torch.Tensor], details: list[Any], positions: list[int]
    ) -> list[torch.Tensor]:
        return _for_each(torch.cat(tensors), positions)

    def adjoint(self, rows: list[int], details: list[Any], position: int) -> Operation:
        return SumAndScatter(rows)


class SumAndScatter(Operation):
    def __init__(self, sizes: list[int] | None) -> None:
        self._sizes = sizes

    def combine(
        self, tensors: list[torch.Tensor], details: list[Any], positions: list[int]
    ) -> list[torch.Tensor]:
        sizes = self._sizes or even_sizes(len(tensors[0]), len(tensors))
        parts = [tensor.split(sizes) for tensor in tensors]
        return [_sum([each[position] for each in parts]) for position in positions]

    def adjoint(self, rows: list[int], details: list[Any], position: int) -> Operation:
        return Gather()


class Broadcast(Operation):
    def __init__(self, source: int) -> None:
        self._source = source

    def combine(
        self, tensors: list[torch.Tensor], details: list[Any], positions: list[int]
    ) -> list[torch.Tensor]:
        return [tensors[self._source].clone() for _ in positions]

    def adjoint(self, rows: list[int], details: list[Any], position: int) -> Operation:
        return SumTo(self._source)


class SumTo(Operation):
    def __init__(self, target: int) -> None:
        self._target = target

    def combine(
        self, tensors: list[torch.Tensor], details: list[Any], positions: list[int]
    ) -> list[torch.Tensor]:
        return [
            _sum(tensors) if position == self._target else torch.zeros_like(tensors[0])
            for position in positions
        ]

    def adjoint(self, rows: list[int], details: list[Any], position: int) -> Operation:
        return Broadcast(self._target)


class AllToAll(Operation):
    def __init__(self, sizes: list[int]) -> None:
        self.detail = tuple(sizes)

    def combine(
        self, tensors: list[torch.Tensor], details: list[Any], positions: list[int]
    ) -> list[torch.Tensor]:
        parts = [tensor.split(sizes) for tensor, sizes in zip(tensors, details, strict=True)]
        return [torch.cat([each[position] for each in parts]) for position in positions]

    def adjoint(self, rows: list[int], details: list[Any], position: int) -> Operation:
        return AllToAll([sizes[position] for sizes in details])
