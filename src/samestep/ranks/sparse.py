"""The sum of sparse tensors, which DDP makes of a sparse embedding's gradient."""

import numpy as np
import torch

from samestep.base.errors import SamestepError
from samestep.base.partition import TreeSum
from samestep.ranks import collectives
from samestep.ranks.arithmetic import Reduction
from samestep.ranks.calls import RankCall, Steps
from samestep.ranks.operands import Operands


def checked(tensor: torch.Tensor, how: Reduction) -> torch.Tensor:
    if how.kind != "sum":
        raise SamestepError("A sparse all_reduce takes only ReduceOp.SUM. Use to_dense().")
    return tensor


def all_reduce(
    tensor: torch.Tensor, how: Reduction, call: RankCall, operands: Operands
) -> Steps[None]:
    """Every member gets all terms, and sums them."""
    _, members, me, _ = call.channel
    with operands.beside_the_script(tensor.device):
        own = tensor.detach().cpu().coalesce()
    data = np.concatenate([operands.read(own.indices()), operands.read(own.values())])
    everyone = range(len(members))
    dimensions, row = own.sparse_dim(), own.shape[own.sparse_dim() :]
    tree = TreeSum[torch.Tensor](len(members), lambda left, right: (left + right).coalesce())
    terms = yield from collectives.spread(call, [data] * len(members), everyone)
    for member, term in enumerate(terms):
        count = len(term) // (8 * dimensions + row.numel() * own.itemsize)
        indices = torch.empty(dimensions, count, dtype=torch.int64, device="cpu")
        values = torch.empty(count, *row, dtype=own.dtype, device="cpu")
        operands.write(indices)[:], operands.write(values)[:] = np.split(term, [indices.nbytes])
        part = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=False)
        tree.add(range(member, member + 1), part)
    [total] = tree.sums().values()
    total = total.coalesce()
    how.finish(operands.write(total.values()), len(members), is_copy=me > 0)
    with operands.beside_the_script(tensor.device):
        tensor.copy_(total)
