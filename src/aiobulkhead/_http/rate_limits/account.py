"""The quotas of one API key and model on one host, and the routes that spend each."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from ..._policies.pacing import Pacer
from .bucket import Bucket
from .budget import Budget
from .headers import Reading, Scope
from .request import Request
from .window import Window

K = TypeVar("K")
V = TypeVar("V")

MOST_BUDGETS, MOST_ROUTES = 64, 256
_SECTION = re.compile(r"(?:/api|/v\d+)*(/[^/]*)")
_ANY_ROUTE = ""


class Answer(NamedTuple):
    status: int
    overload: bool
    readings: Sequence[Reading]
    asked: float | None  # seconds of Retry-After


class Account:
    def __init__(self, owner: str) -> None:
        self._owner = owner  # ends each label
        self._budgets: dict[tuple[str, float], Budget] = {}
        self._by_route: dict[str, list[Budget]] = {}  # and by section, and for any route
        self._in_flight: dict[Request, tuple[str, list[Budget]]] = {}
        self._pacer = Pacer()

    def wait(self, route: str, request: Request, now: float) -> tuple[float, str]:
        """Seconds until `request` may go, and the label of what holds it longest."""
        waits = [(budget.wait(request, now), budget.label) for budget in self._budgets_of(route)]
        return max([*waits, (self._pacer.wait(now), f"pace{self._owner}")])

    def least_wait(self, route: str, request: Request, now: float) -> float:
        budgets = self._budgets_of(route)
        waits = (wait for b in budgets if (wait := b.wait(request, now)) and b.is_certain(now))
        return max([*waits, self._pacer.wait(now)])

    def sent(self, route: str, request: Request, now: float) -> None:
        request.sent = now
        budgets = list(self._budgets_of(route))
        self._in_flight[request] = route, budgets
        self._pacer.sent(now)
        for budget in budgets:
            budget.spend(request)

    def unsent(self, request: Request) -> None:
        for budget in self._in_flight.get(request, ("", []))[1]:
            budget.refund(request)

    def ended(self, request: Request, now: float) -> None:
        request.answered, request.ended = True, now
        self._in_flight.pop(request, None)

    def answered(self, request: Request, answer: Answer, now: float) -> bool:
        """Whether the response is a refusal that a quota explains."""
        if request not in self._in_flight:
            return False
        request.answered = True
        route, presumed = self._in_flight[request]
        status, overload, readings, asked = answer
        refused = request.refused = status == 429 or (overload and status in (403, 503))
        stated = [(self._budget_for(each, request, asked), each) for each in readings]
        if stated:
            self._map(route, [budget for budget, _ in stated], readings[0].scope)
        elif status < 300 and presumed:
            # Some servers state a quota only when they refuse, so one's own route keeps it a while.
            known = [b for b in self._by_route.get(route, ()) if not b.is_stale(now)]
            remember(self._by_route, route, known, MOST_ROUTES)
        for budget, reading in stated:
            budget.read(reading, request, now)
        for budget in presumed:
            if refused or budget not in self._budgets_of(route):
                budget.refund(request)
            elif all(budget is not each for each, _ in stated):
                budget.passed(request)
        if not (refused or overload):
            self._pacer.accepted(request.sent, now)
        return refused and overload and self._explain(request, stated, asked, now)

    def _explain(
        self,
        request: Request,
        stated: list[tuple[Budget, Reading]],
        asked: float | None,
        now: float,
    ) -> bool:
        if not stated:
            paced = self._pacer.gap > 0
            self._pacer.refused(request.sent, asked, now)
            return paced
        if spent := [(b, reading) for b, reading in stated if b.explains(reading, request)]:
            for budget, reading in spent:
                budget.close(reading, request, asked, now)
            return True
        for budget, reading in stated:
            if asked and reading.no_bursts and isinstance(budget, Bucket):
                budget.smooth(now)
        return False

    def _budgets_of(self, route: str) -> list[Budget]:
        if (budgets := self._by_route.get(route)) is not None:
            return budgets
        return self._by_route.get(_section(route)) or self._by_route.get(_ANY_ROUTE, [])

    def _budget_for(self, reading: Reading, request: Request, asked: float | None) -> Budget:
        # Endpoints that state different limits under one name have a quota each.
        key = reading.name, 0 if math.isnan(reading.limit) else reading.limit
        budget, label = self._budgets.get(key), f"{reading.name}{self._owner}"
        # A bucket would have room for a small request long before it is full.
        small = reading.remaining < request.weight(reading.unit) < reading.limit / 4
        if not reading.steady or (small and asked and 1 < reading.reset <= asked):
            budget = budget if isinstance(budget, Window) else Window(label, reading)
        return remember(self._budgets, key, budget or Bucket(label, reading), MOST_BUDGETS)

    def _map(self, route: str, budgets: list[Budget], scope: Scope) -> None:
        if self._by_route.get(route) == budgets:
            return
        places = [route, _section(route), _ANY_ROUTE]
        for place in places[: {Scope.ROUTE: 1, Scope.SECTION: 2, Scope.HOST: 3}[scope]]:
            remember(self._by_route, place, budgets, MOST_ROUTES)
        for request, (its_route, paid) in self._in_flight.items():  # sent before this was known
            for budget in self._budgets_of(its_route):
                if budget not in paid:
                    paid.append(budget)
                    budget.adopt(request)


def remember(recent: dict[K, V], key: K, value: V, most: int) -> V:
    """Store `value` as the newest entry, and drop the oldest beyond `most`."""
    recent.pop(key, None)
    recent[key] = value
    if len(recent) > most:
        del recent[next(iter(recent))]
    return value


def _section(route: str) -> str:
    """`/search` for `GET /api/v3/search/issues`."""
    found = _SECTION.match(route.partition(" ")[2])
    return found[1] if found else "/"
