"""Simulated providers that state their quotas, and a job to run against one on virtual time."""

import asyncio
import json
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import formatdate
from itertools import count
from random import Random

import httpx

from aiobulkhead import BulkheadTransport

CLOCK_ERROR = -7200.3  # every provider's clock is this far from ours
OUTPUT_LIMIT = 500


def provider_time():
    return time.time() + CLOCK_ERROR


@dataclass
class TokenBucket:
    limit: float
    period: float
    full_at: float = 0

    @property
    def reset(self):
        return max(0, self.full_at - time.monotonic())

    @property
    def remaining(self):
        return max(0, math.floor(self.limit * (1 - self.reset / self.period) + 1e-6))

    def wait(self, cost):
        return max(0, self.reset - (1 - cost / self.limit) * self.period - 1e-6)

    def take(self, cost):
        self.full_at = time.monotonic() + self.reset + cost / self.limit * self.period

    def least_time(self, total):
        return max(0, total / self.limit - 1) * self.period


@dataclass
class FixedWindow:
    """Opens with its first request."""

    limit: int
    period: float
    ends: float = 0
    used: int = 0

    @property
    def reset(self):
        return max(0, self.ends - time.monotonic())

    @property
    def remaining(self):
        return self.limit - self.used if self.reset > 1e-6 else self.limit

    def wait(self, cost):
        return self.reset if cost > self.remaining else 0

    def take(self, cost):
        if self.reset <= 1e-6:
            self.ends, self.used = time.monotonic() + self.period, 0
        self.used += cost

    def least_time(self, total):
        return (math.ceil(total / self.limit) - 1) * self.period


@dataclass
class AlignedWindow(FixedWindow):
    """Opens on the clock's beat, whenever its first request comes."""

    @property
    def reset(self):
        return self.period - (time.monotonic() + 1e-6) % self.period

    @property
    def remaining(self):
        return self.limit - self.used * (time.monotonic() < self.ends - 1e-5)

    def take(self, cost):
        self.used, self.ends = self.limit - self.remaining + cost, time.monotonic() + self.reset


@dataclass
class SlidingWindow:
    """The last window's count fades evenly during this one."""

    limit: int
    period: float
    refusals_count: bool = False
    counts: dict = field(default_factory=dict)

    @property
    def reset(self):
        return self.period - time.monotonic() % self.period

    @property
    def remaining(self):
        return max(0, math.floor(self.limit - self._used_at(time.monotonic()) + 1e-6))

    def wait(self, cost):
        now, step = time.monotonic(), self.period / 200
        return next(
            n * step for n in count() if self._used_at(now + n * step) + cost <= self.limit + 1e-6
        )

    def take(self, cost):
        window = time.monotonic() // self.period
        self.counts[window] = self.counts.get(window, 0) + cost

    def _used_at(self, now):
        window, elapsed = divmod(now, self.period)
        fading = self.counts.get(window - 1, 0) * (1 - elapsed / self.period)
        return self.counts.get(window, 0) + fading


@dataclass
class SlidingLog:
    """What a request spends comes back one period later."""

    limit: int
    period: float
    resets_with_oldest: bool = False  # or else the stated reset is when all of it is back
    spent: deque = field(default_factory=deque)

    @property
    def reset(self):
        if self.remaining == self.limit:
            return 0
        return self.spent[0 if self.resets_with_oldest else -1][0] - time.monotonic()

    @property
    def remaining(self):
        while self.spent and self.spent[0][0] <= time.monotonic() + 1e-6:
            self.spent.popleft()
        return self.limit - sum(cost for _, cost in self.spent)

    def wait(self, cost):
        room, ready = self.remaining, time.monotonic()
        for back_at, amount in self.spent:
            if room >= cost:
                break
            room, ready = room + amount, back_at
        return ready - time.monotonic()

    def take(self, cost):
        self.spent.append((time.monotonic() + self.period, cost))


@dataclass
class WithHidden:
    """A quota that the headers state, and another that they do not."""

    stated: TokenBucket
    hidden: TokenBucket | FixedWindow

    def __getattr__(self, name):
        return getattr(self.stated, name)

    def wait(self, cost):
        return max(self.stated.wait(cost), self.hidden.wait(1))

    def take(self, cost):
        self.stated.take(cost)
        self.hidden.take(1)


