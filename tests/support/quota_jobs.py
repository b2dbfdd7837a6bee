"""A job for each kind of provider, and the least time in which it can be done."""

import asyncio
import json
import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from email.utils import formatdate
from functools import partial
from random import Random
from typing import NamedTuple

import httpx

from . import quota_servers as servers
from .quota_servers import (
    AlignedWindow,
    FixedWindow,
    Provider,
    SlidingLog,
    SlidingWindow,
    TokenBucket,
    WithHidden,
    client_of,
    provider_time,
)

DAY = 86400
TRIES = 3  # as the LLM SDKs make


class Item(NamedTuple):
    url: str
    model: str = ""
    key: str = ""
    prompt: int = 0  # tokens
    timed: bool = True  # or else it is only there to keep another quota spent

    def request(self):
        body = {"model": self.model, "max_tokens": 100, "prompt": "word" * self.prompt}
        return httpx.Request(
            "POST",
            f"http://api.test{self.url}",
            headers={"Authorization": self.key} if self.key else {},
            content=json.dumps(body) if self.model else b"",
            extensions={"item": self},
        )


@dataclass
class Site:
    """Has one provider, and so one quota, for each value of `scope`."""

    make: Callable[[object], Provider]
    scope: Callable[[Item], object] = lambda item: None
    # Replies that stand in for the provider's, by the number of the request.
    faults: dict[int, Callable[[Provider], httpx.Response]] = field(default_factory=dict)
    providers: dict = field(default_factory=dict)
    requests: int = 0

    def provider_of(self, item):
        if (scope := self.scope(item)) not in self.providers:
            self.providers[scope] = self.make(scope)
        return self.providers[scope]

    async def __call__(self, request):
        provider, self.requests = self.provider_of(request.extensions["item"]), self.requests + 1
        if fault := self.faults.get(self.requests):
            await asyncio.sleep(0.02)
            return fault(provider)
        return await provider(request)


class Outcome(NamedTuple):
    seconds: float  # until the last timed item was served
    refused: int  # requests for timed items, the first wave's aside
    lost: int  # timed items that took more than three tries


@dataclass
class Job:
    site: Callable[[], Site]
    items: list[Item]
    workers: int | None = None  # by default, all the items are in one `gather`

    async def run(self, seed=0, deadline=None, **options):
        """Each item is tried until it is served, with Retry-After or else the SDKs' back-off.

        A job that outlasts `deadline` seconds is stopped, and takes an infinite time.
        """
        client, _ = client_of(self._site(seed), **options)
        rng, began = Random(seed), time.monotonic()
        first_wave = min(100, self.workers or 100, len(self.items))
        sent = refused = lost = 0

        async def serve(item):
            nonlocal sent, refused, lost
            sent += item.timed
            blind, tries = sent <= first_wave, 0
            while not (response := await client.send(item.request())).is_success:
                refused, tries, blind = refused + (item.timed and not blind), tries + 1, False
                lost += tries == TRIES and item.timed
                backoff = 0.5 * 2 ** min(tries - 1, 7) * rng.uniform(0.75, 1)
                await asyncio.sleep(float(response.headers.get("retry-after", backoff)))

        try:
            await asyncio.wait_for(self._serve_all(serve), deadline)
        except TimeoutError:
            return Outcome(math.inf, refused, lost)
        return Outcome(time.monotonic() - began, refused, lost)

    async def least_time(self, seed=0):
        """Of a client that sees inside the provider, and sends each item as soon as it has room."""
        site, began, turns = self._site(seed), time.monotonic(), defaultdict(asyncio.Lock)

        async def serve(item):
            provider = site.provider_of(item)
            cost = provider.cost(len(item.request().content) // 4)
            async with turns[id(provider)]:
                while wait := provider.quota.wait(cost):
                    await asyncio.sleep(wait + 1e-6)
                provider.quota.take(cost)
            await asyncio.sleep(0.011 + provider.latency * provider.rng.lognormvariate(-0.125, 0.5))

        await self._serve_all(serve)
        return time.monotonic() - began

    def _site(self, seed):
        site = self.site()
        make = site.make
        return replace(site, make=lambda scope: replace(make(scope), rng=Random(f"{seed} {scope}")))

    async def _serve_all(self, serve):
        timed = iter([item for item in self.items if item.timed])
        others = [asyncio.create_task(serve(item)) for item in self.items if not item.timed]
        if others:
            await asyncio.sleep(1)  # so that their quota is known to be spent

        async def work():
            for item in timed:
                await serve(item)

        await asyncio.gather(*(work() for _ in range(self.workers or len(self.items))))
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)


