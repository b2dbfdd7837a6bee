"""Run a batch of prompts through the openai SDK as fast as the provider allows.

The provider is a local stand-in that answers 429 beyond a number of calls at once. The job is
not told that number. Needs: pip install openai aiohttp tqdm
"""

import asyncio
import socket

import openai
from aiohttp import web
from tqdm import tqdm

from aiobulkhead import Bulkhead

PROMPTS = 1000


class Provider:
    CAPACITY, SECONDS = 40, 0.3

    def __init__(self) -> None:
        self.busy = self.refused = 0

    async def __call__(self, request: web.BaseRequest) -> web.Response:
        prompt = (await request.json())["messages"][0]["content"]
        if self.busy >= self.CAPACITY:
            self.refused += 1
            error = {"error": {"message": "too many requests"}}
            return web.json_response(error, status=429, headers={"retry-after-ms": "200"})
        self.busy += 1
        await asyncio.sleep(self.SECONDS)
        self.busy -= 1
        return web.json_response({"choices": [{"message": {"content": prompt.upper()}}]})


async def run_batch(client: openai.AsyncOpenAI) -> int:
    """Returns how many prompts were answered."""

    async def ask(prompt: str) -> str | None:
        messages = [{"role": "user", "content": prompt}]
        reply = await client.chat.completions.create(model="small", messages=messages)
        return reply.choices[0].message.content

    bulkhead, answered = Bulkhead("small"), 0
    prompts = (f"prompt {number}" for number in range(PROMPTS))
    with tqdm(total=PROMPTS, unit="prompt") as progress:
        async with bulkhead.map(ask, prompts, retries=8) as replies:
            async for reply in replies:
                answered += reply == f"PROMPT {answered}"  # in the order of the prompts
                progress.set_postfix(limit=bulkhead.limit, refresh=False)
                progress.update()
    return answered


async def main() -> None:
    provider, listener = Provider(), socket.create_server(("127.0.0.1", 0))
    server = web.ServerRunner(web.Server(provider))
    await server.setup()
    await web.SockSite(server, listener).start()

    # The SDK's own retries would sleep inside a slot, and hide each 429 from the bulkhead.
    async with openai.AsyncOpenAI(
        base_url=f"http://127.0.0.1:{listener.getsockname()[1]}",
        api_key="none",
        max_retries=0,
        http_client=openai.DefaultAsyncHttpxClient(trust_env=False),
    ) as client:
        answered = await run_batch(client)
    await server.cleanup()
    print(f"{answered} of {PROMPTS} prompts answered")
    print(
        f"{provider.refused} requests refused by a provider that takes {provider.CAPACITY} at once"
    )


if __name__ == "__main__":
    asyncio.run(main())
