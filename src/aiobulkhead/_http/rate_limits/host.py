"""All that is known of one host's quotas: what holds a request, and what each reply teaches."""

import math
from collections import OrderedDict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakValueDictionary

from ..._engine.constraint import Constraint
from ..._outcomes.quota_headers import Reading
from ..._outcomes.waits import LONGEST_PAUSE
from ..._policies.pacing import Backoff
from ..routes import Routes
from .account import Account, remember
from .budget import Budget
from .hold import Hold
from .request import Request
from .scope import (
    ACCOUNT_DEPTH,
    ROUTE_DEPTH,
    SERVED_UNREFUSED,
    UNSTATED,
    Kind,
    Path,
    Scope,
    ScopeGroup,
)
from .server_clock import ServerClock
from .sharing import budget_to_join, parts_from, throttle_to_join
from .sighting import Sighting
from .throttle import RATE_LIMIT_PAUSE, Refusal, ScopePause, Throttle

ROUTE_WORDS = 1000  # that are remembered for one host, to tell its routes from its ids
# Refusals of one scope, each between successes of others, after which its limit is its own. With
# fewer, scopes that do share a limit are parted by chance.
LONE_REFUSALS = 6
# A refusal belongs to its scope, and not to the host's load, if among this many recent requests
# no more than a few scopes were refused, and the others sent a fair part. With a smaller part, a
# rare route that happens to get through would hide a cap on concurrency from the policy.
RECENT_REQUESTS, FEW_SCOPES, FAIR_PART = 128, 3, 0.1
NOT_MODIFIED = 304  # a status that many APIs do not count


class Answer(NamedTuple):
    status: int
    overload: bool
    headers: Mapping[str, str]
    readings: list[Reading]
    asked: float | None  # seconds of Retry-After


@dataclass(slots=True)
class Errand:
    """A request, with whose it is."""

    path: Path
    request: Request
    # Once it has been sent:
    account: Account = field(init=False)
    scope: Scope = field(init=False)
    # The holds that it was let past, since they were only presumed, and what spaces such requests.
    let_past: tuple[tuple[Hold, Backoff], ...] = ()


