"""Telling a dependency's refusal from the service's own, which its bulkhead logs and counts."""

import logging
import math
import time

from .._bulkhead import Bulkhead
from .._journal import logger
from .._metrics.roster import count_dependency_refusal
from .._types import BulkheadFull, causes

REPEAT_SECONDS = 60.0  # between two warnings about one dependency
MOST_WARNINGS = 10  # in that time, since a dependency's name may come from outside


def refusal_in(exc: BaseException | None) -> BulkheadFull | None:
    found = () if exc is None else causes(exc)
    return next((cause for cause in found if isinstance(cause, BulkheadFull)), None)


def only_refusals(exc: BaseException) -> bool:
    """A group may hold a real error beside a refusal, and that must get into the log."""
    if isinstance(exc, BaseExceptionGroup):
        return all(map(only_refusals, exc.exceptions))
    return refusal_in(exc) is not None


class DependencyRefusals:
    def __init__(self) -> None:
        self._warned: set[str] = set()
        self._since = -math.inf

    def note(self, service: Bulkhead | None, route: str, refusal: BulkheadFull) -> None:
        """A handler met `refusal`. `service` admitted its request, unless that was exempt."""
        if service is not None:
            count_dependency_refusal(service, refusal.name)
        if (now := time.monotonic()) - self._since >= REPEAT_SECONDS:
            self._warned, self._since = set(), now
        is_news = refusal.name not in self._warned and len(self._warned) < MOST_WARNINGS
        if is_news:
            self._warned.add(refusal.name)
        logger.log(
            logging.WARNING if is_news else logging.DEBUG,
            "request %r failed because its dependency %r refused a call (%s), "
            "not at the service's own limit",
            *(route, refusal.name, refusal.reason),
            extra={"bulkhead": service and service.name, "dependency": refusal.name},
        )
