"""The life of a request, as an adapter drives it: admitted, answered, its body seen, ended."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._journal import logger
from .._outcomes.waits import retry_after
from .._types import BulkheadFull, Outcome
from .loops import Loop
from .pause import pause
from .rate_limits import Claim
from .reply import Decoder, Reply
from .slots import Slot

NEVER_CLOSED = "a streamed response was never closed, and held its slot until now"
SWITCHING_PROTOCOLS = 101


class Outgoing(NamedTuple):
    """A request, whichever client made it."""

    host: str
    method: str
    target: str  # the path and the query
    headers: Mapping[str, str]
    body: bytes | None  # None if it is not in memory


@dataclass(frozen=True, slots=True)
class Rules:
    """What an adapter's calls have in common."""

    refusal: type[BulkheadFull]
    classify_response: Callable[[Any], Outcome | None] | None
    respect_retry_after: bool


class Call:
    """With no slot, as for a request whose key is None or one that has ended, it does nothing."""

    __slots__ = ("_claim", "_loop", "_reply", "_rules", "_sent", "_slot")

    def __init__(
        self,
        rules: Rules,
        slot: Slot | None,
        loop: Loop | None = None,
        sent: bytes = b"",
        claim: Claim | None = None,
    ) -> None:
        self._rules, self._slot, self._sent, self._claim = rules, slot, sent, claim
        self._reply: Reply | None = None
        self._loop = loop
        if loop is not None:
            loop.calls.add(self)

    async def admit(self) -> None:
        """The caller must `end` the call even if this raises."""
        if self._slot is not None:
            try:
                await self._slot.take()
            except BulkheadFull as full:
                raise self._as_the_clients_own(full) from None

    def admit_blocking(self) -> None:
        if self._slot is not None:
            try:
                self._slot.take_blocking()
            except BulkheadFull as full:
                raise self._as_the_clients_own(full) from None

    def _as_the_clients_own(self, full: BulkheadFull) -> BulkheadFull:
        return self._rules.refusal(full.name, full.limit, full.reason, full.retry_after)

    def answered(
        self,
        response: object,
        status: int,
        headers: Mapping[str, str],
        decode: Decoder | None = None,
    ) -> None:
        """The headers are in. `decode` undoes the content encoding, if `saw` gets raw bytes."""
        if (slot := self._slot) is None:
            return
        slot.ticket.stop_clock()
        verdict = self._verdict if self._rules.respect_retry_after else None
        chosen = self._classify(response, status) if self._rules.classify_response else None
        self._reply = Reply(slot.ticket, status, headers, self._sent, chosen, verdict, decode)
        if verdict and self._reply.undecided and self._claim is None:
            verdict(status, headers, b"", slot.ticket.outcome or Outcome.IGNORE)  # pause at once
        if status != SWITCHING_PROTOCOLS:  # a WebSocket's task goes on to unrelated work
            slot.offer()

    def _classify(self, response: object, status: int) -> Outcome | None:
        assert self._rules.classify_response is not None
        try:
            outcome = self._rules.classify_response(response)
            return None if outcome is None else Outcome(outcome)
        except Exception:
            logger.exception("classify_response failed on a %d; using the default", status)
            return None

    def _verdict(
        self, status: int, headers: Mapping[str, str], body: bytes, outcome: Outcome
    ) -> Outcome:
        if self._claim is not None:
            return self._claim.answered(status, headers, body, outcome)
        if outcome is Outcome.OVERLOAD and self._slot and (seconds := retry_after(headers, body)):
            pause(self._slot.runtime.limiter, seconds)
        return outcome

    @property
    def is_open(self) -> bool:
        return self._slot is not None

    @property
    def reply(self) -> Reply | None:
        """Between the headers and the end."""
        return self._reply

    def awaited(self) -> None:
        """The caller asks for the body."""
        if (reply := self._reply) is not None:
            reply.awaited()

    def saw(self, chunk: bytes) -> None:
        if (reply := self._reply) is not None:
            reply.saw(chunk)

    def end(self, exc: BaseException | None = None) -> None:
        """A second time does nothing. Safe on any thread."""
        slot, reply = self._slot, self._reply
        if slot is None:
            return
        try:
            if reply is not None:
                reply.close()
                # A body that breaks off undoes a success. A caller who stops reading does not.
                if isinstance(exc, Exception) and slot.ticket.outcome is Outcome.SUCCESS:
                    slot.ticket.outcome = slot.runtime.classify(exc, 0.0)
        finally:
            # Let go of it all, or a response that the user keeps would keep its host too.
            self._slot = self._reply = self._claim = None
            if self._loop is not None:
                self._loop.calls.discard(self)
                self._loop = None
            slot.leave(exc)

    def abandon(self) -> None:
        """End it for a reason that says nothing of the host. Safe in a finalizer."""
        if (slot := self._slot) is not None:
            slot.ticket.outcome = slot.ticket.outcome or Outcome.IGNORE
            self.end()
