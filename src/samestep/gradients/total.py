"""The gradient of the whole batch: every lane's, summed in one tree, each process doing a slice."""

import math
import zlib
from collections.abc import Sequence
from typing import Any

import torch

from samestep import partition
from samestep.gradients import flat, layout
from samestep.gradients.accumulator import Accumulator
from samestep.transport import Transport

# On a CPU a segment stays in cache between its sum and its norm; on a GPU launches cost more.
_SEGMENT_BYTES = {"cpu": 1 << 19, "cuda": 1 << 26}


def signature(parameters: Sequence[torch.Tensor]) -> list[Any]:
    """What a `Total` relies on. The layout has to be made anew when this changes."""
    return [(id(p), p.shape, p.stride(), p.dtype) for p in parameters]


class Total:
    """A step calls `local`, then `note`, a meeting, `sum`, and `assemble` or a sharded update."""

    def __init__(
        self, parameters: list[torch.Tensor], lanes: int, transport: Transport, device: torch.device
    ) -> None:
        self.parameters = parameters
        self.signature = signature(parameters)
        self.name = f"{zlib.crc32(repr([each[1:] for each in self.signature]).encode()):08x}"
        self.transport = transport
        self.unused: set[int] = set()
        self.has_sparse = False

        items = [layout.Item(p.numel(), p.itemsize, p.dtype) for p in parameters]
        offsets, segments = layout.arrange(items, lanes, _SEGMENT_BYTES[device.type])
        owned, self._slices = layout.deal(segments, transport.size)
        self.pieces = [[piece for each in mine for piece in each.pieces] for mine in owned]
        hosted = [partition.share(lanes, transport.size, rank) for rank in range(transport.size)]
        blocks = [partition.blocks(each, lanes) for each in hosted]
        self.channel = transport.channel(self._slices, [len(each) for each in blocks], device)
        self.local = Accumulator(parameters, offsets, blocks[transport.rank], self.channel.rows)
        self._merges = partition.merges([block for each in blocks for block in each])

        def view(part: torch.Tensor, segment: layout.Segment) -> torch.Tensor:
            start = self._slices[transport.rank].start
            dtype = parameters[segment.pieces[0].parameter].dtype.to_real()
            return part[segment.start - start : segment.stop - start].view(dtype)

        mine = owned[transport.rank]
        self._terms = [[view(part, each) for part in self.channel.inbox] for each in mine]
        self._sums = [view(self.channel.results[transport.rank], each) for each in mine]
        self._squares: list[torch.Tensor] = []
        self.results = [
            [self._result(rank, piece) for piece in pieces]
            for rank, pieces in enumerate(self.pieces)
        ]

    def _result(self, rank: int, piece: layout.Piece) -> torch.Tensor:
        dtype = self.parameters[piece.parameter].dtype
        return flat.piece_view(self.channel.results[rank], self._slices[rank].start, piece, dtype)

    def note(self) -> list[Any]:
        """What the others must know once this process's lanes are done."""
        return [self.local.finish(), bool(self.local.sparse)]

    def sum(self, notes: Sequence[Sequence[Any]]) -> None:
        """Sums this process's slice, given every process's note."""
        self.unused = set(notes[0][0]).intersection(*(note[0] for note in notes[1:]))
        self.has_sparse = any(note[1] for note in notes)
        self.channel.collect()
        self._squares = []
        for terms, total in zip(self._terms, self._sums, strict=True):
            for left, right in self._merges[:-1]:
                terms[left].add_(terms[right])
            if self._merges:
                torch.add(terms[0], terms[self._merges[-1][1]], out=total)
            wide = total if total.itemsize >= 4 else total.float()
            self._squares.append(torch.dot(wide, wide))

    def norm(self) -> float:
        """Every process calls this after `sum`. It leaves out sparse gradients."""
        squares = self._squares
        if squares and squares[0].is_cuda:
            mine = torch.stack([each.double() for each in squares]).tolist()
        else:
            mine = [each.item() for each in squares]
        messages = self.transport.meet("the gradient's norm", mine)
        return math.sqrt(sum(square for message in messages for square in message.note))

    def scale(self, factor: float) -> None:
        if factor != 1.0 and self._sums:
            torch._foreach_mul_(self._sums, factor)

    def assemble(self) -> list[torch.Tensor | None]:
        """Every process calls this after `sum`, and gets new tensors with the whole gradient."""
        gradients = [
            None if index in self.unused else torch.empty_like(parameter)
            for index, parameter in enumerate(self.parameters)
        ]
        self.channel.publish()
        for pieces, results in zip(self.pieces, self.results, strict=True):
            for piece, result in zip(pieces, results, strict=True):
                if (gradient := gradients[piece.parameter]) is not None:
                    flat.memory_of(gradient)[piece.start : piece.stop].copy_(result)
        self.channel.release()
        if self.has_sparse:
            for index, sparse in self._sparse_sums().items():
                dense = gradients[index]
                gradients[index] = sparse if dense is None else dense.add_(sparse)
        return gradients

    def _sparse_sums(self) -> dict[int, torch.Tensor]:
        """Sparse gradients travel lane by lane, and every process adds them in lane order."""
        mine = [(index, gradient.coalesce()) for index, gradient in self.local.sparse]
        tensors = [part for _, each in mine for part in (each.indices(), each.values())]
        found: dict[int, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
        for message in self.transport.meet("sparse gradients", [i for i, _ in mine], tensors):
            for position, index in enumerate(message.note):
                device = self.parameters[index].device
                indices, values = found.setdefault(index, ([], []))
                indices.append(message.tensors[2 * position].to(device))
                values.append(message.tensors[2 * position + 1].to(device))
        return {
            index: torch.sparse_coo_tensor(
                torch.cat(indices, 1),
                torch.cat(values),
                self.parameters[index].shape,
                check_invariants=True,
            ).coalesce()
            for index, (indices, values) in found.items()
        }


def norm_of(gradients: Sequence[torch.Tensor | None]) -> float:
    """The norm of assembled gradients."""
    dense = [each.values() if each.is_sparse else each for each in gradients if each is not None]
    wide = [each if each.itemsize >= 4 else each.float() for each in dense]
    if not wide:
        return 0.0
    return math.hypot(*torch.stack([each.double() for each in torch._foreach_norm(wide)]).tolist())
