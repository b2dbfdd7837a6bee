"""An adaptive concurrency limiter for Python: asyncio, trio and threads."""

from typing import TYPE_CHECKING

from ._batch.batch import Batch
from ._batch.progress import BatchStats
from ._bulkhead import Bulkhead
from ._engine.quota import Quota
from ._group import BulkheadGroup
from ._http.endpoints.endpoint import Endpoint
from ._permit import Permit
from ._policies.aimd import AIMD
from ._policies.auto import Auto
from ._policies.fixed import Fixed
from ._policies.pid import PID
from ._policies.protocol import Controller, Decision, Load, Policy
from ._types import Adjustment, BulkheadFull, Outcome, Priority, Reason, Stats, is_refusal

if TYPE_CHECKING:
    from .httpx import BulkheadTransport
else:

    def __getattr__(name: str) -> object:
        # Loaded on first use: importing httpx would break a later httpx2.alias_httpx().
        if name == "BulkheadTransport":
            from .httpx import BulkheadTransport

            return BulkheadTransport
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "AIMD",
    "PID",
    "Adjustment",
    "Auto",
    "Batch",
    "BatchStats",
    "Bulkhead",
    "BulkheadFull",
    "BulkheadGroup",
    "BulkheadTransport",
    "Controller",
    "Decision",
    "Endpoint",
    "Fixed",
    "Load",
    "Outcome",
    "Permit",
    "Policy",
    "Priority",
    "Quota",
    "Reason",
    "Stats",
    "is_refusal",
]