def _named(pattern, quota, reset):
    figures = {"limit": quota.limit, "remaining": quota.remaining, "reset": reset}
    return {pattern.format(name): str(figure) for name, figure in figures.items()}


def openai(quota, unit="tokens"):
    minutes, seconds = divmod(max(0, quota.reset), 60)
    return _named(f"x-ratelimit-{{}}-{unit}", quota, f"{minutes:.0f}m{seconds:.3f}s")


def azure(quota):
    unused = {f"x-ratelimit-{name}-requests": "-1" for name in ("limit", "remaining", "reset")}
    return unused | _named("x-ratelimit-{}-tokens", quota, math.ceil(quota.reset))


def anthropic(quota, unit="output-tokens"):
    full = datetime.fromtimestamp(int(provider_time() + quota.reset), UTC)
    rounded = {f"anthropic-ratelimit-{unit}-remaining": str(round(quota.remaining, -3))}
    return _named(f"anthropic-ratelimit-{unit}-{{}}", quota, f"{full:%FT%TZ}") | rounded


def github(quota, resource="core"):
    reset = math.ceil(provider_time() + quota.reset)
    return _named("X-RateLimit-{}", quota, reset) | {"X-RateLimit-Resource": resource}


def discord(quota, bucket="abc"):
    more = {"X-RateLimit-Reset-After": f"{quota.reset + 5e-4:.3f}", "X-RateLimit-Bucket": bucket}
    return _named("X-RateLimit-{}", quota, provider_time() + quota.reset) | more


def shopify(quota):
    return {"X-Shopify-Shop-Api-Call-Limit": f"{quota.limit - quota.remaining}/{quota.limit}"}


def ietf(quota, policy="default"):
    return {
        "RateLimit": f'"{policy}";r={quota.remaining};t={math.ceil(quota.reset)}',
        "RateLimit-Policy": f'"{policy}";q={quota.limit};w={quota.period}',
    }


def early_ietf(quota):
    return _named("RateLimit-{}", quota, math.ceil(quota.reset))


def x(quota):
    return _named("x-rate-limit-{}", quota, math.ceil(provider_time() + quota.reset))


def epoch_milliseconds(quota):
    return _named("X-RateLimit-{}", quota, math.ceil(1000 * (provider_time() + quota.reset)))


def reddit(quota):
    figures = {"used": quota.limit - quota.remaining, "remaining": float(quota.remaining)}
    figures["reset"] = math.ceil(quota.reset)
    return {f"x-ratelimit-{name}": str(figure) for name, figure in figures.items()}


def without_reset(suffix):
    """Mistral's for `req-minute`, and older Azure's for `requests`."""
    return lambda quota: {
        f"x-ratelimit-limit-{suffix}": str(quota.limit),
        f"x-ratelimit-remaining-{suffix}": str(quota.remaining),
    }


def cerebras(quota):
    return _named("x-ratelimit-{}-tokens-minute", quota, f"{quota.reset:.3f}")


def docker_hub(quota):
    return {
        "ratelimit-limit": f"{quota.limit};w={quota.period}",
        "ratelimit-remaining": f"{quota.remaining};w={quota.period}",
    }


def silent(quota):
    return {}


