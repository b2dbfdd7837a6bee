"""What a reply teaches of the quotas that its headers state."""

import math

from .budget import Budget
from .exchange import Answer, ScopedRequest
from .hold import Hold
from .scope import UNSTATED, Kind, ScopeGroup
from .sharing import budget_to_join, parts_from
from .sighting import Sighting
from .throttle import Throttle

NOT_MODIFIED = 304  # a status that many APIs do not count

Stated = dict[Kind, tuple[Budget, Sighting]]


def read_quotas(
    scoped: ScopedRequest, answer: Answer, groups: list[ScopeGroup], cached: bool, now: float
) -> Stated:
    """Give each reading to its budget, and note which budgets the scope spends."""
    scope, request = scoped.scope, scoped.request
    known, guessed_by = scoped.account.limits_of(scope.path, scope)
    counted = answer.status < 400 and answer.status != NOT_MODIFIED
    stated: Stated = {}
    for reading in () if cached else answer.readings:
        kind = reading.name, 0 if math.isnan(reading.limit) else reading.limit
        sighting = Sighting(reading, request, scope.path, now, counted)
        stated[kind] = _read(scoped, kind, known.get(kind), groups, sighting), sighting

    limits: dict[Kind, Hold] = {kind: budget for kind, (budget, _) in stated.items()}
    for kind, limit in known.items():
        if isinstance(limit, Budget):
            # Some servers state a quota only when they refuse, so a silent reply keeps it for a
            # while. An unseen route must show for itself what it spends.
            if not (stated or guessed_by or limit.is_stale(now)):
                limits[kind] = limit
        elif scope.refused or request.refused or not guessed_by or not scoped.let_past:
            limits[kind] = limit
    if stated or (answer.status < 300 and not cached):
        _vote_against_others(scoped, limits, groups)
    scope.limits = limits
    for limit in scope.in_flight[request]:
        if isinstance(limit, Budget) and all(limit is not b for b, _ in stated.values()):
            if request.refused or limit not in limits.values():
                limit.refund(request)
            elif answer.status < 400:
                limit.passed(request, now)
    return stated


def explain_refusal(stated: Stated, asked: float | None) -> bool:
    """Close each quota that had too little left for the request. Returns whether any had."""
    spent = [
        (budget, sighting) for budget, sighting in stated.values() if budget.explains(sighting)
    ]
    for budget, sighting in spent:
        budget.close(sighting, asked)
    for budget, sighting in () if spent else stated.values():
        budget.refused_with_room(sighting, asked)
    return bool(spent)


def _read(
    scoped: ScopedRequest,
    kind: Kind,
    known: Hold | None,
    groups: list[ScopeGroup],
    sighting: Sighting,
) -> Budget:
    """Find the budget that a reading is of, and give it the reading."""
    scope, now = scoped.scope, sighting.answered
    budget = known if isinstance(known, Budget) else None
    parted_at = parts_from(budget, sighting) if budget else None
    if budget and parted_at is not None:
        if sighting.counted:
            budget.doubt()
        budget.scopes -= 1
        budget = None
    if budget is None:
        budget = Budget(f"{sighting.reading.name}{scoped.account.owner}", sighting)
    for group in groups:
        other = group.latest.get(kind) if group.is_of_ids and parted_at is None else None
        if isinstance(other, Budget) and other is not budget:
            parted_at = parts_from(other, sighting)
    if budget is not scope.limits.get(kind):
        budget.scopes += budget is known
        scope.move_to(kind, budget, now)
    if shared := budget_to_join(scope, kind, budget, groups, sighting):
        if budget.scopes > 1:  # whatever shared the one counter shares the other
            for member in scoped.account.merge(kind, budget, shared):
                member.move_to(kind, shared, now)
        shared.scopes += budget.scopes
        if budget.sightings:  # each has taken the other's requests for a peer's
            shared.refill.forget_peers()
        budget = shared
        scope.separate.pop(kind, None)
        scope.move_to(kind, budget, now)
    elif parted_at is not None:
        scope.separate[kind] = now
    # The vote comes first: it counts requests in flight, whose cost would look like a peer's.
    scoped.account.vote(scoped.path, kind, budget, groups, parted_at, now)
    budget.read(sighting)
    return budget


def _vote_against_others(
    scoped: ScopedRequest, limits: dict[Kind, Hold], groups: list[ScopeGroup]
) -> None:
    """A scope's first reply counts against each presumed quota that it does not show."""
    if scoped.scope.answers:
        return
    for group in groups:
        for kind in group.consensus:
            if kind is not UNSTATED and kind not in limits and group.presumed(kind):
                group.dissent(kind)
    for hold, scouts in scoped.let_past:
        # To be served ahead of one's turn says little, unless the others were told to wait.
        told = not isinstance(hold, Throttle) or hold.last_refusal.covers(scoped.request.sent)
        if told and not scoped.request.refused:
            scouts.reset()
        hold.wake()
