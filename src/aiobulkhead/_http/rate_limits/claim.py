"""A request's claim on its host's quotas, as a constraint that the engine consults."""

import math
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress

from ..._engine.constraint import Constraint, Slots
from ..._engine.limiter import Limiter
from ..._engine.ticket import Ticket
from ..._outcomes.evidence import lower_case
from ..._outcomes.waits import LONGEST_PAUSE, retry_after
from ..._types import Outcome, Reason
from ..pause import pause
from ..routes import Routes
from .account import Account, Answer
from .headers import readings
from .request import Request, key_digest, model_of

MOST_ACCOUNTS = 1024  # on one host; the one used longest ago is forgotten
ROUTE_WORDS = 1000  # that are remembered for one host, to tell its routes from its ids


def follow(
    limiter: Limiter,
    method: str,
    target: str,
    headers: Mapping[str, str],
    body: bytes,
) -> "Claim":
    """What makes a request wait for its quotas. `target` is the path and the query."""
    if (host := _host_of(limiter)) is None:
        limiter.add_constraint(new := _Host())
        host = _host_of(limiter) or new  # if threads race to add one, all take the first
    account = host.account(key_digest(target, headers), model_of(target, body))
    route = host.routes.kind(method, target.partition("?")[0])
    return Claim(limiter, host, account, route, Request.of(body))


def _host_of(limiter: Limiter) -> "_Host | None":
    return next((each for each in limiter.constraints if isinstance(each, _Host)), None)


class _Host(Constraint):
    """Holds no call back. It keeps the accounts with their bulkhead, and that in its group."""

    def __init__(self) -> None:
        self.routes = Routes(ROUTE_WORDS)
        self.low_until = -math.inf
        self._accounts: OrderedDict[tuple[str, str], Account] = OrderedDict()

    def account(self, key: str, model: str) -> Account:
        """Needs no lock: each step is atomic."""
        if (account := self._accounts.get((key, model))) is None:
            owner = "".join([model and f", model {model}", key and f", key #{key[:4]}"])
            account = self._accounts.setdefault((key, model), Account(owner))
            if len(self._accounts) > MOST_ACCOUNTS:
                self._accounts.popitem(last=False)
        with suppress(KeyError):
            self._accounts.move_to_end((key, model))
        return account

    def pending(self, now: float) -> bool:
        return now < self.low_until

    def forked(self) -> None:
        self._accounts = OrderedDict()  # their requests will never end here


class Claim(Constraint):
    """Claims on one route of one account are equal, so their waiters form one line."""

    reason = Reason.QUOTA

    def __init__(
        self, limiter: Limiter, host: _Host, account: Account, route: str, request: Request
    ) -> None:
        self._limiter, self._host, self._account = limiter, host, account
        self._route, self._request = route, request
        self.line = account, route
        self._explained = False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Claim) and self.line == other.line

    def __hash__(self) -> int:
        return hash(self.line)

    def delay(self, ticket: Ticket, slots: Slots, now: float) -> float:
        seconds, self.label = self._account.wait(self._route, self._request, now)
        return seconds

    def least_wait(self, ticket: Ticket, now: float) -> float:
        return self._account.least_wait(self._route, self._request, now)

    def admitted(self, ticket: Ticket, now: float) -> None:
        self._account.sent(self._route, self._request, now)

    def cancelled(self, ticket: Ticket, now: float) -> None:
        self._account.unsent(self._request)

    def released(self, ticket: Ticket, now: float) -> None:
        self._account.ended(self._request, now)

    def answered(
        self, status: int, headers: Mapping[str, str], body: bytes, outcome: Outcome
    ) -> Outcome:
        """Learn from a response and the start of its body. Returns what the policy should hear."""
        overload = outcome is Outcome.OVERLOAD
        stated = readings(lower_case(headers))
        # A longer Retry-After than usual is believed only as far as a reset bears it out.
        longest = max([LONGEST_PAUSE, *(reading.reset for reading in stated)])
        asked = retry_after(headers, longest=longest) if overload else None
        answer = Answer(status, overload, stated, asked)
        self._limiter.update(self._learn, answer)
        if self._explained:
            return Outcome.IGNORE  # a quota explains it, and holds back only those that it covers
        if overload and (seconds := retry_after(headers, body)):
            pause(self._limiter, seconds)
        return outcome

    def _learn(self, answer: Answer) -> None:
        now = self._limiter.clock.monotonic()
        self._explained = self._account.answered(self._request, answer, now)
        wait, _ = self._account.wait(self._route, self._request, now)
        self._host.low_until = max(self._host.low_until, now + wait)