@dataclass
class Provider:
    """An `httpx.MockTransport` handler. Its headers are as of a request's arrival."""

    quota: TokenBucket | FixedWindow
    headers: Callable
    cost: Callable[[int], float] = lambda prompt: 1  # on arrival, by the prompt's tokens
    output: int = 0  # the mean that is charged when the reply is ready
    latency: float = 0.1
    refusal: int = 429
    retry_after: bool = False
    retry_info: bool = False  # Gemini's, in the body
    rng: Random = field(default_factory=lambda: Random(0))
    served: int = 0
    refused: int = 0
    charged: float = 0

    async def __call__(self, request):
        await asyncio.sleep(self.rng.uniform(0.002, 0.02))  # so requests overtake each other
        cost = self.cost(len(request.content) // 4)
        if wait := self.quota.wait(cost):
            self.refused += 1
            if getattr(self.quota, "refusals_count", False):
                self.quota.take(cost)
            asked = {"Retry-After": str(math.ceil(wait))} if self.retry_after else {}
            details = [{"retryDelay": f"{math.ceil(wait)}s"}]
            body = {"error": {"details": details}} if self.retry_info else None
            return self._respond(self.refusal, self.headers(self.quota) | asked, body)
        self.quota.take(cost)
        headers, size = self.headers(self.quota), self.rng.lognormvariate(-0.125, 0.5)
        await asyncio.sleep(self.latency * size)
        if self.output:
            self.quota.take(self.output * size)
        self.served, self.charged = self.served + 1, self.charged + cost + self.output * size
        return self._respond(200, headers)

    def _respond(self, status, headers, body=None):
        headers = {"Date": formatdate(provider_time())} | headers
        return httpx.Response(status, headers=headers, json=body)


def client_of(handler, **options):
    options = {"respect_rate_limits": True, "max_wait": None} | options
    transport = BulkheadTransport(httpx.MockTransport(handler), **options)
    return httpx.AsyncClient(transport=transport, base_url="http://api.test"), transport.group


@dataclass
class Result:
    served: float  # of the items
    delay: float  # the job's time, over the least that the quota allows
    waste: float  # refusals for each request, once the first responses are in


async def run_job(provider, items, processes=1, prompt=0, seed=0, **options):
    """Each item is tried three times, as the LLM SDKs do. `prompt` is the mean size in tokens."""
    rng, began = Random(seed), time.monotonic()
    clients = [client_of(provider, **options)[0] for _ in range(processes)]
    blind = 0

    async def work(n):
        text = "word" * int(prompt * rng.lognormvariate(-0.125, 0.5))
        body = json.dumps({"model": "m", "max_tokens": OUTPUT_LIMIT, "prompt": text})
        for attempt in range(3):
            response = await clients[n % processes].post(f"/items/{n}", content=body * bool(prompt))
            if response.is_success:
                return
            nonlocal blind
            blind += time.monotonic() - began <= 0.02
            await asyncio.sleep(0.5 * 2**attempt * rng.uniform(0.75, 1))

    await asyncio.gather(*map(work, range(items)))
    least = provider.quota.least_time(provider.charged) + provider.latency
    waste = (provider.refused - blind) / (provider.served + provider.refused - blind)
    return Result(provider.served / items, (time.monotonic() - began) / least, waste)


@dataclass
class Case:
    provider: Provider
    items: int
    prompt: int = 0

    def run(self, processes=1, **options):
        return run_job(self.provider, self.items, processes, self.prompt, **options)


FAMILIES = (
    *("openai", "openai requests", "azure", "groq", "anthropic"),
    *("github", "discord", "ietf", "ietf points", "shopify", "silent"),
)


def generate(family, seed, items=400):
    """A provider of that family whose quota needs five to ten periods for the items."""
    rng = Random(f"{family} {seed}")
    calls, prompt = items // rng.randint(6, 11), rng.randint(200, 2000)
    llm = {"latency": rng.uniform(1, 5), "retry_after": True, "rng": rng}
    web = {"latency": rng.uniform(0.03, 0.2), "rng": rng}
    match family:
        case "openai":
            quota = TokenBucket(calls * max(prompt, OUTPUT_LIMIT), 60)
            provider = Provider(quota, openai, lambda n: max(n, OUTPUT_LIMIT), **llm)
        case "openai requests":
            provider = Provider(TokenBucket(calls, 60), lambda q: openai(q, "requests"), **llm)
        case "azure":
            quota = TokenBucket(calls * (prompt + OUTPUT_LIMIT), 10)
            provider = Provider(quota, azure, lambda n: n + OUTPUT_LIMIT, **llm | {"latency": 1})
        case "groq":  # a tokenizer that is far from four bytes a token
            provider = Provider(TokenBucket(2 * calls * prompt, 60), openai, lambda n: 2 * n, **llm)
        case "anthropic":
            provider = Provider(TokenBucket(calls * 400, 60), anthropic, output=400, **llm)
        case "github":
            provider = Provider(FixedWindow(calls, 120), github, refusal=403, **web)
        case "discord":
            provider = Provider(FixedWindow(calls, 5), discord, retry_after=True, **web)
        case "ietf":
            provider = Provider(FixedWindow(calls, rng.choice([10, 60])), ietf, **web)
        case "ietf points":
            provider = Provider(FixedWindow(7 * calls, 60), ietf, lambda n: 7, **web)
        case "shopify":
            provider = Provider(TokenBucket(40, rng.choice([10, 20])), shopify, **web)
        case "silent":
            provider = Provider(TokenBucket(1, rng.uniform(0.5, 4)), silent, refusal=503, **web)
    return Case(provider, items, prompt if provider.latency >= 1 else 0)
