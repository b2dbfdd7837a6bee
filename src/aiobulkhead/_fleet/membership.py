"""A process's part in one fleet: its holders, and the renewer that runs while it is entered."""

import asyncio
import copy
import threading
import time
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence

from .._engine.quota import Quota
from .._journal import logger
from .._runtime.fork import after_fork
from .._runtime.runtime import Runtime
from .drivers import TaskDriver, ThreadDriver
from .holder import Lease, LeaseHolder
from .ledger import RedisLedger
from .quota import QuotaLease
from .renewer import Renewer
from .slots import SlotLease

Driver = TaskDriver | ThreadDriver


class Membership:
    def __init__(self, ledger: RedisLedger, total: int | None, quotas: Sequence[Quota]) -> None:
        self._ledger, self._total, self._quotas = ledger, total, quotas
        self._holders: weakref.WeakSet[LeaseHolder] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._driver: Driver | None = None
        self._entered = self._warned = False
        self._inherited = False  # the block was entered by a parent, before it forked
        # Inherited objects, kept because their finalizers would close the parent's connections.
        self._parents: list[object] = []
        # Leased on entry, so that a bulkhead made inside the block has a share from its first call.
        self._anchor = self._new_holder(None)
        after_fork(self)

    def attach(self, runtime: Runtime, member: str | None) -> None:
        if member is None and self._anchor.attach(runtime):
            return
        holder = self._new_holder(member)
        holder.attach(runtime)
        holder.last_call = time.monotonic()
        if self._entered or self._inherited or self._driver is not None:
            self._on_demand(holder)

    def enter(self) -> Driver | None:
        """Start to lease shares. Returns what to wait on for the first ones."""
        with self._lock:
            if self._entered:
                raise RuntimeError(f"shared limit {self._ledger.name!r} has already been entered")
            if (driver := self._running_driver()) is None:
                raise RuntimeError(
                    f"shared limit {self._ledger.name!r} was entered before a fork, and its client"
                    " cannot be parted from the parent's; make a new client and SharedLimit here"
                )
            self._entered = True
            return driver

    def leave(self) -> Driver | None:
        """Returns what must be stopped."""
        with self._lock:
            driver, self._driver = self._driver, None
            self._entered = self._inherited = False
            return driver

    def forked(self) -> None:
        """The shares stay with the parent. A child leases its own, from its first call."""
        self._lock = threading.RLock()
        self._inherited, self._entered = self._inherited or self._entered, False
        self._warned = False
        if self._driver is not None:
            self._driver.renewer.abandon()
            self._parents.append(self._driver)
            self._driver = None
        for holder in self._holders:
            holder.forked()

    def _new_holder(self, member: str | None) -> LeaseHolder:
        holder = LeaseHolder(member, self._on_demand)
        holder.leases = list(self._leases(holder))
        holder.renewing_thread = self._renewing_thread
        with self._lock:
            self._holders.add(holder)
        return holder

    def _leases(self, holder: LeaseHolder) -> Iterator[Lease]:
        ledger, seen = self._ledger, Counter[tuple[float, str]]()
        if self._total is not None:
            yield SlotLease(holder, ledger.key("shares", holder.member), ledger.terms, self._total)
        # Processes mean the same quota when unit and period are the same, whatever their limits.
        for quota in sorted(self._quotas, key=lambda quota: quota.limit):
            per, unit = quota.per, "calls" if quota.unit is None else f"unit-{quota.unit}"
            seen[per, unit] += 1
            key = ledger.key("quota", unit, f"{per:.12g}", str(seen[per, unit]), holder.member)
            yield QuotaLease(holder, key, ledger.terms, quota)

    def _on_demand(self, holder: LeaseHolder) -> None:
        with self._lock:
            driver = self._driver_for_a_call()
        if driver is None:
            self._warn_of_no_block()
        else:
            driver.renewer.announce(holder)
            driver.wake()

    def _driver_for_a_call(self) -> Driver | None:
        return self._running_driver() if self._entered or self._inherited else None

    def _warn_of_no_block(self) -> None:
        if not self._warned:
            self._warned = True
            logger.warning(
                "shared limit %r grants no share outside `%s SharedLimit(...)`%s, so calls wait or"
                " are refused until it is entered; SharedLimit.from_url(...) needs no block",
                *(self._ledger.name, "with" if self._ledger.blocking else "async with"),
                " (a forked process must enter one of its own)" if self._inherited else "",
            )

    def _renewing_thread(self) -> int | None:
        return None if (driver := self._driver) is None else driver.loop_thread

    def _running_driver(self) -> Driver | None:
        """It is started here on entry, after a fork, and if something has cancelled its task."""
        if self._driver is None or not self._driver.running:
            if self._ledger.blocking:
                self._driver = ThreadDriver(self._ledger, self._new_renewer())
                self._driver.start()  # only once it is kept, since under gevent this yields
            elif self._may_use_this_loop():
                self._driver = TaskDriver(self._ledger, self._new_renewer())
            else:
                return None
        return self._driver

    def _new_renewer(self) -> Renewer:
        return Renewer(self._ledger.name, self._ledger.terms, self._anchor, list(self._holders))

    def _may_use_this_loop(self) -> bool:
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            return False
        if self._entered:
            return isinstance(self._driver, TaskDriver) and self._driver.loop is loop
        return not self._inherited or self._part_from_parents_connections()

    def _part_from_parents_connections(self) -> bool:
        """redis-py's blocking clients do this by themselves, and its async ones do not."""
        redis = self._ledger.redis
        pool = getattr(redis, "connection_pool", None)  # a Cluster client has none
        if pool is None or redis.single_connection_client:
            return False
        self._parents.append(copy.copy(pool))
        pool.reset()
        return True
