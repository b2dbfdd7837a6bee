"""All that is known of one host's quotas: what holds a request, and what becomes of it."""

import math
from collections import OrderedDict, deque
from collections.abc import Callable
from weakref import WeakValueDictionary

from ..._engine.constraint import Constraint
from ..._outcomes.waits import LONGEST_PAUSE
from ..routes import Routes
from .account import Account, remember
from .exchange import Answer, ScopedRequest
from .hold import Hold
from .request import Request
from .scope import (
    ACCOUNT_DEPTH,
    ROUTE_DEPTH,
    Path,
    Scope,
    ScopeGroup,
)
from .server_clock import ServerClock
from .stated import explain_refusal, read_quotas
from .throttle import UnexplainedRefusal
from .unstated import RECENT_REQUESTS, note_refusal, note_success

ROUTE_WORDS = 1000  # that are remembered for one host, to tell its routes from its ids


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

    def longest_wait(
        self, scoped: ScopedRequest, now: float, patient: bool
    ) -> tuple[float, Hold | None]:
        return self._longest(scoped.path, now, lambda hold: hold.wait(scoped.request, now, patient))

    def sure_wait(
        self, scoped: ScopedRequest, now: float, max_wait: float
    ) -> tuple[float, Hold | None]:
        request = scoped.request
        return self._longest(scoped.path, now, lambda hold: hold.least_wait(request, now, max_wait))

    def extent(self, path: Path, hold: Hold) -> Path:
        account = self._accounts.get(path[:ACCOUNT_DEPTH])
        return account.extent(path, hold) if account else path

    def line_of(self, path: Path) -> Path:
        """Its route, unless it has shown a counter of its own. Needs no lock: it only looks up."""
        account = self._accounts.get(path[:ACCOUNT_DEPTH]) if len(path) > ROUTE_DEPTH else None
        return path if account and account.stands_apart(path) else path[:ROUTE_DEPTH]

    def _longest(
        self, path: Path, now: float, wait_for: Callable[[Hold], float]
    ) -> tuple[float, Hold | None]:
        longest, holder = 0.0, None
        for hold, bound in self._holds(path, now):
            if (wait := min(bound, wait_for(hold))) > longest:
                longest, holder = wait, hold
        return longest, holder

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

    def sent(self, scoped: ScopedRequest, now: float) -> None:
        path, request = scoped.path, scoped.request
        account = scoped.account = self._account(path)
        scope = scoped.scope = account.enter(path)
        self._in_flight += 1
        request.sent, request.serial, request.crowd = now, self._sent, self._in_flight
        request.answered, request.ended = False, math.inf  # it may have been admitted once before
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
                scoped.let_past += ((limit, scouts),)
            else:
                paid.append(limit)
                limit.spend(request, now)
        if scope.pause:
            scope.pause.spend(request, now)

    def unsent(self, scoped: ScopedRequest) -> None:
        for limit in scoped.scope.in_flight.get(scoped.request, ()):
            limit.refund(scoped.request)

    def ended(self, scoped: ScopedRequest, now: float) -> None:
        scope, request = scoped.scope, scoped.request
        if (paid := scope.in_flight.pop(request, None)) is None:
            return
        if not request.answered:
            self._mark_answered(scope, request, paid)
        request.ended, request.body = now, b""
        for limit in paid:
            limit.ended(request)
        self._in_flight = max(0, self._in_flight - 1)
        if not scope.in_flight:
            scoped.account.leave(scope)

    def answered(self, scoped: ScopedRequest, answer: Answer, now: float) -> bool:
        """Learn from a reply. Returns whether it is a refusal that says nothing of concurrency."""
        scope, request, account = scoped.scope, scoped.request, scoped.account
        if request.answered or request not in scope.in_flight:
            return False
        status, overload = answer.status, answer.overload
        request.refused = status == 429 or (overload and (status != 504 or bool(answer.asked)))
        request.crowd = max(request.crowd, self._in_flight)
        self._has_limits |= bool(answer.readings) or request.refused
        explained = False
        if self._has_limits:
            explained = self._learn(scoped, answer, now)
        scope.answers += bool(answer.readings) or status < 300 or request.refused
        self._mark_answered(scope, request, scope.in_flight[request])
        if self._has_limits:
            wait, _ = self.sure_wait(scoped, now, math.inf)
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

    def _learn(self, scoped: ScopedRequest, answer: Answer, now: float) -> bool:
        request, groups = scoped.request, scoped.account.groups(scoped.path)
        cached = self._clock.is_cached(answer.headers, request.sent, now) and not request.refused
        stated = read_quotas(scoped, answer, groups, cached, now)
        if not (request.refused or answer.overload):
            note_success(scoped, groups, self._accounts, now)
        if not (request.refused and answer.overload):
            return False
        if explain_refusal(stated, answer.asked):
            return True
        asked = answer.asked and min(answer.asked, LONGEST_PAUSE)
        return note_refusal(
            scoped, groups, UnexplainedRefusal(scoped.path, now, asked), self._recent
        )
