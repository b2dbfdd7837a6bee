"""A request that may go to any of several endpoints. Once admitted, it is like any other."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from ..._bulkhead import runtime_of
from ..._engine.balancing.health import ErrorMeaning
from ..._outcomes.waits import retry_after
from ..._runtime.call import BalancedCall
from ..._types import BulkheadFull, Outcome
from ..call import ClientSettings, HttpCall
from ..rate_limits import Claim
from ..reply import Decoder
from .directory import Destination

KEY_REJECTED = (401, 402, 403)


class Candidate(NamedTuple):
    """An endpoint, and what the request has made ready for it."""

    destination: Destination
    claim: Claim | None
    caller: Hashable


class EndpointCall(HttpCall):
    def __init__(
        self,
        settings: ClientSettings,
        balanced: BalancedCall,
        candidates: list[Candidate],
        rest: str,
        body: bytes | None,
    ) -> None:
        """`candidates` are in the order of the call's options. `rest` follows the prefix."""
        super().__init__(settings, sent=body)
        self._balanced: BalancedCall | None = balanced
        self._candidates, self._has_others, self._rest = candidates, len(candidates) > 1, rest
        self._request = self._forwarded = None

    async def admit(self) -> None:
        assert self._balanced is not None
        try:
            await self._balanced.admit()
        except BulkheadFull as full:
            raise self._as_the_clients_own(full) from None
        self._settle(self._balanced)

    def admit_blocking(self) -> None:
        assert self._balanced is not None
        try:
            self._balanced.admit_blocking()
        except BulkheadFull as full:
            raise self._as_the_clients_own(full) from None
        self._settle(self._balanced)

    def _settle(self, balanced: BalancedCall) -> None:
        index, self._call = balanced.chosen()
        (bulkhead, self._forwarder), self._claim, self._caller = self._candidates[index]
        self._limiter, self._candidates = runtime_of(bulkhead).limiter, []

    def addressed(self, request: Any) -> Any:
        self._request = request
        self._forwarded = self._forwarder.request(request, self._rest, self._sent is not None)
        return self._forwarded

    def answered(
        self, response: Any, status: int, headers: Mapping[str, str], decode: Decoder | None = None
    ) -> None:
        self._forwarder.restore(response, self._forwarded)
        self._forwarded = None
        if 400 <= status < 500 and self._balanced is not None:
            is_our_key = self._forwarder.has_own_credentials and status in KEY_REJECTED
            self._balanced.judge_answer(
                ErrorMeaning.UNUSABLE if is_our_key else ErrorMeaning.DECLINED
            )
        super().answered(response, status, headers, decode)

    def _review(
        self, status: int, headers: Mapping[str, str], body: bytes, outcome: Outcome
    ) -> Outcome:
        if status >= 500 and self._has_others and not retry_after(headers, body):
            # Its probes deal with an outage. Taken for a rate limit too, that would outlast itself.
            super()._review(status, headers, body, Outcome.FAILURE)
            return outcome
        return super()._review(status, headers, body, outcome)

    def end(self, exc: BaseException | None = None) -> None:
        request, self._request, self._forwarded, self._balanced = self._request, None, None, None
        if exc is not None and request is not None:
            self._forwarder.hide(exc, request)
        super().end(exc)
