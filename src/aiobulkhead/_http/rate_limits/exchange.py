"""A request and its answer, as the quotas see them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._outcomes.quota_headers import Reading
from ..._policies.pacing import Backoff
from .account import Account
from .hold import Hold
from .request import Request
from .scope import Path, Scope


class Answer(NamedTuple):
    status: int
    overload: bool
    headers: Mapping[str, str]
    readings: list[Reading]
    asked: float | None  # seconds of Retry-After


@dataclass(slots=True)
class ScopedRequest:
    """A request, and the scope that it belongs to."""

    path: Path
    request: Request
    # Once it has been sent:
    account: Account = field(init=False)
    scope: Scope = field(init=False)
    # The holds that it was let past, since they were only presumed, and what spaces such requests.
    let_past: tuple[tuple[Hold, Backoff], ...] = ()
