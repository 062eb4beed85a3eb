"""The steps of each collective, on bytes in host memory.

A reduction is cut into parts, each of which has an owner. On every host one member, the part's
helper, joins the host's terms into whole subtrees, and only those cross the network. The owner
finishes the tree. Results go back the same way: once to each host, and there once into shared
memory. Who owns or helps changes no bit.
"""

from collections.abc import Iterable, Sequence
from functools import partial

from samestep.base.errors import SamestepError
from samestep.base.partition import TreeSum, blocks, share
from samestep.comm.post import Bytes
from samestep.ranks.arithmetic import Reduction
from samestep.ranks.calls import RankCall, Steps

# Smaller parts would cost more in letters than they save in work.
_PART_BYTES = 1 << 18
# Cuts fall where a kernel's vector loop would also end, so an element's arithmetic is the same.
_CUT_BYTES = 1 << 13


def _helper(host: range, owner: int, index: int) -> int:
    return owner if owner in host else host[index % len(host)]


def _step(call: RankCall, index: int, first: int | None = None) -> int:
    """That of part `index`'s block which starts at the position `first`, or else of its result."""
    size = len(call.channel.members)
    return index * (size + 1) + (size if first is None else first)


def _own_host(call: RankCall) -> range:
    return next(each for each in call.channel.hosts if call.channel.position in each)


def reduce(
    call: RankCall, parts: Sequence[Bytes], owners: Sequence[int], how: Reduction, in_place: bool
) -> Steps[dict[int, Bytes]]:
    """By index, the results of the parts that this member owns; `in_place`, they are the parts."""
    _, members, me, hosts = call.channel
    here, trees = _own_host(call), {}
    helpers = [_helper(here, owner, index) for index, owner in enumerate(owners)]
    for index, helper in enumerate(helpers):
        if helper != me:
            call.send([helper], _step(call, index, me), parts[index])
    for index in (index for index, helper in enumerate(helpers) if helper == me):
        tree = trees[index] = TreeSum(len(members), partial(_join, how, parts[index], in_place))
        for member in here:
            term = parts[index] if member == me else (yield member, _step(call, index, member))
            tree.add(range(member, member + 1), term)
        if owners[index] != me:
            for block, term in trees.pop(index).sums().items():
                call.send([owners[index]], _step(call, index, block.start), term)
    results = {}
    for index, tree in trees.items():
        for host in (each for each in hosts if each != here):
            for block in blocks(host, len(members)):
                tree.add(block, (yield _helper(host, me, index), _step(call, index, block.start)))
        [total] = tree.sums().values()
        results[index] = total.copy() if total is parts[index] and not in_place else total
        how.finish(results[index], len(members))
    return results


def _join(how: Reduction, own: Bytes, in_place: bool, left: Bytes, right: Bytes) -> Bytes:
    """A letter's data may be written, and this member's own part only `in_place`."""
    other = right if left is own else left
    return how.join(left, right, own if in_place and (left is own or right is own) else other)


def spread(call: RankCall, parts: Sequence[Bytes], owners: Sequence[int]) -> Steps[list[Bytes]]:
    """Every part as its owner has it. The others' entries of `parts` aren't read."""
    _, _, me, hosts = call.channel
    here, found = _own_host(call), {}
    neighbours = [each for each in here if each != me]
    for index in (index for index, owner in enumerate(owners) if owner == me):
        helpers = [_helper(host, me, index) for host in hosts if host != here]
        call.send([*helpers, *neighbours], _step(call, index), parts[index])
        found[index] = parts[index]
    for index, owner in enumerate(owners):
        if owner != me and _helper(here, owner, index) == me:
            found[index] = yield owner, _step(call, index)
            call.send(neighbours, _step(call, index), found[index])
    for index, owner in enumerate(owners):
        if index not in found:
            found[index] = yield _helper(here, owner, index), _step(call, index)
    return [found[index] for index in range(len(owners))]


def share_in_place(call: RankCall, parts: Sequence[Bytes], owners: Sequence[int]) -> Steps[None]:
    for part, data in zip(parts, (yield from spread(call, parts, owners)), strict=True):
        if data is not part:
            part[:] = data


def all_reduce(call: RankCall, data: Bytes, how: Reduction) -> Steps[None]:
    _, members, me, _ = call.channel
    if len(members) == 2 and len(data) < 2 * _PART_BYTES:
        # Both do all the work, which saves the way back.
        call.send([1 - me], 0, data.copy())
        theirs = yield 1 - me, 0
        how.join(*((theirs, data) if me else (data, theirs)), data)
        how.finish(data, 2, is_copy=me > 0)
        return
    count = max(1, min(len(members), len(data) // _PART_BYTES))
    cuts = [share(-(-len(data) // _CUT_BYTES), count, index) for index in range(count)]
    parts = [data[cut.start * _CUT_BYTES : cut.stop * _CUT_BYTES] for cut in cuts]
    owners = [index * len(members) // count for index in range(count)]
    yield from reduce(call, parts, owners, how, in_place=True)
    yield from share_in_place(call, parts, owners)


def exchange(call: RankCall, sent: dict[int, Bytes], received: dict[int, Bytes]) -> Steps[None]:
    """Both are by position. It serves gather, scatter, all-to-all, send and receive."""
    _, members, me, _ = call.channel
    if _overlap(sent.values(), received.values()):  # a letter may leave after another has come
        sent = {member: data.copy() for member, data in sent.items()}
    for member, data in sent.items():
        if member != me:
            call.send([member], me, data)
    for member, target in received.items():
        data = sent[me] if member == me else (yield member, member)
        if len(data) != len(target):
            raise SamestepError(
                f"In {call.name}, rank {members[member]} sends {len(data)} bytes to rank "
                f"{members[me]}, which expects {len(target)}. The sizes of the parts must agree."
            )
        target[:] = data


def _overlap(sources: Iterable[Bytes], targets: Iterable[Bytes]) -> bool:
    spans = sorted(
        (each.ctypes.data, len(each), side)
        for side, parts in enumerate((sources, targets))
        for each in parts
        if len(each)
    )
    ends = [0, 0]
    for start, size, side in spans:
        if start < ends[1 - side]:
            return True
        ends[side] = max(ends[side], start + size)
    return False
