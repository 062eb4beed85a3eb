"""Matches the lanes' calls to collectives, across all processes.

In a *round*, every process says what each of its lanes waits for, and each collective whose members
are all there is carried out. A process whose lanes are done keeps coming to the rounds with its
outcome. So a model without collectives needs one round, which the step needs anyway, and lanes
that wait for each other in vain are found at once.

A process may also come to a round with *wants*: sharded weights to gather, or gradients to sum. All
processes then serve those, and the lanes' collectives wait for a later round.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from samestep.base import sites
from samestep.base.errors import SamestepError, numbered
from samestep.comm.communicator import Communicator
from samestep.comm.wire import Message, Repeated
from samestep.lanes.lane import LaneRequest, Running

_SAME_CALLS = (
    "Every lane of a group must make the same calls in the same order. Under an autograd.grad in "
    "fn, or in a checkpoint without use_reentrant=False, every lane must also use the result."
)
# The calls that pass a tensor from one lane to another. A request's `detail` is then its address.
SEND, RECEIVE = "send", "recv"
# By rank, the processes' payloads and their tensors.
Gathered = tuple[Sequence[Any], Sequence[Sequence[torch.Tensor]]]


class _Round(NamedTuple):
    """A process's lanes' requests, less their tensors; or its outcome, once they are done."""

    requests: Sequence[Sequence[Any]]
    outcome: Any = None
    wants: Any = None


class Rounds:
    def __init__(
        self,
        comm: Communicator,
        operation: str,
        filled: int,
        serve_wants: Callable[[Sequence[Any]], None],
    ) -> None:
        self._comm, self._serve_wants = comm, serve_wants
        self._operation = operation
        self._filled = filled
        self._mail: dict[tuple[Any, ...], torch.Tensor] = {}

    def ask(self, wants: Any) -> None:
        self._has_wants(self._comm.all_gather(self._operation, _Round((), None, wants)))

    def _has_wants(self, messages: list[Message]) -> bool:
        wants = [_Round(*each.payload).wants for each in messages]
        if any(wants):
            self._serve_wants(wants)
        return any(wants)

    def serve(self, waiting: list[Running]) -> list[Running]:
        """One round. It returns the lanes that now have their result."""
        mine = sorted(each.request for each in waiting if each.request)
        payload = Repeated(_Round(tuple([request[:-1] for request in mine])))
        messages = self._comm.all_gather(
            self._operation, payload, [request.tensor for request in mine]
        )
        if self._has_wants(messages):
            return []
        here = {each.lane.index: each for each in waiting}
        served = []
        for requests in self._complete(messages, waiting):
            positions = [i for i, request in enumerate(requests) if request.lane in here]
            lanes = [here[requests[position].lane] for position in positions]
            if lanes:
                assert lanes[0].combine is not None
                results = lanes[0].combine(requests, positions)
                for running, result in zip(lanes, results, strict=True):
                    running.request, running.result = None, result
                served += lanes
        return served

    def finish(self, outcome: Any, tensors: Sequence[torch.Tensor]) -> Gathered:
        """Every process calls this when its lanes are done, and gets every process's outcome."""
        while True:
            messages = self._comm.all_gather(self._operation, _Round((), outcome), tensors)
            _, rounds, sent = zip(*messages, strict=True)
            requests, outcomes, wants = zip(*rounds, strict=True)
            if any(wants):
                self._serve_wants(wants)
            elif any(requests):
                self._complete(messages, [])
            else:
                return outcomes, sent

    def _complete(self, messages: list[Message], waiting: list[Running]) -> list[list[LaneRequest]]:
        """The requests of each collective whose members are all there. All processes agree."""
        groups: dict[tuple[int, ...], list[LaneRequest]] = {}
        for message in messages:
            for fields, tensor in zip(
                _Round(*message.payload).requests, message.tensors, strict=False
            ):
                request = LaneRequest._make([*fields, tensor])
                groups.setdefault(tuple(request.members), []).append(request)
        for requests in groups.values():
            requests.sort(key=lambda request: request.lane)
        whole = [each for members, each in groups.items() if len(each) == len(members)]
        complete = [each for each in whole if each[0].call != RECEIVE]
        for first, *_ in complete:
            if first.call == SEND:
                self._mail[tuple(first.detail)] = first.tensor.clone()
        for first, *_ in whole:
            if first.call == RECEIVE and tuple(first.detail) in self._mail:
                complete.append([first._replace(tensor=self._mail.pop(tuple(first.detail)))])
        for requests in groups.values():
            if fix := _disagreement(requests):
                self._fail(fix, groups, waiting)
        if not complete:
            fix = (
                "The lanes wait for each other in different collectives, or for one that has "
                f"returned. {_SAME_CALLS}"
            )
            self._fail(fix, groups, waiting)
        return complete

    def _fail(
        self, fix: str, groups: dict[tuple[int, ...], list[LaneRequest]], waiting: list[Running]
    ) -> NoReturn:
        mine = [
            [each.lane.index, each.site and f", at {sites.describe(each.site)}"] for each in waiting
        ]
        lines = dict(pair for each in self._comm.payloads(self._operation, mine) for pair in each)
        calls = dict.fromkeys(range(self._filled), "has returned")
        for members, requests in groups.items():
            over = "" if len(members) == self._filled else f" over {numbered('lane', members)}"
            for request in requests:
                tensor = f"{list(request.tensor.shape)} {str(request.tensor.dtype)[6:]}"
                calls[request.lane] = f"{request.call} of {tensor}{over}{lines[request.lane] or ''}"
        lanes_by_call: dict[str, list[int]] = {}
        for lane, call in calls.items():
            lanes_by_call.setdefault(call, []).append(lane)
        table = "".join(f"\n  {numbered('lane', v)}: {call}" for call, v in lanes_by_call.items())
        raise SamestepError(f"The lanes' collectives don't match:{table}\n{fix}")


def _disagreement(requests: list[LaneRequest]) -> str | None:
    """The fix, if these requests for one group can't be one collective."""
    first = requests[0]
    for other in requests[1:]:
        if other.call != first.call:
            return _SAME_CALLS
        if other.tensor.dtype != first.tensor.dtype:
            return "Convert the tensors to one dtype."
        ours, theirs = first.tensor.shape, other.tensor.shape
        if ours == theirs:
            continue
        if ours[1:] != theirs[1:] or len(ours) != len(theirs):
            return "The shapes must be equal, apart from dimension 0 in all_gather and all_to_all."
        if first.detail is None:
            return (
                "This collective needs equal shapes. If dimension 0 counts samples, use a "
                "batch_size that is a multiple of lanes, and drop_last=True for the last batch."
            )
    return None
