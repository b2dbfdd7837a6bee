"""What a batch writes in the log."""

import logging

from .._engine.limiter import Limiter
from .._engine.readings import held_by_quota
from .._journal import logger
from .circuit import LONGEST_OUTAGE
from .jobs import Job, JobTable
from .progress import Progress, describe


class Reporter:
    def __init__(self, limiter: Limiter, jobs: JobTable) -> None:
        self._limiter, self._jobs = limiter, jobs
        self._written: set[str] = set()

    def figures(self, progress: Progress, now: float) -> None:
        stats = progress.stats(now)
        logger.info(
            "bulkhead %r: a batch has %d done, %d failed, %d retried, "
            "%d in flight at a limit of %d, %.3g a second",
            *(self._limiter.name, stats.done, stats.failed, stats.retried),
            *(stats.in_flight, self._limiter.limit, stats.rate),
        )

    def stalled(self, progress: Progress, now: float) -> None:
        logger.warning(
            "bulkhead %r: a batch has had no success for %.0f s: %s",
            *(self._limiter.name, now - progress.quiet_since, self._cause_of_stall(progress, now)),
        )

    def outage_began(self, job: Job, error: BaseException) -> None:
        advice = " (if the items go to several hosts, pass tenant=)" * (job.destination is None)
        logger.log(
            logging.WARNING if self._is_first("outage") else logging.INFO,  # a crawl has many
            "bulkhead %r: a batch cannot connect, and will try the items concerned one at a time"
            " for up to %.0f s%s: %s",
            *(self._limiter.name, LONGEST_OUTAGE, advice, describe(error)),
        )

    def gave_up_on_outage(self) -> None:
        logger.log(
            logging.WARNING if self._is_first("gave up") else logging.INFO,
            "bulkhead %r: a batch has not connected for %.0f s, and now lets those items fail",
            *(self._limiter.name, LONGEST_OUTAGE),
        )

    def charge_failed(self) -> None:
        """Call it while the exception is being handled."""
        if self._is_first("charge"):
            logger.exception(
                "bulkhead %r: a batch's charge= has failed, so the call pays only its cost=;"
                " further failures are not logged",
                self._limiter.name,
            )

    def skipped_an_item(self) -> None:
        if self._is_first("skipped"):
            logger.warning(
                "bulkhead %r: a stopped batch has skipped an item, so its results no longer "
                "line up with its items; pass with_items=True",
                self._limiter.name,
            )

    def _is_first(self, topic: str) -> bool:
        is_first = topic not in self._written
        self._written.add(topic)
        return is_first

    def _cause_of_stall(self, progress: Progress, now: float) -> str:
        limiter, running = self._limiter, self._jobs.running
        causes = [
            f"the quota {label!r} holds calls for {seconds:.0f} s more"
            for label, seconds in held_by_quota(limiter, now).items()
        ]
        if limiter.limit == 0:
            causes.append(
                "the bulkhead is pinned at 0" if limiter.governor.pinned == 0 else "the limit is 0"
            )
        if progress.last_error is not None:
            causes.append(f"the last error was {progress.last_error}")
        if running:
            causes.append(f"calls in flight have not answered ({running})")
        return "; ".join(causes) or "its items are waiting for slots that other callers hold"
