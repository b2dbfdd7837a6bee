"""A FastAPI shop with one bulkhead for each dependency.

Payments is healthy, then slow, then healthy again, under steady traffic. While it is slow,
/charge answers 503 to what payments cannot take, and the other routes stay fast, although all
three share one pool of connections. Needs fastapi and uvicorn; everything runs on loopback.
"""

import asyncio
import socket
import statistics
import time
from contextlib import asynccontextmanager

import httpx
import uvicorn
from fastapi import FastAPI
from fastapi.responses import JSONResponse

from aiobulkhead import BulkheadFull, BulkheadGroup

# The shop.

bulkheads = BulkheadGroup(max_wait=0.1)  # long enough to absorb a burst
payments, catalogue, shipping = map(bulkheads.bulkhead, ("payments", "catalogue", "shipping"))
client = httpx.AsyncClient(trust_env=False, timeout=10)


@asynccontextmanager
async def lifespan(app):
    async with bulkheads, client:  # the group adjusts limits even while every call hangs
        yield


shop = FastAPI(lifespan=lifespan)


@shop.exception_handler(BulkheadFull)
async def busy(request, refusal):
    return JSONResponse({"error": f"{refusal.name} is busy"}, 503, {"Retry-After": "1"})


@shop.post("/charge")
async def charge():
    async with payments:
        return (await client.post("/payments")).raise_for_status().json()


@shop.get("/products")
async def products():
    async with catalogue:
        return (await client.get("/catalogue")).raise_for_status().json()


@shop.get("/delivery")
async def delivery():
    async with shipping:
        return (await client.get("/shipping")).raise_for_status().json()


# Its dependencies, with three workers each.

backend = FastAPI()
workers = {name: asyncio.Semaphore(3) for name in bulkheads}
seconds_a_call = dict.fromkeys(bulkheads, 0.02)


@backend.api_route("/{name}", methods=["GET", "POST"])
async def work(name: str):
    async with workers[name]:
        await asyncio.sleep(seconds_a_call[name])
    return {"from": name}


# Its customers.

PHASES = (
    ("healthy", 3, 0.02),
    ("slow", 12, 0.6),
    ("recovered", 6, 0.02),
)  # seconds, payments' pace
ROUTES = (("POST", "/charge", 15), ("GET", "/products", 4), ("GET", "/delivery", 2))  # a second


async def traffic(customers, phase, seconds, method, path, rate):
    async def request(delay):
        await asyncio.sleep(delay)
        began = time.monotonic()
        reply = await customers.request(method, path)
        return reply.status_code, time.monotonic() - began

    replies = await asyncio.gather(*(request(n / rate) for n in range(seconds * rate)))
    served = [latency for status, latency in replies if status == 200]
    refused = sum(status == 503 for status, _ in replies)
    median = statistics.median(served or [0]) * 1000
    return f"{phase:10} {path:10} {len(replies):5} {len(served):5} {refused:5} {median:10.0f}"


@asynccontextmanager
async def serving(app):
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_keep_alive=60))
    # Named as TCP, or asyncio leaves Nagle's delay on, which adds 40 ms to every reply.
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        task = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await task


async def main():
    async with (
        serving(backend) as client.base_url,
        serving(shop) as url,
        httpx.AsyncClient(base_url=url, trust_env=False, timeout=30) as customers,
    ):
        print("payments   route       sent   200   503  median ms")
        for phase, seconds, pace in PHASES:
            seconds_a_call["payments"] = pace
            rows = await asyncio.gather(*(traffic(customers, phase, seconds, *r) for r in ROUTES))
            print(*rows, f"  {payments}", sep="\n", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
