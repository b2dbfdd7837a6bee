"""A request's claim on its host's quotas, as a constraint that the engine consults."""

import math
from collections.abc import Callable, Hashable, Mapping

from ..._engine.constraint import Constraint, Slots
from ..._engine.limiter import Limiter
from ..._engine.ticket import Ticket
from ..._outcomes.evidence import evidence_of_response, lower_case
from ..._outcomes.quota_headers import readings
from ..._outcomes.waits import LONGEST_PAUSE, asked_wait
from ..._types import Outcome, Reason
from .budget import LONGEST_WAIT
from .exchange import Answer, ScopedRequest
from .hold import Hold
from .host import HostQuotas
from .request import Request, key_digest, model_of
from .scope import Path, path_of

MOST_ACCOUNTS = 1024  # pairs of key and model on one host; the one used longest ago is forgotten


def follow(
    limiter: Limiter,
    method: str,
    target: str,
    headers: Mapping[str, str],
    body: bytes,
) -> "Claim":
    """What makes a request wait for its quotas. `target` is the path and the query.

    The claim spends nothing, and no quota knows of it, until it is admitted.
    """
    if (host := _quotas_of(limiter)) is None:
        limiter.add_constraint(new := HostQuotas(MOST_ACCOUNTS))
        host = _quotas_of(limiter) or new  # if threads race to add one, all take the first
    path = path_of(host.routes, key_digest(target, headers), model_of(target, body), method, target)
    return Claim(limiter, host, ScopedRequest(path, Request(body)), host.line_of(path))


def _quotas_of(limiter: Limiter) -> HostQuotas | None:
    return next((each for each in limiter.constraints if isinstance(each, HostQuotas)), None)


class Claim(Constraint):
    """Claims on one route of one key and model are equal, so their waiters form one line.

    A waiter that is held for its id alone moves to a line of that id.
    """

    reason = Reason.QUOTA

    def __init__(
        self, limiter: Limiter, host: HostQuotas, scoped: ScopedRequest, line: Path
    ) -> None:
        self._limiter, self._host, self._scoped = limiter, host, scoped
        self.line = host, line
        self._holder: Hold | None = None  # what last delayed it
        self._lane: Hashable = None
        self._explained = False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Claim) and self.line == other.line

    def __hash__(self) -> int:
        return hash(self.line)

    def delay(self, ticket: Ticket, slots: Slots, now: float) -> float:
        self._lane = self.line, ticket.priority, ticket.kind  # the queue may part these
        seconds, self._holder = self._host.longest_wait(self._scoped, now, ticket.max_wait != 0)
        return self._blame(self._holder, seconds)

    def least_wait(self, ticket: Ticket, now: float) -> float:
        max_wait = math.inf if ticket.max_wait is None else ticket.max_wait
        seconds, holder = self._host.sure_wait(self._scoped, now, max_wait)
        return self._blame(holder, seconds)

    def _blame(self, holder: Hold | None, seconds: float) -> float:
        if holder is not None:
            self.reason, self.label = holder.reason, holder.label
        return seconds

    def narrower(self) -> "Claim | None":
        path, (_, line) = self._scoped.path, self.line
        if self._holder is None or line == path:
            return None
        extent = self._host.extent(path, self._holder)
        if len(extent) <= len(line):
            return None
        return Claim(self._limiter, self._host, self._scoped, extent)

    def watch(self, wake: Callable[[], None]) -> bool:
        if self._holder is not None:
            self._holder.watch(self._lane, wake)
        return self._holder is not None

    def admitted(self, ticket: Ticket, now: float) -> None:
        self._host.sent(self._scoped, now)

    def cancelled(self, ticket: Ticket, now: float) -> None:
        self._host.unsent(self._scoped)

    def released(self, ticket: Ticket, now: float) -> None:
        self._host.ended(self._scoped, now)

    def answered(
        self, status: int, headers: Mapping[str, str], body: bytes, outcome: Outcome
    ) -> Outcome:
        """Learn from a response and the start of its body. Returns what the policy should hear."""
        if self._scoped.request.sent == math.inf:  # a dry run let it past without counting it
            return outcome
        overload, headers = outcome is Outcome.OVERLOAD, lower_case(headers)
        stated = readings(headers)
        asked = asked_wait(evidence_of_response(status, headers, body)) if overload else None
        if asked:  # a longer Retry-After than usual is believed only as far as a reset bears it out
            borne_out = max([LONGEST_PAUSE, *(each.reset for each in stated)])
            asked = min(asked, borne_out, LONGEST_WAIT)
        self._limiter.update(self._learn, Answer(status, overload, headers, stated, asked))
        # A refusal that its own scope's hold deals with is no reason to lower the host's limit.
        return Outcome.IGNORE if self._explained else outcome

    def _learn(self, answer: Answer) -> None:
        self._explained = self._host.answered(self._scoped, answer, self._limiter.clock.monotonic())
