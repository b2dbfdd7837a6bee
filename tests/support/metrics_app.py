"""An instrumented ASGI service for gunicorn to run in several workers."""

import asyncio
import os

from prometheus_client import CollectorRegistry, make_asgi_app
from prometheus_client.multiprocess import MultiProcessCollector

from aiobulkhead import Bulkhead, BulkheadGroup, Fixed, Quota
from aiobulkhead.asgi import BulkheadMiddleware
from aiobulkhead.prometheus import instrument

group = BulkheadGroup(initial_limit=10, policy=Fixed())
llm = Bulkhead("llm", quotas=[Quota(1, per=3600)])
trial = Bulkhead("trial", enforce=False)
trial.pin(0)
for source in (group, llm, trial):
    instrument(source)
group.bulkhead("asgi")
MultiProcessCollector(registry := CollectorRegistry())
metrics = make_asgi_app(registry)


async def service(scope, receive, send):
    """Answers with its pid. "/hold" then keeps its slot until the client leaves."""
    if scope["type"] != "http":
        return
    if scope["path"] == "/metrics":
        return await metrics(scope, receive, send)
    if scope["path"] == "/llm":
        async with trial, llm:
            await asyncio.sleep(0)
    holds = scope["path"] == "/hold"
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": b"%d\n" % os.getpid(), "more_body": holds})
    while holds and (await receive())["type"] != "http.disconnect":
        pass


app = BulkheadMiddleware(service, group=group, exempt="/metrics")
