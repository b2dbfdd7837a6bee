"""What a reply teaches of limits that no header states, and whether the policy should hear it."""

import math
from collections.abc import Iterable, Mapping

from .account import Account
from .exchange import ScopedRequest
from .request import Request
from .scope import ACCOUNT_DEPTH, ROUTE_DEPTH, SERVED_UNREFUSED, UNSTATED, Path, Scope, ScopeGroup
from .sharing import throttle_to_join
from .throttle import RATE_LIMIT_PAUSE, ScopePause, Throttle, UnexplainedRefusal

# Refusals of one scope, each between successes of others, after which its limit is its own. With
# fewer, scopes that do share a limit are parted by chance.
LONE_REFUSALS = 6
# A refusal belongs to its scope, and not to the host's load, if among this many recent requests
# no more than a few scopes were refused, and the others sent a fair part. With a smaller part, a
# rare route that happens to get through would hide a cap on concurrency from the policy.
RECENT_REQUESTS, FEW_SCOPES, FAIR_PART = 128, 3, 0.1

Recent = Iterable[tuple[Path, Request]]


def note_success(
    scoped: ScopedRequest, groups: list[ScopeGroup], accounts: Mapping[Path, Account], now: float
) -> None:
    scope, sent = scoped.scope, scoped.request.sent
    for group in groups:
        group.accepted += 1
        group.last_accepted = max(group.last_accepted, sent)
    if not isinstance(throttle := scope.limits.get(UNSTATED), Throttle):
        return
    throttle.accepted(scoped.request, scope.path, now)
    throttle.wake()
    if not scope.refused and scope.answers >= SERVED_UNREFUSED:
        scope.separate[UNSTATED] = -math.inf  # it is paced again only if it is refused itself
        del scope.limits[UNSTATED]
    last = throttle.last_refusal
    if last.scope != scope.path and last.covers(sent):
        # It was served while the other was told to wait, so that one's limit is its own.
        account = accounts.get(last.scope[:ACCOUNT_DEPTH])
        refused = account and account.find(last.scope)
        if account and refused and refused.limits.get(UNSTATED) is throttle:
            _set_apart(refused, account, now)


def note_refusal(
    scoped: ScopedRequest, groups: list[ScopeGroup], refusal: UnexplainedRefusal, recent: Recent
) -> bool:
    """No stated quota explains a refusal. Returns whether the policy should not hear of it."""
    scope, request, now = scoped.scope, scoped.request, refusal.at
    throttle = scope.limits.get(UNSTATED)
    alone = not (isinstance(throttle, Throttle) and throttle.is_shared)
    if alone and (shared := throttle_to_join(scope, groups, refusal)):
        throttle, shared.is_shared = shared, True
    if not isinstance(throttle, Throttle):
        throttle = Throttle(f"pace{scoped.account.owner}")
    if throttle is not scope.limits.get(UNSTATED):
        scope.move_to(UNSTATED, throttle, now)
    paced, scope.refused = throttle.pacer.gap > 0, True
    throttle.refused(request, refusal)
    if refusal.asked and throttle.is_shared:
        scope.pause = scope.pause or ScopePause()
        scope.pause.extend(refusal.until, now)
    if throttle.lone_refusals >= LONE_REFUSALS:
        own = _set_apart(scope, scoped.account, now)
        own.pacer, throttle.pacer, throttle.lone_refusals = throttle.pacer, own.pacer, 0
        throttle = own
    scoped.account.vote(scoped.path, UNSTATED, throttle, groups, None, now)
    if throttle.waves == 1 and (refusal.asked or 0) >= RATE_LIMIT_PAUSE:
        return True  # the policy hears of it only if it comes again
    held = refusal.asked or throttle.pacer.wait(now)
    by_id = scope.answers > 0 and not throttle.is_shared
    return paced or (bool(held) and _others_are_served(recent, by_id))


def _set_apart(scope: Scope, account: Account, now: float) -> Throttle:
    scope.separate[UNSTATED] = now
    scope.move_to(UNSTATED, own := Throttle(f"pace{account.owner}"), now)
    return own


def _others_are_served(requests: Recent, by_id: bool) -> bool:
    """Whether refusals fall on a few scopes, so that a lower limit would only hurt the rest."""
    recent = [(path if by_id else path[:ROUTE_DEPTH], each) for path, each in requests]
    refused = {name for name, request in recent if request.refused}
    spared = sum(name not in refused for name, _ in recent)
    return len(refused) <= FEW_SCOPES and spared >= FAIR_PART * len(recent)