class HostQuotas(Constraint):
    """As a constraint it holds nothing back, but keeps a bulkhead with waits in its group."""

    def __init__(self, most_accounts: int) -> None:
        self.routes = Routes(ROUTE_WORDS)
        self._most_accounts = most_accounts
        self._clock = ServerClock()
        self._held_until = -math.inf
        self.forked()

    def forked(self) -> None:
        """Start afresh, since the parent's requests will never end here."""
        self._accounts: OrderedDict[Path, Account] = OrderedDict()
        self._everyone = ScopeGroup(0)
        self._keys: WeakValueDictionary[str, ScopeGroup] = WeakValueDictionary()
        self._recent: deque[tuple[Path, Request]] = deque(maxlen=RECENT_REQUESTS)
        self._sent = self._in_flight = 0
        self._has_limits = False  # until then, there is nothing to learn from a success

    def pending(self, now: float) -> bool:
        return now < self._held_until

    # What holds a request. These change nothing.

    def longest_wait(self, errand: Errand, now: float, patient: bool) -> tuple[float, Hold | None]:
        longest, holder = 0.0, None
        for hold, bound in self._holds(errand.path, now):
            if (wait := min(bound, hold.wait(errand.request, now, patient))) > longest:
                longest, holder = wait, hold
        return longest, holder

    def sure_wait(self, errand: Errand, now: float, max_wait: float) -> tuple[float, Hold | None]:
        longest, holder = 0.0, None
        for hold, bound in self._holds(errand.path, now):
            if (wait := min(bound, hold.least_wait(errand.request, now, max_wait))) > longest:
                longest, holder = wait, hold
        return longest, holder

    def extent(self, path: Path, hold: Hold) -> Path:
        account = self._accounts.get(path[:ACCOUNT_DEPTH])
        return account.extent(path, hold) if account else path

    def line_of(self, path: Path) -> Path:
        """Its route, unless it has shown a counter of its own. Needs no lock: it only looks up."""
        account = self._accounts.get(path[:ACCOUNT_DEPTH]) if len(path) > ROUTE_DEPTH else None
        return path if account and account.stands_apart(path) else path[:ROUTE_DEPTH]

    def _holds(self, path: Path, now: float) -> list[tuple[Hold, float]]:
        """Each hold on a scope, with the most seconds for which it may delay the next request."""
        if not self._has_limits or (account := self._accounts.get(path[:ACCOUNT_DEPTH])) is None:
            return []
        scope = account.find(path)
        limits, guessed_by = account.limits_of(path, scope)
        holds = [
            (limit, limit.scouts(guessed_by.depth).wait(now) if guessed_by else math.inf)
            for limit in limits.values()
        ]
        if scope and scope.pause:
            holds.append((scope.pause, math.inf))
        # While a related quota is spent, a new scope's first request shows whether it is held too.
        if scope and not scope.answers and now < account.held_until:
            holds.append((scope, math.inf))
        return holds

    # A request's life.

    def sent(self, errand: Errand, now: float) -> None:
        path, request = errand.path, errand.request
        account = errand.account = self._account(path)
        scope = errand.scope = account.enter(path)
        self._in_flight += 1
        request.sent, request.serial, request.crowd = now, self._sent, self._in_flight
        self._sent += 1
        self._recent.append((path, request))
        if not (scope.answers or scope.in_flight):
            scope.first_sent = now
        limits, guessed_by = account.limits_of(path, scope)
        paid = scope.in_flight[request] = []
        for limit in limits.values():
            if guessed_by and limit.wait(request, now, patient=False):
                scouts = limit.scouts(guessed_by.depth)
                scouts.failed(now, now)  # the next one waits longer, unless this one is served
                errand.let_past += ((limit, scouts),)
            else:
                paid.append(limit)
                limit.spend(request, now)
        if scope.pause:
            scope.pause.spend(request, now)

    def unsent(self, errand: Errand) -> None:
        for limit in errand.scope.in_flight.get(errand.request, ()):
            limit.refund(errand.request)

    def ended(self, errand: Errand, now: float) -> None:
        scope, request = errand.scope, errand.request
        if (paid := scope.in_flight.pop(request, None)) is None:
            return
        if not request.answered:
            self._mark_answered(scope, request, paid)
        request.ended, request.body = now, b""
        for limit in paid:
            limit.ended(request)
        self._in_flight = max(0, self._in_flight - 1)
        if not scope.in_flight:
            errand.account.leave(scope)

    def answered(self, errand: Errand, answer: Answer, now: float) -> bool:
        """Learn from a reply. Returns whether it is a refusal that says nothing of concurrency."""
        scope, request, account = errand.scope, errand.request, errand.account
        if request.answered or request not in scope.in_flight:
            return False
        status, overload = answer.status, answer.overload
        request.refused = status == 429 or (overload and (status != 504 or bool(answer.asked)))
        request.crowd = max(request.crowd, self._in_flight)
        self._has_limits |= bool(answer.readings) or request.refused
        explained = False
        if self._has_limits:
            explained = self._learn(errand, answer, now)
        scope.answers += bool(answer.readings) or status < 300 or request.refused
        self._mark_answered(scope, request, scope.in_flight[request])
        if self._has_limits:
            wait, _ = self.sure_wait(errand, now, math.inf)
            account.held_until = max(account.held_until, now + wait)
            self._held_until = max(self._held_until, now + wait)
        return explained

    def _mark_answered(self, scope: Scope, request: Request, paid: list[Hold]) -> None:
        request.answered = True
        scope.wake()
        for limit in paid:
            limit.answered(request)
            limit.wake()

    def _account(self, path: Path) -> Account:
        name = key, model = path[0], path[1]
        if (account := self._accounts.get(name)) is None:
            owner = "".join([model and f", model {model}", key and f", key #{key[:4]}"])
            account = Account(owner, [self._keys.setdefault(key, ScopeGroup(1)), self._everyone])
        return remember(self._accounts, name, account, self._most_accounts)

    # Learning.

    def _learn(self, errand: Errand, answer: Answer, now: float) -> bool:
        scope, request, account = errand.scope, errand.request, errand.account
        groups = account.groups(scope.path)
        known, guessed_by = account.limits_of(scope.path, scope)
        cached = self._clock.is_cached(answer.headers, request.sent, now) and not request.refused
        counted = answer.status < 400 and answer.status != NOT_MODIFIED
        stated: dict[Kind, tuple[Budget, Sighting]] = {}
        for reading in () if cached else answer.readings:
            kind = reading.name, 0 if math.isnan(reading.limit) else reading.limit
            sighting = Sighting(reading, request, scope.path, now, counted)
            stated[kind] = self._read(errand, kind, known.get(kind), groups, sighting), sighting

        limits: dict[Kind, Hold] = {kind: budget for kind, (budget, _) in stated.items()}
        for kind, limit in known.items():
            if isinstance(limit, Budget):
                # Some servers state a quota only when they refuse, so a silent reply keeps it for a
                # while. An unseen route must show for itself what it spends.
                if not (stated or guessed_by or limit.is_stale(now)):
                    limits[kind] = limit
            elif scope.refused or request.refused or not guessed_by or not errand.let_past:
                limits[kind] = limit
        if stated or (answer.status < 300 and not cached):
            self._vote_against_others(errand, limits, groups)
        scope.limits = limits
        for limit in scope.in_flight[request]:
            if isinstance(limit, Budget) and all(limit is not b for b, _ in stated.values()):
                if request.refused or limit not in limits.values():
                    limit.refund(request)
                elif answer.status < 400:
                    limit.passed(request, now)

        if not (request.refused or answer.overload):
            self._accepted(errand, groups, now)
        if not (request.refused and answer.overload):
            return False
        if spent := [(b, sighting) for b, sighting in stated.values() if b.explains(sighting)]:
            for budget, sighting in spent:
                budget.close(sighting, answer.asked)
            return True
        for budget, sighting in stated.values():
            budget.refused_with_room(sighting, answer.asked)
        asked = answer.asked and min(answer.asked, LONGEST_PAUSE)
        return self._refused(errand, groups, Refusal(scope.path, now, asked))

    def _read(
        self,
        errand: Errand,
        kind: Kind,
        known: Hold | None,
        groups: list[ScopeGroup],
        sighting: Sighting,
    ) -> Budget:
        """Find the budget that a reading is of, and give it the reading."""
        scope, now = errand.scope, sighting.answered
        budget = known if isinstance(known, Budget) else None
        parted_at = parts_from(budget, sighting) if budget else None
        if budget and parted_at is not None:
            if sighting.counted:
                budget.doubt()
            budget.scopes -= 1
            budget = None
        if budget is None:
            budget = Budget(f"{sighting.reading.name}{errand.account.owner}", sighting)
        for group in groups:
            other = group.latest.get(kind) if group.is_of_ids and parted_at is None else None
            if isinstance(other, Budget) and other is not budget:
                parted_at = parts_from(other, sighting)
        if budget is not scope.limits.get(kind):
            budget.scopes += budget is known
            self._move(scope, kind, budget, now)
        if shared := budget_to_join(scope, kind, budget, groups, sighting):
            if budget.scopes > 1:  # whatever shared the one counter shares the other
                for member in errand.account.merge(kind, budget, shared):
                    self._move(member, kind, shared, now)
            shared.scopes += budget.scopes
            if budget.sightings:  # each has taken the other's requests for a peer's
                shared.refill.forget_peers()
            budget = shared
            scope.separate.pop(kind, None)
            self._move(scope, kind, budget, now)
        elif parted_at is not None:
            scope.separate[kind] = now
        budget.read(sighting)
        self._vote(errand, kind, budget, groups, parted_at, now)
        return budget

    def _move(self, scope: Scope, kind: Kind, limit: Hold, now: float) -> None:
        """From now on the scope spends `limit`, and so do its requests in flight."""
        old = scope.limits.get(kind)
        scope.limits = {**scope.limits, kind: limit}
        for request, paid in scope.in_flight.items():
            if old in paid and old is not limit:
                paid.remove(old)
                old.refund(request)
                if not request.answered:
                    old.answered(request)
            if limit not in paid and not request.answered:
                paid.append(limit)
                limit.adopt(request, now)
        if old:
            old.wake()

    def _vote(
        self,
        errand: Errand,
        kind: Kind,
        limit: Hold,
        groups: list[ScopeGroup],
        parted_at: int | None,
        now: float,
    ) -> None:
        account = errand.account
        widened = [group.vote(errand.path, kind, limit, parted_at) for group in groups]
        if not any(widened):
            return
        for scope in account.busy_scopes():  # their requests were sent before this was known
            if account.limits_of(scope.path, scope)[0].get(kind) is limit:
                for request, paid in scope.in_flight.items():
                    if limit not in paid and not request.answered:
                        paid.append(limit)
                        limit.adopt(request, now)

    def _vote_against_others(
        self, errand: Errand, limits: dict[Kind, Hold], groups: list[ScopeGroup]
    ) -> None:
        """A scope's first reply counts against each presumed quota that it does not show."""
        if errand.scope.answers:
            return
        for group in groups:
            for kind in group.consensus:
                if kind is not UNSTATED and kind not in limits and group.presumed(kind):
                    group.dissent(kind)
        for hold, scouts in errand.let_past:
            # To be served ahead of one's turn says little, unless the others were told to wait.
            told = not isinstance(hold, Throttle) or hold.last_refusal.covers(errand.request.sent)
            if told and not errand.request.refused:
                scouts.reset()
                hold.wake()

    # Limits that no header states.

    def _accepted(self, errand: Errand, groups: list[ScopeGroup], now: float) -> None:
        scope, sent = errand.scope, errand.request.sent
        for group in groups:
            group.accepted += 1
            group.last_accepted = max(group.last_accepted, sent)
        if not isinstance(throttle := scope.limits.get(UNSTATED), Throttle):
            return
        throttle.accepted(errand.request, scope.path, now)
        throttle.wake()
        if not scope.refused and scope.answers >= SERVED_UNREFUSED:
            scope.separate[UNSTATED] = -math.inf  # it is paced again only if it is refused itself
            del scope.limits[UNSTATED]
        last = throttle.last_refusal
        if last.scope != scope.path and last.covers(sent):
            # It was served while the other was told to wait, so that one's limit is its own.
            account = self._accounts.get(last.scope[:ACCOUNT_DEPTH])
            refused = account and account.find(last.scope)
            if account and refused and refused.limits.get(UNSTATED) is throttle:
                self._set_apart(refused, account, now)

    def _refused(self, errand: Errand, groups: list[ScopeGroup], refusal: Refusal) -> bool:
        """No stated quota explains a refusal. Returns whether the policy should not hear of it."""
        scope, request, now = errand.scope, errand.request, refusal.at
        throttle = scope.limits.get(UNSTATED)
        alone = not (isinstance(throttle, Throttle) and throttle.is_shared)
        if alone and (shared := throttle_to_join(scope, groups, refusal)):
            throttle, shared.is_shared = shared, True
        if not isinstance(throttle, Throttle):
            throttle = Throttle(f"pace{errand.account.owner}")
        if throttle is not scope.limits.get(UNSTATED):
            self._move(scope, UNSTATED, throttle, now)
        paced, scope.refused = throttle.pacer.gap > 0, True
        throttle.refused(request, refusal)
        if refusal.asked and throttle.is_shared:
            scope.pause = scope.pause or ScopePause()
            scope.pause.extend(refusal.until, now)
        if throttle.lone_refusals >= LONE_REFUSALS:
            own = self._set_apart(scope, errand.account, now)
            own.pacer, throttle.pacer, throttle.lone_refusals = throttle.pacer, own.pacer, 0
            throttle = own
        self._vote(errand, UNSTATED, throttle, groups, None, now)
        if throttle.waves == 1 and (refusal.asked or 0) >= RATE_LIMIT_PAUSE:
            return True  # the policy hears of it only if it comes again
        held = refusal.asked or throttle.pacer.wait(now)
        by_id = scope.answers > 0 and not throttle.is_shared
        return paced or (bool(held) and self._others_are_served(by_id))

    def _set_apart(self, scope: Scope, account: Account, now: float) -> Throttle:
        scope.separate[UNSTATED] = now
        self._move(scope, UNSTATED, own := Throttle(f"pace{account.owner}"), now)
        return own

    def _others_are_served(self, by_id: bool) -> bool:
        """Whether refusals fall on a few scopes, so that a lower limit would only hurt the rest."""
        recent = [(path if by_id else path[:ROUTE_DEPTH], each) for path, each in self._recent]
        refused = {name for name, request in recent if request.refused}
        spared = sum(name not in refused for name, _ in recent)
        return len(refused) <= FEW_SCOPES and spared >= FAIR_PART * len(recent)
