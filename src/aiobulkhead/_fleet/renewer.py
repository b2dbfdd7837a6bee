"""The lease renewer: which leases to renew when, and what to make of the replies. No I/O."""

import heapq
import itertools
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import ceil, inf

from .._journal import logger
from .holder import LeaseHolder
from .ledger import Ask, Grant, Terms

BATCH = 500  # holders in one script; more keeps Redis from its other clients for over 30 ms
CONNECTIONS = 8  # used at once, so that many hosts cannot drain the client's pool
RATE = 2000  # renewals a second, unless the leases need more; about a tenth of Redis's time
RENEWALS_A_LEASE = 4  # the fewest for each holder, however many holders there are
TIME_A_LEDGER = 0.00025  # seconds of timeout for each key, as Redis runs one script at a time
# The hosts used last keep their shares while idle. More of them is more traffic to Redis; with
# fewer, more first requests wait a round trip for a share.
WARM_HOSTS = 16
LATE = 0.75  # renewals that are further apart than this part of a lease are logged
WARNING_GAP = 60  # seconds between two warnings of late renewals


@dataclass
class RenewalBatch:
    """One request to Redis."""

    holders: list[tuple[LeaseHolder, bool]] = field(
        default_factory=list
    )  # and whether each is leaving
    asks: list[tuple[str, Ask]] = field(default_factory=list)


@dataclass(slots=True)
class _Schedule:
    due: float = inf
    sent: float = -inf
    renewed: float = -inf  # when the last request that was answered had been sent


