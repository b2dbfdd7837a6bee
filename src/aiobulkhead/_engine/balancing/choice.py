"""Which of a call's options can take it, and which of those is best.

The method is the *power of two choices*: of two at random, the one with the lower expected latency,
which is its average latency times one more than its calls in flight. The randomness keeps many
clients from rushing to the same one.
"""

import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..._types import Reason
from ..obstacles import Obstacle
from ..semaphore import Semaphore
from .averages import slowness
from .health import SETTLE_SECONDS, TrackRecord
from .options import Option

# One whose expected latency is this many times the best is left out of the draw, or two bad ones
# would often be drawn together. With less, all clients go to the same few.
OUTLIER = 4

dice = random.Random()  # its own, since a program may seed the shared one alike in every process


class Prospect(NamedTuple):
    """An option at one moment."""

    option: Option
    obstacle: Obstacle | None  # None if it can take the call
    is_avoided: bool  # it is down or closed, and another is not

    @property
    def wants_slots(self) -> bool:
        """Whether a higher limit might let it take the call."""
        return self.obstacle is not None and self.obstacle.wants_slots and not self.is_unwell

    @property
    def is_unwell(self) -> bool:
        """Whether its own track record is the obstacle."""
        return self.obstacle is not None and self.obstacle.constraint is self.option.record


def survey(
    options: Sequence[Option], now: float, kept: Mapping[Semaphore, Obstacle] | None = None
) -> list[Prospect]:
    """`kept` has the bulkheads that an earlier waiter is waiting for, each with its obstacle."""
    slowest = max(option.record.averages.slowest for option in options)
    any_is_proven = any(option.record.averages.knows_latency for option in options)
    for option in options:
        option.record.review(slowest, any_is_proven, now)
    # If all are down, none is avoided. Calls then fail as they would with one endpoint, and do not
    # queue for probes. Envoy calls this panic mode.
    any_is_up = any(option.is_up for option in options)
    prospects = []
    for option in options:
        is_avoided = any_is_up and not option.is_up
        obstacle = kept.get(option.slots) if kept else None
        obstacle = obstacle or _obstacle(option, is_avoided, now)
        prospects.append(Prospect(option, obstacle, is_avoided))
    return prospects


def choose(prospects: Sequence[Prospect], now: float) -> Prospect | None:
    """The best of those that can take the call, if any can."""
    if free := [each for each in prospects if each.obstacle is None]:
        untested = [each for each in free if each.option.record.needs_a_call(now)]
        return better_of_two(untested or _preferred(free))
    unenforced = [each for each in prospects if each.option.admission.dry_run is not None]
    return better_of_two(_preferred(unenforced)) if unenforced else None


def choose_regardless(prospects: Sequence[Prospect], now: float) -> Prospect:
    """For a call that goes whether or not there is room."""
    return choose(prospects, now) or better_of_two(_preferred(prospects))


def better_of_two(prospects: Sequence[Prospect]) -> Prospect:
    if len(prospects) > 2:
        best = prospects[0].option.record
        for each in prospects:
            best = each.option.record if is_better(each.option.record, best) else best
        prospects = [each for each in prospects if _ratio(each.option.record, best) < OUTLIER]
    if len(prospects) == 1:
        return prospects[0]
    one, other = dice.sample(prospects, 2)
    return other if is_better(other.option.record, one.option.record) else one


def is_better(one: TrackRecord, other: TrackRecord) -> bool:
    return _ratio(one, other) < 1


def _ratio(one: TrackRecord, other: TrackRecord) -> float:
    """The latency that a call can expect at one, over that at the other. Errors count as slow."""
    return slowness(one.averages, other.averages) * (one.load + 1) / (other.load + 1)


def _preferred(prospects: Sequence[Prospect]) -> Sequence[Prospect]:
    return [each for each in prospects if not each.is_avoided] or prospects


def _obstacle(option: Option, is_avoided: bool, now: float) -> Obstacle | None:
    record = option.record
    if not record.is_down:
        if record.is_warming_up:
            return Obstacle(Reason.FULL, SETTLE_SECONDS, record)
    elif is_avoided and (wait := record.urgent_probe_wait(now)):
        return Obstacle(Reason.PAUSED, wait, record)
    # When all are down, their calls are not probes, and only the limit holds them back.
    past_limit = record.may_pass_limit() and (is_avoided or not record.is_down)
    return option.slots.obstacle(option.trial, now, past_limit)
