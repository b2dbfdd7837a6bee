"""The life of a request, as an adapter drives it: admitted, answered, its body seen, ended."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from .._engine.limiter import Limiter
from .._journal import logger
from .._outcomes.waits import retry_after
from .._runtime.call import Call
from .._types import BulkheadFull, Outcome
from .lending import Lenders
from .pause import pause
from .rate_limits import Claim
from .reply import Decoder, Reply, streaming_type

NEVER_CLOSED = "a streamed response was never closed, and held its slot until now"
SWITCHING_PROTOCOLS = 101


@dataclass(frozen=True, slots=True)
class ClientSettings:
    """What an adapter's calls have in common."""

    refusal: type[BulkheadFull]
    classify_response: Callable[[Any], Outcome | None] | None
    respect_retry_after: bool
    lenders: Lenders


class HttpCall:
    """With no call, as for a request that bypasses the limit or has ended, it does nothing."""

    __slots__ = ("_call", "_caller", "_claim", "_limiter", "_sent", "_settings", "reply")

    def __init__(
        self,
        settings: ClientSettings,
        call: Call | None = None,
        limiter: Limiter | None = None,
        caller: Hashable = None,
        sent: bytes | None = None,
        claim: Claim | None = None,
    ) -> None:
        self._settings, self._caller, self._sent, self._claim = settings, caller, sent, claim
        self._call, self._limiter = call, limiter
        self.reply: Reply | None = None  # until the end, if there is more to learn from it

    @property
    def is_open(self) -> bool:
        return self._call is not None

    async def admit(self) -> None:
        if self._call is not None and not self._call.try_admit():
            try:
                await self._call.wait()
            except BulkheadFull as full:
                raise self._as_the_clients_own(full) from None

    def admit_blocking(self) -> None:
        if self._call is not None:
            try:
                self._call.admit_blocking()
            except BulkheadFull as full:
                raise self._as_the_clients_own(full) from None

    def addressed(self, request: Any) -> Any:
        """The request to send, now that it is admitted."""
        return request

    def answered(
        self,
        response: object,
        status: int,
        headers: Mapping[str, str],
        decode: Decoder | None = None,
    ) -> None:
        """The headers are in. `decode` undoes the content encoding, if `saw` gets raw bytes."""
        call, settings = self._call, self._settings
        if call is None:
            return
        call.answered(Outcome.SUCCESS)  # which stops the clock, and for most responses is all
        chosen = self._classify(response, status) if settings.classify_response else None
        if status >= 400 or chosen or self._claim or streaming_type(headers):
            review = self._review if settings.respect_retry_after else None
            self.reply = Reply(call, status, headers, self._sent, chosen, review, decode)
            if review and self.reply.undecided and self._claim is None:
                review(status, headers, b"", call.outcome or Outcome.IGNORE)  # pause at once
        if status != SWITCHING_PROTOCOLS:  # a WebSocket's task goes on to unrelated work
            settings.lenders.offer(self._caller, call)

    def awaited(self) -> None:
        """The caller asks for the body."""
        if (reply := self.reply) is not None:
            reply.awaited()

    def saw(self, chunk: bytes) -> None:
        if (reply := self.reply) is not None:
            reply.saw(chunk)

    def end(self, exc: BaseException | None = None) -> None:
        """Safe on any thread, and also after a refusal."""
        call, reply = self._call, self.reply
        if call is None:
            return
        try:
            if reply is not None:
                reply.close()
            # A body that breaks off undoes a success. A caller who stops reading does not.
            if isinstance(exc, Exception) and call.outcome is Outcome.SUCCESS:
                call.failed(exc)
        finally:
            # Let go of it all, or a response that the user keeps would keep its host too.
            self._call = self._limiter = self.reply = self._claim = None
            self._settings.lenders.withdraw(self._caller, call)
            call.end(exc)

    def abandon(self, exc: BaseException | None = None) -> None:
        """End it for a reason that says nothing of the host. Safe in a finalizer."""
        if (call := self._call) is not None:
            call.answered(call.outcome or Outcome.IGNORE)
            self.end(exc)

    def _as_the_clients_own(self, full: BulkheadFull) -> BulkheadFull:
        return self._settings.refusal(full.name, full.limit, full.reason, full.retry_after)

    def _classify(self, response: object, status: int) -> Outcome | None:
        assert self._settings.classify_response is not None
        try:
            outcome = self._settings.classify_response(response)
            return None if outcome is None else Outcome(outcome)
        except Exception:
            logger.exception("classify_response failed on a %d; using the default", status)
            return None

    def _review(
        self, status: int, headers: Mapping[str, str], body: bytes, outcome: Outcome
    ) -> Outcome:
        """Act on the quotas or the pause that a response states. Returns what the policy hears."""
        if self._claim is not None:
            return self._claim.answered(status, headers, body, outcome)
        limiter = self._limiter
        if outcome is Outcome.OVERLOAD and limiter and (seconds := retry_after(headers, body)):
            pause(limiter, seconds)
        return outcome
