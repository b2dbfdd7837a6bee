"""What the built-in policies are told beyond the public protocol: kinds, sizes and streams."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from .._types import Outcome
from .protocol import Controller, Load


class AdmittedCall(Protocol):
    """An admitted call. It is the caller's live permit, so copy from it and do not keep it."""

    kind: str | None  # comes from outside: whoever keeps figures by kind bounds them
    began: float
    concurrency: int  # calls in flight when it was admitted, itself included
    latency: float | None  # None until the answer, or a stream's first chunk, has come
    unreachable: bool  # it failed because no connection could be made


@dataclass(slots=True)
class DetailedLoad(Load):
    calls: Callable[[], Iterable[AdmittedCall]]  # those in flight; takes time in proportion
    in_flight_by_kind: Mapping[str | None, int]
    blocked_by_kind: Mapping[str | None, int]  # since the last tick, by the kind's own limit


@runtime_checkable
class DetailedController(Controller, Protocol):
    """A controller whose `observe` is called in place of `record`, and that gets `DetailedLoad`."""

    @property
    def kind_limits(self) -> Mapping[str | None, int]:
        """The kinds that are held below the bulkhead's limit. Read after each tick."""

    @property
    def baseline(self) -> float | None:
        """The unloaded latency in seconds, once it is known."""

    def observe(self, call: AdmittedCall, latency: float, held: float, outcome: Outcome) -> None:
        """Take note of a finished call. Calls that ended in `IGNORE` are left out."""


@runtime_checkable
class GapController(Protocol):
    """A controller that can tell when one call at a time is still too many."""

    @property
    def wants_fewer(self) -> bool:
        """Whether calls queue, are pushed back or cannot connect even at a limit of 1.

        Read after each tick. With `min_limit=0`, the bulkhead then leaves gaps between calls.
        """
