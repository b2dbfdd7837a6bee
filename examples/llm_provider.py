"""A stand-in for the OpenAI and Anthropic APIs on loopback, for the demo in llm_batch.py.

It shouts each prompt back. It has a quota of requests and one of tokens, which it states in each
provider's headers, and a limit on calls at once, which it does not state. Needs aiohttp.
"""

import asyncio
import math
import socket
import time
from datetime import UTC, datetime, timedelta
from typing import Self

from aiohttp import web


class Bucket:
    def __init__(self, size: int, seconds: float) -> None:
        self.size, self.rate = size, size / seconds
        self.level, self.filled_at = float(size), time.monotonic()

    def seconds_until(self, level: float) -> float:
        now = time.monotonic()
        self.level = min(self.size, self.level + (now - self.filled_at) * self.rate)
        self.filled_at = now
        return max(0.0, (level - self.level) / self.rate)

    def headers(self, unit: str, anthropic: bool) -> dict[str, str]:
        reset = self.seconds_until(self.size)
        figures = {"limit": str(self.size), "remaining": str(int(self.level))}
        if anthropic:
            figures["reset"] = (datetime.now(UTC) + timedelta(seconds=reset)).isoformat()
            return {f"anthropic-ratelimit-{unit}-{name}": text for name, text in figures.items()}
        figures["reset"] = f"{math.ceil(reset * 1000)}ms"
        return {f"x-ratelimit-{name}-{unit}": text for name, text in figures.items()}


class Provider:
    def __init__(
        self,
        requests: int = 200,
        tokens: int = 200_000,
        per: float = 2.0,
        at_once: int = 40,
        seconds: float = 0.3,
    ) -> None:
        self.buckets = {"requests": Bucket(requests, per), "tokens": Bucket(tokens, per)}
        self.at_once, self.seconds = at_once, seconds
        self.busy = self.refused = 0

    async def __aenter__(self) -> Self:
        listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._server = web.ServerRunner(web.Server(self.handle), shutdown_timeout=0.1)
        await self._server.setup()
        await web.SockSite(self._server, listener, backlog=1024).start()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._server.cleanup()

    async def handle(self, request: web.BaseRequest) -> web.Response:
        anthropic = request.path.endswith("/messages")
        prompt = (await request.json())["messages"][0]["content"]
        cost = {"requests": 1, "tokens": len(prompt) // 4 + 1}
        wait = max(bucket.seconds_until(cost[unit]) for unit, bucket in self.buckets.items())
        admitted = not wait and self.busy < self.at_once
        headers = {}
        for unit, bucket in self.buckets.items():
            bucket.level -= cost[unit] if admitted else 0
            headers |= bucket.headers(unit, anthropic)
        if not admitted:
            self.refused += 1
            headers["retry-after-ms"] = str(math.ceil(1000 * (wait or 0.2)))
            error = {"type": "error", "error": {"type": "rate_limit_error", "message": "slow down"}}
            return web.json_response(error, status=429, headers=headers)
        self.busy += 1
        try:
            text = await self.answer(prompt)
        finally:
            self.busy -= 1
        if anthropic:
            return web.json_response({"content": [{"type": "text", "text": text}]}, headers=headers)
        return web.json_response({"choices": [{"message": {"content": text}}]}, headers=headers)

    async def answer(self, prompt: str) -> str:
        await asyncio.sleep(self.seconds)
        return prompt.upper()
