"""The tasks that renew leases, for the length of one `async with SharedLimit(...)`."""

import asyncio
import contextlib
import contextvars
import math
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

from .._journal import logger
from .lease import Lease
from .ledger import Account, Grant, Terms

CONNECTIONS = 8  # used at once, so that many hosts cannot drain the client's pool
# Idle hosts that keep a share. Each costs traffic; any other starts with none at its next call.
WARM_HOSTS = 16


@dataclass
class _Renewal:
    task: asyncio.Task[None]
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    settled: asyncio.Event = field(default_factory=asyncio.Event)  # it has what it can get for now


class Keeper:
    def __init__(self, redis: Any, name: str, terms: Terms, anchor: Lease) -> None:
        """`anchor` is renewed even with no bulkhead, so that the fleet never falls silent."""
        self._redis, self._name, self._terms, self._anchor = redis, name, terms, anchor
        self._loop = asyncio.get_running_loop()
        self._renewals: dict[Lease, _Renewal] = {}
        self._warm: OrderedDict[Lease, None] = OrderedDict()  # least recently used first
        self._connections = asyncio.Semaphore(CONNECTIONS)
        self._stopping = False
        self._failed_at: float | None = None  # set during an outage
        self._lowest_total = terms.total

    def keep(self, lease: Lease) -> None:
        """The lease is in use: see that it is being renewed, and soon if it has been outgrown."""
        if asyncio._get_running_loop() is not self._loop or self._stopping:
            return
        if lease.key is not None:
            self._warm[lease] = None
            self._warm.move_to_end(lease)
            if len(self._warm) > WARM_HOSTS:
                self._warm.popitem(last=False)
        if lease not in self._renewals:
            task = self._loop.create_task(
                self._run(lease), name="aiobulkhead lease", context=contextvars.Context()
            )
            self._renewals[lease] = _Renewal(task)
        elif lease.outgrown:
            self._renewals[lease].wake.set()

    async def settle(self) -> None:
        """Wait until first calls can be admitted, unless Redis is down or the cap is all in use."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._terms.lease + 2 * self._terms.timeout):
                for renewal in list(self._renewals.values()):
                    await renewal.settled.wait()

    async def stop(self) -> None:
        self._stopping = True
        for lease, renewal in self._renewals.items():
            lease.set_share(0)
            renewal.wake.set()
        # Each task hands its own share back, after any request of its own that is under way.
        tasks = [renewal.task for renewal in self._renewals.values()]
        if not tasks:
            return
        try:
            await asyncio.wait(tasks, timeout=2 * self._terms.timeout)
        finally:
            for task in tasks:
                task.cancel()
        await asyncio.wait(tasks)

    def _is_needed(self, lease: Lease) -> bool:
        if self._stopping:
            return False
        warm = lease.attached and (lease.key is None or lease in self._warm)
        return warm or lease is self._anchor or lease.in_use

    async def _run(self, lease: Lease) -> None:
        renewal, beat = self._renewals[lease], self._terms.beat
        account = Account(self._redis, self._name, self._terms, lease.key)
        try:
            while True:
                began, leaving = self._loop.time(), not self._is_needed(lease)
                renewal.wake.clear()
                grant = await self._renew(lease, account, leaving)
                if leaving and not self._is_needed(lease):
                    return
                if grant is None or not (grant.recovering or (grant.moving and not grant.share)):
                    renewal.settled.set()
                if not self._stopping:
                    await asyncio.sleep(beat / 10)  # however many calls come, no sooner than this
                if not (self._stopping or (grant and grant.moving)):
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout_at(began + beat):
                            await renewal.wake.wait()
        finally:
            lease.set_share(0)  # even if cancelled from outside: nothing would renew it
            renewal.settled.set()
            del self._renewals[lease]

    async def _renew(self, lease: Lease, account: Account, leaving: bool) -> Grant | None:
        terms = self._terms
        try:
            async with self._connections, asyncio.timeout(terms.timeout):
                sent = time.monotonic()
                grant = await account.renew(lease.report(leaving))
        except Exception as error:
            self._note_failure(error)
            return None
        if not self._stopping:
            # Stop short of the lease's end, so that the last calls are over when their slots go.
            good_until = sent + terms.lease - terms.timeout if terms.strict else math.inf
            lease.set_share(grant.share, good_until)
        self._note_success(grant)
        return grant

    def _note_failure(self, error: Exception) -> None:
        if self._failed_at is None:
            logger.warning(
                "shared limit %r: outage of Redis (%r); this process keeps its share until %s",
                *(self._name, error, "its lease ends" if self._terms.strict else "Redis is back"),
            )
        self._failed_at = time.monotonic()

    def _note_success(self, grant: Grant) -> None:
        # A lone reply from a struggling server does not end the outage.
        if self._failed_at is not None and time.monotonic() - self._failed_at > self._terms.timeout:
            self._failed_at = None
            logger.info("shared limit %r: Redis is back", self._name)
        if grant.cap < self._lowest_total:
            self._lowest_total = grant.cap
            logger.info(
                "shared limit %r: another process has total=%d, which applies while it runs",
                *(self._name, grant.cap),
            )