def one_quota(quota, headers, faults=(), **options):
    """`quota` makes the quota, which every request spends."""
    return lambda: Site(lambda _: Provider(quota(), headers, **options), faults=dict(faults))


def quota_for_each(scope, quota, headers, **options):
    """`quota` makes one for each value of `scope`."""
    return lambda: Site(lambda name: Provider(quota(name), headers, **options), scope)


def pages(count, url="/items/{}"):
    return [Item(url.format(1000 + n)) for n in range(count)]


def prompts(count, models=("m",), keys=("k",)):
    rng = Random(count)
    sizes = [int(1000 * rng.lognormvariate(-0.125, 0.5)) for _ in range(count)]
    return [
        Item("/v1/chat", models[n % len(models)], keys[n % len(keys)], size)
        for n, size in enumerate(sizes)
    ]


def beside(spent, healthy):
    return [item._replace(timed=False) for item in spent] + healthy


def word(n):
    return "".join(chr(ord("a") + int(digit)) for digit in str(n)) + "x"


def by_tokens(prompt):
    return max(prompt, 100)


def _unavailable(provider):
    return httpx.Response(503, headers=provider.headers(provider.quota))


def _secondary_limit(provider):
    return httpx.Response(403, headers=provider.headers(provider.quota) | {"Retry-After": "5"})


def _spent(status, age=0, reset=3600):
    def reply(provider):
        then = provider_time() - age
        false = {"X-RateLimit-remaining": "0", "X-RateLimit-reset": str(int(then + reset))}
        headers = provider.headers(provider.quota) | false | {"Date": formatdate(then)}
        return httpx.Response(status, headers=headers)

    return reply


def _hourly(used=0):
    return lambda: FixedWindow(5000, 3600, time.monotonic() + 3600, used)


def _hugging_face():
    def make(policy):
        quota = FixedWindow(50 if policy == "api" else 3000, 300)
        return Provider(quota, partial(servers.ietf, policy=policy))

    return Site(make, lambda item: "api" if item.url.startswith("/api/") else "resolvers")


def _small_if(name, small):
    return lambda scope: FixedWindow(*(small if scope == name else (10**6, 60)))


LLM = {"latency": 2, "retry_after": True}
ROUTES = [Item(f"/{word(n % 12)}/{word(n % 35)}") for n in range(600)]
CHANNELS = [Item(f"/channels/{1000 + n % 40}/messages") for n in range(600)]

