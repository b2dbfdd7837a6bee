"""What `stats()`, the metrics and the groups read from a limiter. None of it takes the lock."""

from .._types import Stats
from .limiter import Limiter

TOP_HOLDERS = 5  # kinds, and tenants, that stats() names


def stats_of(limiter: Limiter) -> Stats:
    now, wall = limiter.clock.monotonic(), limiter.clock.time()
    slots, governor = limiter.slots, limiter.governor
    refusals = governor.log.refusals.copy()
    p50, p95, p99 = governor.window.figures(0.5, 0.95, 0.99)
    stats = Stats(
        name=limiter.name,
        limit=limiter.limit,
        in_flight=limiter.in_flight,
        waiting=limiter.waiting,
        samples=len(governor.window),
        p50=p50,
        p95=p95,
        p99=p99,
        error_rate=governor.window.error_rate,
        admitted=slots.admitted,
        rejected=sum(refusals.values()),
        rejected_by_reason=refusals,
        would_reject=limiter.admission.would_reject,
        state=limiter.state,
        oldest_call_age=max(0.0, now - min((call.began for call in limiter.running), default=now)),
    )
    vars(stats).update(
        baseline=governor.baseline,
        kinds=slots.kinds.top(TOP_HOLDERS),
        tenants=slots.tenants.top(TOP_HOLDERS),
        kind_limits=dict(slots.kind_limits),
        held_by_quota={label: wall + left for label, left in held_by_quota(limiter, now).items()},
    )
    return stats


def held_by_quota(limiter: Limiter, now: float) -> dict[str, float]:
    """The quotas that hold calls back, and for how many seconds more."""
    holds = limiter.admission.quota_holds.copy()
    return {label: end - now for label, end in holds.items() if end > now}


def is_forgettable(limiter: Limiter, now: float) -> bool:
    """Whether a new bulkhead in its place would hold back every call that this one would."""
    in_use = limiter.in_flight or limiter.wanted_by or limiter.governor.pinned is not None
    return not in_use and not any(constraint.pending(now) for constraint in limiter.constraints)
