"""Whether two scopes spend the same quota, judged by their replies."""

from collections.abc import Iterator
from itertools import takewhile

from ..._outcomes.quota_headers import Unit
from .budget import Budget
from .hold import Hold
from .scope import ACCOUNT_DEPTH, UNSTATED, Kind, Scope, ScopeGroup
from .sighting import Sighting, rules_that_fit
from .throttle import Throttle, UnexplainedRefusal

# Seconds for which a scope that has shown a limit of its own is not joined to another's refusals.
SEPARATE_FOR = 600.0
# Seconds by which two Retry-Afters for one limit may end apart, since each is rounded up.
SAME_PAUSE = 1.5
# Requests. So little refill between two readings seldom adds a whole one to the stated count.
NO_REFILL = 0.01


def parts_from(budget: Budget, sighting: Sighting) -> int | None:
    """If the reading cannot be of the counter that another scope has shown, their common depth."""
    others = [each for each in _of_others(budget, sighting) if _conflict(budget, each, sighting)]
    return min((_common_depth(each, sighting) for each in others), default=None)


def shows_same_counter(budget: Budget, sighting: Sighting) -> bool:
    """Whether the reading continues the fall of the counter that other scopes have shown."""
    others = list(_of_others(budget, sighting))
    return bool(others) and _continues(budget, others[-1], sighting)


def budget_to_join(
    scope: Scope, kind: Kind, own: Budget, groups: list[ScopeGroup], sighting: Sighting
) -> Budget | None:
    """Another scope's budget, if it explains why less is left than `own` had reckoned."""
    seemed, candidates = scope.likely_joins.pop(kind, None), list(_candidates(groups, kind, own))
    if sighting.reading.unit is not Unit.REQUESTS and not own.sightings:
        # Tokens show sharing too late, and belong to a model, so ids agree unless they conflict.
        for group, other in candidates:
            if group.is_of_ids and not group.is_divided(kind) and isinstance(other, Budget):
                return other if parts_from(other, sighting) is None else None
    if not candidates or not own.shows_others(sighting):
        return None
    for group, other in candidates:
        if not isinstance(other, Budget) or other.scopes < own.scopes:
            continue
        if group.depth < ACCOUNT_DEPTH and sighting.reading.unit is not Unit.REQUESTS:
            continue  # a poor estimate of tokens looks like sharing, so these go on as peers
        if shows_same_counter(other, sighting) and parts_from(other, sighting) is None:
            if group.is_divided(kind):  # separate counters often stand alike by chance
                group.consensus[kind].support += 1
                return None
            # Keys and models that are used alike have alike counters, so they must match twice.
            if group.depth >= ACCOUNT_DEPTH or other is seemed:
                return other
            scope.likely_joins[kind] = other
            return None
    return None


def throttle_to_join(
    scope: Scope, groups: list[ScopeGroup], refusal: UnexplainedRefusal
) -> Throttle | None:
    """The throttle of another scope of this key that is being refused in the same way."""
    if refusal.at < scope.separate.get(UNSTATED, -SEPARATE_FOR) + SEPARATE_FOR and scope.answers:
        return None
    for group, other in _candidates(groups[:-1], UNSTATED, scope.limits.get(UNSTATED)):
        if not isinstance(other, Throttle):
            continue
        if other is group.presumed(UNSTATED) and other.pacer.gap:
            return other
        if not other.is_refusing(refusal.at):
            continue
        last = other.last_refusal
        same_wait = last.asked == refusal.asked or abs(last.until - refusal.until) <= SAME_PAUSE
        if same_wait and group.last_accepted < last.at:
            return other
    return None


def _candidates(
    groups: list[ScopeGroup], kind: Kind, own: Hold | None
) -> Iterator[tuple[ScopeGroup, Hold]]:
    """The quotas of that kind that related scopes show, the nearest relations' first."""
    seen = [own]
    for group in groups:
        if consensus := group.consensus.get(kind):
            for limit in consensus.limit, group.latest[kind]:
                if limit not in seen:
                    seen.append(limit)
                    yield group, limit


def _of_others(budget: Budget, sighting: Sighting) -> Iterator[Sighting]:
    return (other for other in budget.sightings if other.scope != sighting.scope)


def _common_depth(a: Sighting, b: Sighting) -> int:
    return len(list(takewhile(bool, (x == y for x, y in zip(a.scope, b.scope, strict=False)))))


def _in_order(a: Sighting, b: Sighting) -> tuple[Sighting, Sighting]:
    return (a, b) if a.request.serial < b.request.serial else (b, a)


def _conflict(budget: Budget, a: Sighting, b: Sighting) -> bool:
    earlier, later = _in_order(a, b)
    refill = budget.refill.most_refill(earlier, later)
    rise = later.reading.remaining - earlier.reading.remaining
    fits = rules_that_fit(earlier, later)
    if not fits or (refill == 0 and budget.refill.rule not in (*fits, None)):
        return True  # their resets differ
    first_of_many = earlier.reading.remaining == later.reading.remaining == later.reading.limit - 1
    if later.reading.unit is Unit.REQUESTS and refill < (0.5 if first_of_many else NO_REFILL):
        if later.surely_follows(earlier):
            return rise + later.counted > 0
        return earlier.counted and later.counted and not rise  # no two leave the same count
    # The refill is an estimate, and counters that stand this near are as good as one.
    return later.surely_follows(earlier) and rise > 2 * refill + budget.reckoning.limit / 10 + 1


def _continues(budget: Budget, a: Sighting, b: Sighting) -> bool:
    earlier, later = _in_order(a, b)
    if later.request.sent > earlier.latest_reset:
        return False
    reckoning, fall = budget.reckoning, earlier.reading.remaining - later.reading.remaining
    if not later.surely_follows(earlier):
        fall = abs(fall)
    if fall < 0 or (not fall and earlier.counted and later.counted):
        return False
    between = later.request.serial - earlier.request.serial + max(a.request.crowd, b.request.crowd)
    return fall <= 2 * between * reckoning.drain_of(later.request) + reckoning.limit / 10