JOBS = {
    # One quota is spent, and the timed items do not need it.
    "X, beside a spent endpoint": Job(
        quota_for_each(lambda item: item.url, lambda _: FixedWindow(300, 900), servers.x),
        beside([Item("/2/tweets/search")] * 400, [Item("/2/users/me")] * 200),
        workers=5,
    ),
    "Discord, beside a spent channel": Job(
        quota_for_each(
            lambda item: item.url, lambda _: FixedWindow(5, 600), servers.discord, retry_after=True
        ),
        beside([Item("/channels/1/messages")] * 20, pages(200, "/channels/{}/messages")),
        workers=5,
    ),
    "Hugging Face, beside a spent policy": Job(
        _hugging_face,
        beside(
            [Item(f"/api/{word(n % 6)}") for n in range(80)], pages(200, "/org/model/resolve/{}")
        ),
        workers=5,
    ),
    "Retry-After, beside a refused model": Job(
        quota_for_each(lambda item: item.model, _small_if("big", (5, 60)), servers.silent, **LLM),
        beside(prompts(40, ["big"]), prompts(400)),
        workers=20,
    ),
    "Slack, beside a refused method": Job(
        quota_for_each(
            lambda item: item.url, _small_if("/api/users.list", (5, 60)), servers.silent, **LLM
        ),
        beside([Item("/api/users.list")] * 40, [Item("/api/chat.postMessage")] * 400),
        workers=20,
    ),
    # Many scopes, with a quota each or with one between them.
    "Discord, 40 channels": Job(
        quota_for_each(
            lambda item: item.url, lambda _: FixedWindow(3, 10), servers.discord, retry_after=True
        ),
        CHANNELS,
    ),
    "one window, 420 routes": Job(one_quota(lambda: FixedWindow(100, 60), servers.x), ROUTES),
    "one window, 5 keys": Job(
        one_quota(lambda: FixedWindow(100, 60), servers.ietf), prompts(600, keys="abcde")
    ),
    "OpenAI, 3 models on a project's quota": Job(
        one_quota(
            lambda: TokenBucket(100_000, 60),
            partial(servers.openai, unit="project-tokens"),
            cost=by_tokens,
            **LLM,
        ),
        prompts(600, "abc"),
    ),
    "Retry-After, one limit for 12 routes": Job(
        one_quota(lambda: FixedWindow(100, 30), servers.silent, retry_after=True),
        [Item(f"/{word(n % 12)}") for n in range(600)],
    ),
    # A false reason to wait.
    "GitHub, a 503 with 450 left": Job(
        one_quota(_hourly(4550), servers.github, {2: _unavailable}), pages(200), workers=1
    ),
    "GitHub, a secondary limit with 450 left": Job(
        one_quota(_hourly(4550), servers.github, {2: _secondary_limit}, latency=0.3),
        pages(200),
        workers=1,
    ),
    "GitHub, cached replies": Job(
        one_quota(_hourly(), servers.github, dict.fromkeys(range(5, 600, 90), _spent(200, DAY))),
        [Item("/items")] * 600,
        workers=1,
    ),
    "GitHub, a 429 with a reset in 20 days": Job(
        one_quota(_hourly(), servers.github, {50: _spent(429, reset=20 * DAY)}),
        [Item("/items")] * 600,
        workers=4,
    ),
    "GitHub, a false 429 for one worker": Job(
        one_quota(_hourly(), servers.github, {50: _spent(429)}, latency=1),
        [Item("/items")] * 300,
        workers=1,
    ),
    # Other ways to refill.
    "Kong, a sliding window": Job(
        one_quota(lambda: SlidingWindow(100, 60, refusals_count=True), servers.early_ietf),
        pages(600),
    ),
    "tokens that return after a minute": Job(
        one_quota(lambda: SlidingLog(110_000, 60), servers.openai, cost=by_tokens, **LLM),
        prompts(600),
    ),
    "a sliding log, in the IETF's headers": Job(
        one_quota(lambda: SlidingLog(100, 60, resets_with_oldest=True), servers.ietf),
        pages(600),
        workers=1,
    ),
    "a bucket, in the IETF's headers": Job(
        one_quota(lambda: TokenBucket(100, 60), servers.ietf), pages(600)
    ),
    "Groq, an unstated limit for each minute": Job(
        one_quota(
            lambda: WithHidden(TokenBucket(14_400, DAY), TokenBucket(30, 60)),
            partial(servers.openai, unit="requests"),
            latency=0.5,
            retry_after=True,
        ),
        prompts(200),
    ),
    # Other ways to state a quota.
    "Mistral, no reset": Job(
        one_quota(lambda: AlignedWindow(100, 60), servers.without_reset("req-minute"), latency=2),
        prompts(600),
    ),
    "Cerebras, a period in the name": Job(
        one_quota(lambda: TokenBucket(100_000, 60), servers.cerebras, cost=by_tokens, latency=1),
        prompts(600),
    ),
    "older Azure, no reset or period": Job(
        one_quota(lambda: FixedWindow(50, 10), servers.without_reset("requests"), latency=1),
        prompts(600),
    ),
    "Docker Hub, a window after the figure": Job(
        one_quota(lambda: SlidingLog(100, 3600), servers.docker_hub), pages(250)
    ),
    "a reset in epoch milliseconds": Job(
        one_quota(lambda: AlignedWindow(100, 60), servers.epoch_milliseconds), pages(600)
    ),
    "Reddit": Job(one_quota(lambda: AlignedWindow(100, 600), servers.reddit), pages(600)),
    "Gemini, a wait in the body": Job(
        one_quota(lambda: AlignedWindow(30, 60), servers.silent, retry_info=True, latency=1),
        prompts(200),
    ),
}