class Renewer:
    """Works in rounds, for one `with` block. Only `announce` and `stop` are for other threads."""

    def __init__(
        self, name: str, terms: Terms, anchor: LeaseHolder, holders: Iterable[LeaseHolder]
    ) -> None:
        """`anchor` is renewed even with no bulkhead, so that the fleet never falls silent."""
        self.terms, self._name, self._anchor = terms, name, anchor
        self._schedules: dict[LeaseHolder, _Schedule] = {}
        self._agenda: list[tuple[float, int, LeaseHolder]] = []  # a heap; old entries are skipped
        self._order = itertools.count()
        self._announced = deque(holders)
        self._unsettled = set(self._announced)
        self._began = self._warm_since = self._warm_checked = -inf
        self._failed_at = self._warned_at = -inf
        self._lowest: dict[str, float] = {}
        self._in_outage = self.stopping = self.abandoned = False
        self.timeout = terms.timeout  # for the requests of this round

    @property
    def settled(self) -> bool:
        """Whether first calls can be admitted, unless Redis is down or everything is in use."""
        return not self._unsettled

    @property
    def finished(self) -> bool:
        return self.abandoned or (self.stopping and not self._schedules)

    @property
    def time_to_stop(self) -> float:
        """For the round that is under way, and for those that hand the shares back."""
        return 2 * self.terms.timeout + 2 * TIME_A_LEDGER * len(self._schedules)

    def announce(self, holder: LeaseHolder) -> None:
        """See that it is being renewed, and soon."""
        self._announced.append(holder)

    def stop(self, now: float) -> None:
        """No share is used from now on, and the rounds that are left hand them back."""
        self.stopping = True
        for holder in self._schedules.copy():
            holder.dismiss(now)

    def abandon(self) -> None:
        """This is a forked child, whose holders are no longer this renewer's to change.

        Its driver may run on here, as a greenlet or as a task of the loop that forked.
        """
        self.stopping = self.abandoned = True
        self._schedules.clear()

    def time_to_next_round(self, now: float) -> float:
        """Seconds until the next round, unless something is announced first."""
        if self.stopping:
            return 0.0
        self._read_announcements()
        due = self._agenda[0][0]
        # However many calls come, only a holder with no share yet gets a round sooner than this.
        return (
            0.0
            if due == -inf
            else max(0.0, due - now, self._began + self.terms.fast_interval - now)
        )

    def begin_round(self, now: float) -> list[RenewalBatch]:
        batches: list[RenewalBatch] = []
        for index, holder in enumerate(self._take_due(now)):
            if index % BATCH == 0:
                batches.append(RenewalBatch())
            leaving = not self._is_needed(holder, now)
            batches[-1].holders.append((holder, leaving))
            batches[-1].asks += holder.report(now, leaving)
        if batches:
            self._began = now
        self.timeout = self.terms.timeout + TIME_A_LEDGER * sum(len(b.asks) for b in batches)
        return batches

    def answered(self, batch: RenewalBatch, grants: Sequence[Grant], now: float) -> None:
        if self.abandoned:
            return
        remaining = iter(grants)
        for holder, leaving in batch.holders:
            mine = list(itertools.islice(remaining, len(holder.leases)))
            holder.accept(mine, self._began, now)
            self._note_renewal(holder, now)
            if not any(g["recovering"] or (g["moving"] and not g["share"]) for g in mine):
                self._unsettled.discard(holder)
            self._follow_up(holder, leaving, any(grant["moving"] for grant in mine), now)
        for (_, ask), grant in zip(batch.asks, grants, strict=True):
            self._note_disagreement(ask, grant)
        # A lone reply from a struggling server does not end the outage.
        if self._in_outage and now - self._failed_at > self.terms.timeout:
            self._in_outage = False
            logger.info("shared limit %r: Redis is back", self._name)

    def failed(self, batch: RenewalBatch, error: str, now: float) -> None:
        if self.abandoned:
            return
        if not self._in_outage:
            logger.warning(
                "shared limit %r: outage of Redis (%s); this process keeps its share until %s",
                *(self._name, error),
                "its lease ends" if self.terms.strict else "Redis is back",
            )
        self._in_outage, self._failed_at = True, now
        self._unsettled.clear()
        for holder, leaving in batch.holders:
            holder.end_warm_up(now)
            self._follow_up(holder, leaving, False, now)

    # The schedule.

    def _read_announcements(self) -> None:
        while self._announced:
            holder = self._announced.popleft()
            holder.enrolled = True
            schedule = self._schedules.setdefault(holder, _Schedule())
            self._book(holder, schedule.sent + self.terms.fast_interval)

    def _book(self, holder: LeaseHolder, due: float) -> None:
        if due < (schedule := self._schedules[holder]).due:
            schedule.due = due
            heapq.heappush(self._agenda, (due, next(self._order), holder))

    def _take_due(self, now: float) -> list[LeaseHolder]:
        """The holders for this round. When not all fit, those due the longest go first."""
        if self.stopping:
            return list(itertools.islice(self._schedules, BATCH * CONNECTIONS))
        self._read_announcements()
        rate = max(RATE, RENEWALS_A_LEASE * len(self._schedules) / self.terms.lease)
        allowance = ceil(rate * min(now - self._began, self.terms.lease))
        taken: list[LeaseHolder] = []
        while self._agenda and len(taken) < BATCH * CONNECTIONS:
            due, _, holder = self._agenda[0]
            if due > now or (due > -inf and len(taken) >= allowance):
                break
            heapq.heappop(self._agenda)
            if (schedule := self._schedules.get(holder)) and schedule.due == due:
                schedule.due, schedule.sent = inf, now
                taken.append(holder)
        return taken

    def _follow_up(self, holder: LeaseHolder, left: bool, moving: bool, now: float) -> None:
        """Book the holder's next renewal, or let it go if it has just left."""
        if not left:
            self._book(
                holder,
                self._began + (self.terms.fast_interval if moving else self.terms.renew_interval),
            )
            return
        del self._schedules[holder]
        self._unsettled.discard(holder)
        holder.dismiss(now)
        if self._is_needed(holder, now):  # a call came while it was leaving
            self.announce(holder)

    def _is_needed(self, holder: LeaseHolder, now: float) -> bool:
        if self.stopping:
            return False
        if holder is self._anchor or holder.in_use(now):
            return True
        return holder.limiter() is not None and (
            holder.member is None or self._is_warm(holder, now)
        )

    def _is_warm(self, holder: LeaseHolder, now: float) -> bool:
        if now - self._warm_checked >= self.terms.fast_interval:
            calls = (other.last_call for other in self._schedules if other.member is not None)
            self._warm_since = min(heapq.nlargest(WARM_HOSTS, calls), default=-inf)
            self._warm_checked = now
        return holder.last_call >= self._warm_since

    # The log.

    def _note_renewal(self, holder: LeaseHolder, now: float) -> None:
        schedule = self._schedules[holder]
        previous, schedule.renewed = schedule.renewed, self._began
        late = previous > self._failed_at and now - previous > LATE * self.terms.lease
        if late and now - self._warned_at > WARNING_GAP:
            self._warned_at = now
            logger.warning(
                "shared limit %r: renewals are falling behind (%.1f s apart for a lease of %g s,"
                " bulkheads: %d), so the fleet may pass its limit; Redis is slow or this"
                " process is overloaded, and a longer lease= allows for either",
                *(self._name, now - previous, self.terms.lease, len(self._schedules)),
            )

    def _note_disagreement(self, ask: Ask, grant: Grant) -> None:
        """Log a limit that is lower than this process's own, because another process has it."""
        for setting in ask.keys() & {"total", "rate", "burst"}:
            mine = ask[setting] * (1 - 1e-13)  # the script's JSON keeps 14 digits
            if (lowest := grant[setting]) < min(mine, self._lowest.get(setting, inf)):
                self._lowest[setting] = lowest
                logger.info(
                    "shared limit %r: another process has %s=%.13g, which applies while it runs",
                    *(self._name, setting, lowest),
                )
