"""Sparse gradients travel lane by lane, and every process adds them in lane order."""

from collections.abc import Sequence

import torch

from samestep.comm import Communicator


def sums(
    transport: Communicator,
    parameters: Sequence[torch.Tensor],
    hosted: Sequence[tuple[int, torch.Tensor]],
) -> dict[int, torch.Tensor]:
    """Every process calls this with its lanes' gradients, each with its parameter's position."""
    mine = [(index, gradient.coalesce()) for index, gradient in hosted]
    tensors = [part for _, each in mine for part in (each.indices(), each.values())]
    found: dict[int, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}
    for message in transport.all_gather("sparse gradients", [index for index, _ in mine], tensors):
        for position, index in enumerate(message.payload):
            device = parameters[index].device
            indices, values = found.setdefault(index, ([], []))
            indices.append(message.tensors[2 * position].to(device))
            values.append(message.tensors[2 * position + 1].to(device))
    return {
        index: torch.sparse_coo_tensor(
            torch.cat(indices, 1), torch.cat(values), parameters[index].shape, check_invariants=True
        ).coalesce()
        for index, (indices, values) in found.items()
    }
