"""Each family of rate-limit headers, read into one shape."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto
from itertools import chain, islice

from ..._outcomes.waits import parse_date, parse_number, server_time

# Seconds. A reset further off is taken for a mistake. The longest real periods are a month.
LONGEST_RESET = 32 * 86400.0
LARGEST_LIMIT = 1e15
LONGEST_HEADER = 1024  # characters that are looked at
MOST_READINGS = 8  # from one response


class Unit(Enum):
    """What a quota counts, and so how a request's cost is first estimated."""

    REQUESTS = auto()
    TOKENS = auto()  # the greater of the prompt and the output limit
    TOKENS_SUMMED = auto()  # the prompt plus the output limit
    INPUT_TOKENS = auto()
    OUTPUT_TOKENS = auto()  # charged when the reply ends


class Scope(Enum):
    """The routes that a quota is presumed to cover, until their own responses say."""

    HOST = auto()
    SECTION = auto()  # those with the same first segment
    ROUTE = auto()


@dataclass(frozen=True, slots=True)
class Reading:
    """What one response says of one quota. NaN is a figure that it does not state."""

    name: str
    limit: float
    remaining: float
    reset: float  # seconds from the response until the quota is whole again
    steady: bool = False  # a bucket that refills all the time, not a window that refills at once
    unit: Unit = Unit.REQUESTS
    scope: Scope = Scope.HOST
    no_bursts: bool = False  # it may be enforced over a shorter time than it states
    dated: bool = False  # the reset was a time, so it counts from the response and from no earlier

    def is_plausible(self) -> bool:
        # A time may have passed while the response was being made.
        earliest = -LONGEST_RESET if self.dated else 0
        return (
            (math.isnan(self.limit) or 0 < self.limit < LARGEST_LIMIT)
            and 0 <= self.remaining < LARGEST_LIMIT
            and not self.remaining > self.limit
            and (earliest <= self.reset <= LONGEST_RESET or self.name == _SHOPIFY)
        )


def readings(headers: Mapping[str, str]) -> list[Reading]:
    """The quotas that a response states. Names in `headers` are in lower case."""
    stated = {
        name: value[:LONGEST_HEADER]
        for name, value in headers.items()
        if "limit" in name or name == "date"
    }
    families = (_openai, _anthropic, _shopify, _ietf_policies, _ietf_dictionary, _plain)
    found = filter(Reading.is_plausible, chain.from_iterable(read(stated) for read in families))
    return list({reading.name: reading for reading in islice(found, MOST_READINGS)}.values())


def _openai(headers: Mapping[str, str]) -> Iterator[Reading]:
    """Also Groq, and Azure, which is known by a reset with no unit."""
    for name in ("requests", "tokens"):
        if remaining := headers.get(f"x-ratelimit-remaining-{name}"):
            limit = parse_number(headers.get(f"x-ratelimit-limit-{name}", "0"))
            text = headers.get(f"x-ratelimit-reset-{name}", "")
            azure = not math.isnan(parse_number(text))
            tokens = Unit.TOKENS_SUMMED if azure else Unit.TOKENS
            unit = tokens if name == "tokens" else Unit.REQUESTS
            reset, dated = _reset(text, headers)
            if limit > 0:
                yield Reading(
                    name,
                    limit,
                    parse_number(remaining),
                    reset,
                    True,
                    unit,
                    no_bursts=azure,
                    dated=dated,
                )


_ANTHROPIC_UNITS = {
    "requests": Unit.REQUESTS,
    "tokens": Unit.INPUT_TOKENS,
    "input-tokens": Unit.INPUT_TOKENS,
    "output-tokens": Unit.OUTPUT_TOKENS,
}


def _anthropic(headers: Mapping[str, str]) -> Iterator[Reading]:
    for name, unit in _ANTHROPIC_UNITS.items():
        prefix = f"anthropic-ratelimit-{name}"
        if text := headers.get(f"{prefix}-remaining"):
            limit = parse_number(headers.get(f"{prefix}-limit", "0"))
            remaining = parse_number(text)
            if limit < remaining <= limit + 500:  # rounded to the nearest thousand
                remaining = limit
            reset, dated = _reset(headers.get(f"{prefix}-reset", ""), headers)
            if limit > 0:
                yield Reading(name, limit, remaining, reset, True, unit, dated=dated)


_SHOPIFY = "api calls"  # the space keeps it apart from any name that a server chooses


