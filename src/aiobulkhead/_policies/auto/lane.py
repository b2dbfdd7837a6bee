"""The limit of a whole bulkhead or of one kind of call: latency's, under the errors' ceilings."""

from __future__ import annotations

import math

from ..._types import Outcome
from ..protocol import Decision
from .ceiling import Ceiling
from .demand import Demand
from .law import LatencyLaw
from .timing import Sample

# An overload that took this many call times is a timeout, which only the latency law judges.
# Fewer overlooks refusals that come late; more cuts the limit for calls that hang at any load.
TIMEOUT = 3

UNREACHABLE = "no connection can be made"
OVERLOADED = "the dependency reports overload, as with a 429, a 503 or a timeout"
FAILING = "calls are failing"
SUCCEEDING = "calls succeed: giving slots back"


class Lane:
    """Give it each call that ends with `add`, and let it `look` a few times in each call time."""

    __slots__ = ("_ceilings", "_ended", "_held_by", "_overload_rate", "law")

    def __init__(self, tolerance: float, overload_rate: float, limit: int) -> None:
        self.law, self._overload_rate = LatencyLaw(tolerance, limit), overload_rate
        self._ceilings: dict[bool, Ceiling] = {}  # by whether its errors speak of load
        self._ended: list[Sample] = []  # since the last look
        self._held_by: Ceiling | LatencyLaw = self.law  # what set the last limit

    @property
    def limit(self) -> int:
        return int(self._lowest().limit)

    @property
    def state(self) -> str:
        return self.law.name if self._lowest() is self.law else "pushed back"

    @property
    def limiting(self) -> bool:
        return self.law.limiting or self.capped

    @property
    def capped(self) -> bool:
        """Whether errors have set a ceiling."""
        return any(ceiling.limit < math.inf for ceiling in self._ceilings.values())

    @property
    def watches_errors(self) -> bool:
        return bool(self._ceilings)

    @property
    def wants_fewer(self) -> bool:
        overloads = self._ceilings.get(True)
        return overloads is not None and overloads.wants_fewer

    def add(self, call: Sample, demand: Demand, judge_error: bool = True) -> None:
        """Take in a call that has ended. Unless `judge_error`, its error is another lane's."""
        if call.outcome is Outcome.SUCCESS:
            self._ended.append(call)
            for ceiling in self._ceilings.values():
                ceiling.succeeded(call)
            return
        call_times = call.held / (self.law.call_time or math.inf)
        overload = call.outcome is Outcome.OVERLOAD
        if overload and call_times > 1:  # it was answered no sooner than a success would have been
            self._ended.append(call)
        if judge_error and not (overload and call_times > TIMEOUT):
            of_load = overload or call.unreachable
            if call.unreachable:  # the calls that a crash broke off are part of this outage
                self._ceilings.pop(False, None)
            if of_load not in self._ceilings:
                self._ceilings[of_load] = Ceiling(self._overload_rate, of_load)
            why = UNREACHABLE if call.unreachable else OVERLOADED if overload else FAILING
            strained = of_load and self.law.is_strained(demand)
            self._ceilings[of_load].failed(call, why, demand, self.law.limit, strained)

    def tick(self, demand: Demand) -> None:
        """What cannot wait for the next look."""
        self.law.tick(demand)
        for of_load, ceiling in list(self._ceilings.items()):
            ceiling.tick(demand)
            if ceiling.idle:
                del self._ceilings[of_load]

    def look(self, demand: Demand, running: list[Sample]) -> int:
        """Returns the number of ended calls that it has read."""
        ended, self._ended = self._ended, []
        demand.capped = self._lowest() is not self.law
        self.law.look(demand, ended, running)
        return len(ended)

    def forget_errors(self) -> None:
        for ceiling in self._ceilings.values():
            ceiling.lift("only one kind of call is failing")

    def override(self, demand: Demand) -> None:
        """Go on from a limit that an operator has set."""
        self._ceilings.clear()
        self.law.override(demand)

    def decide(self, in_force: int) -> Decision | None:
        """A cut is explained by what now holds the limit down, and a rise by what did before."""
        before, self._held_by = self._held_by, self._lowest()
        if (limit := int(self._held_by.limit)) == in_force:
            return None
        cause = self._held_by if limit < in_force else before
        gives_back = limit > in_force and cause is not self.law and cause.limit < math.inf
        return Decision(limit, SUCCEEDING if gives_back else cause.reason, cause.routine)

    def _lowest(self) -> Ceiling | LatencyLaw:
        lowest: Ceiling | LatencyLaw = self.law
        for ceiling in self._ceilings.values():
            if ceiling.limit < lowest.limit:
                lowest = ceiling
        return lowest
