"""All that a framework with its own loop and checkpoints needs.

It gives each DataLoader to `Front.feed`, and each batch of that to `Front.train` or `Front.score`.
Its checkpoints take `Front.state_dict()` along.
"""

from samestep.base.targets import Averaged, averaging
from samestep.comm.placement import detect as detect_placement
from samestep.comm.placement import least_processes
from samestep.engine.body import declare
from samestep.engine.losses import with_targets
from samestep.engine.passes import Gradients
from samestep.engine.step import add_to_grad
from samestep.integrations.front.driver import Front
from samestep.integrations.front.feeds import Feed
from samestep.integrations.front.lazy import LazyBatch
from samestep.integrations.front.restarts import restarts
from samestep.integrations.front.script import Script, by_class
from samestep.lanes import readers
from samestep.lanes.collectives import all_gather
from samestep.lanes.lane import current, lane
from samestep.lanes.process_group import View, view
from samestep.lanes.world import (
    as_processes,
    lanes_as_ranks,
    lanes_as_world,
    refusing_to_combine,
    show,
)
from samestep.parallel.kernels import is_elementwise, is_muon
from samestep.parallel.sharded.model import gathered, outline
from samestep.parallel.sharded.shards import Shard, shard_of, shards_of
from samestep.parallel.sharded.updates import on_their_owners, shards_in
from samestep.state.draws import LARGEST_CHOSEN_SEED
from samestep.state.framework import Framework
from samestep.state.meters import apart, is_meter, value_of

__all__ = [  # noqa: RUF022  (by topic)
    "Front", "Feed", "LazyBatch", "LARGEST_CHOSEN_SEED",
    # The script's own state.
    "Script", "Framework", "by_class",
    # Under --min-processes.
    "least_processes", "restarts",
    # Which process or lane this is.
    "detect_placement", "current", "lane", "View", "view", "lanes_as_ranks",
    "lanes_as_world", "as_processes", "show", "readers", "refusing_to_combine", "all_gather",
    # Losses, metrics and gradients.
    "declare", "averaging", "Averaged", "with_targets", "is_meter", "Gradients", "add_to_grad",
    "apart", "value_of",
    # Only for a front that shards.
    "Shard", "shard_of", "shards_of", "shards_in", "on_their_owners", "gathered", "outline",
    "is_elementwise", "is_muon",
]  # fmt: skip