def _shopify(headers: Mapping[str, str]) -> Iterator[Reading]:
    used, _, size = headers.get("x-shopify-shop-api-call-limit", "").partition("/")
    limit = parse_number(size)
    yield Reading(_SHOPIFY, limit, limit - parse_number(used), math.nan, steady=True)


def _ietf_policies(headers: Mapping[str, str]) -> Iterator[Reading]:
    """Draft 11: `"burst";r=50;t=30`, with `"burst";q=100;w=60` in `ratelimit-policy`."""
    policies = dict(_members(headers.get("ratelimit-policy", "")))
    for name, state in _members(headers.get("ratelimit", "")):
        policy = policies.get(name, {})
        if policy.get("qu") != '"concurrent-requests"':  # that is the limit's own job
            limit = _stated(policy.get("q"))
            reset = parse_number(state.get("t", policy.get("w", "")))
            yield Reading(printable(name), limit, parse_number(state.get("r", "")), reset)


def _ietf_dictionary(headers: Mapping[str, str]) -> Iterator[Reading]:
    """Draft 7: `limit=100, remaining=50, reset=5`."""
    fields = _parameters(headers.get("ratelimit", "").split(","))
    remaining, reset = (parse_number(fields.get(name, "")) for name in ("remaining", "reset"))
    yield Reading("requests", _stated(fields.get("limit")), remaining, reset)


def _plain(headers: Mapping[str, str]) -> Iterator[Reading]:
    """GitHub, Discord, the early IETF drafts, and the many that copy them."""
    for prefix in ("x-rate-limit", "x-ratelimit", "ratelimit"):
        if remaining := headers.get(f"{prefix}-remaining"):
            text = headers.get(f"{prefix}-reset-after") or headers.get(f"{prefix}-reset", "")
            reset, dated = _reset(text, headers)
            limits = headers.get(f"{prefix}-limit")  # may be a list: 100, 100;w=10
            limit = _stated(limits and re.split("[,;]", limits)[0])
            name, scope = "requests", Scope.HOST
            if resource := headers.get(f"{prefix}-resource"):
                name, scope = printable(resource), Scope.SECTION
            elif bucket := headers.get(f"{prefix}-bucket"):
                name, scope = printable(bucket), Scope.ROUTE
            yield Reading(name, limit, parse_number(remaining), reset, scope=scope, dated=dated)


def printable(name: str) -> str:
    """A name from outside, fit for a log line or a metric's label."""
    return re.sub(r"[^\w.:/@-]", "_", name[:64], flags=re.ASCII)


def _stated(limit: str | None) -> float:
    """NaN if a limit is absent, and 0, which is not plausible, if it is no number."""
    if limit is None:
        return math.nan
    return number if (number := parse_number(limit)) > 0 else 0


def _members(field: str) -> Iterator[tuple[str, dict[str, str]]]:
    """The names and parameters of a structured list."""
    for member in re.findall(r'(?:"[^"]*"|[^,"])+', field):
        name, *parameters = member.split(";")
        yield name.strip().strip('"'), _parameters(parameters)


def _parameters(pairs: list[str]) -> dict[str, str]:
    parts = (pair.partition("=") for pair in pairs)
    return {name.strip().lower(): value.strip() for name, _, value in parts}


_SECONDS_IN = {"h": 3600, "ms": 1e-3, "m": 60, "s": 1, "us": 1e-6, "µs": 1e-6, "ns": 1e-9}
_DURATION_PART = re.compile(rf"(\d{{1,12}}(?:\.\d+)?)({'|'.join(_SECONDS_IN)})")
_DURATION = re.compile(f"(?:{_DURATION_PART.pattern})+")
_EPOCH_SECONDS, _EPOCH_MILLISECONDS = 1e8, 1e11  # the least that each can be: the year 1973


def _reset(text: str, headers: Mapping[str, str]) -> tuple[float, bool]:
    """Seconds from the response, and whether they were given as a time."""
    text = text.strip()
    if _DURATION.fullmatch(text):
        return sum(float(n) * _SECONDS_IN[unit] for n, unit in _DURATION_PART.findall(text)), False
    when = parse_number(text)
    if when < _EPOCH_SECONDS:
        return when, False
    if math.isnan(when):
        try:
            when = datetime.fromisoformat(text.upper()).timestamp()
        except (ValueError, OverflowError):
            when = parse_date(text)
    elif when > _EPOCH_MILLISECONDS:
        when /= 1000
    return when - server_time(headers), True
