"""The membership behind `SharedLimit.from_url`: a call starts it, and it stops at exit."""

from .._engine.warm_up import WarmUp
from .drivers import ThreadDriver
from .exits import at_exit
from .holder import LeaseHolder
from .membership import Driver, Membership


class AutomaticMembership(Membership):
    """Its client is a blocking one. `with` blocks are optional, and any number may be open."""

    _blocks = 0
    _is_stopping = False  # no second renewer may start while the first hands the shares back

    def enter(self) -> Driver | None:
        with self._lock:
            self._blocks += 1
            return self._driver_for_a_call()

    def leave(self) -> None:
        with self._lock:
            self._blocks = max(0, self._blocks - 1)  # a forked child leaves its parent's too
            if self._blocks:
                return
        self.give_back()

    def give_back(self) -> None:
        """Return the shares, and wait for that. Calls that wait, or come later, lease new ones."""
        with self._lock:
            driver, self._driver = self._driver, None
            if not isinstance(driver, ThreadDriver):
                return
            self._is_stopping = True
        try:
            driver.stop()
        finally:
            with self._lock:
                self._is_stopping, holders = False, list(self._holders)
        for holder in holders:
            if (limiter := holder.limiter()) is not None and limiter.wanted_by:
                self._on_demand(holder)

    def close(self) -> None:
        """Nothing can make another call. Safe in a finalizer, since it takes no lock."""
        if (driver := self._driver) is not None:
            driver.renewer.stopping = True
            driver.wake()

    def forked(self) -> None:
        super().forked()
        self._blocks, self._is_stopping = 0, False

    def _new_holder(self, member: str | None) -> LeaseHolder:
        holder = super()._new_holder(member)
        holder.warm_up = WarmUp(self._ledger.terms.time_to_settle, holder.note_call)
        return holder

    def _driver_for_a_call(self) -> Driver | None:
        if self._is_stopping:
            return None
        if self._driver is None:
            at_exit(self.give_back)
        return self._running_driver()

    def _warn_of_no_block(self) -> None:
        """It needs none. A call that came while it was stopping is seen to by `give_back`."""
