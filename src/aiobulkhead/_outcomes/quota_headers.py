"""Each family of rate-limit headers, read into one shape."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain, islice

from .times import parse_number, parse_reset

# Seconds. A reset further off is taken for a mistake. The longest real periods are a month.
LONGEST_RESET = 32 * 86400.0
LARGEST_LIMIT = 1e15
LONGEST_HEADER = 1024  # characters that are looked at
MOST_READINGS = 8  # from one response
SHOPIFY_LEAK_PERIOD = 20.0  # seconds in which its bucket empties on most plans; no header says so


class Unit(Enum):
    """What a quota counts, and so how a request's cost is first estimated."""

    REQUESTS = auto()
    TOKENS = auto()  # the greater of the prompt and the output limit
    TOKENS_SUMMED = auto()  # the prompt plus the output limit
    INPUT_TOKENS = auto()
    OUTPUT_TOKENS = auto()  # charged when the reply ends


@dataclass(slots=True)
class Reading:
    """What one response says of one quota. NaN is a figure that it does not state."""

    name: str
    limit: float
    remaining: float
    reset: float = math.nan  # seconds from the response until the quota is whole again
    dated: bool = False  # the reset was a point in time, not a number of seconds
    period: float = math.nan  # seconds for which the limit is stated
    steady: bool = False  # such headers usually describe a token bucket, not a window
    unit: Unit = Unit.REQUESTS
    no_bursts: bool = False  # it may be enforced over a shorter time than it states


def readings(headers: Mapping[str, str]) -> list[Reading]:
    """The quotas that a response states. Names in `headers` are in lower case."""
    stated = {name: value[:LONGEST_HEADER] for name, value in headers.items() if "limit" in name}
    if not stated:
        return []
    stated["date"] = headers.get("date", "")
    families = (_suffixed, _anthropic, _shopify, _ietf_policies, _ietf_dictionary, _plain)
    plausible = filter(None, chain.from_iterable(read(stated) for read in families))
    found = {reading.name: reading for reading in islice(plausible, MOST_READINGS)}.values()
    # Gateways state one quota twice, as `remaining-minute` and in the IETF's words with a reset.
    timed = {(each.limit, each.remaining) for each in found if not math.isnan(each.reset)}
    return [
        each
        for each in found
        if not (math.isnan(each.reset) and (each.limit, each.remaining) in timed)
    ]


def printable(name: str) -> str:
    """A name from outside, fit for a log line or a metric's label."""
    return _UNPRINTABLE.sub("_", name[:64])


_UNPRINTABLE = re.compile(r"[^\w.:/@-]", re.ASCII)


def _reading(
    name: str,
    limit: str | None,
    remaining: str,
    reset: str | None,
    headers: Mapping[str, str],
    period: float = math.nan,
) -> Reading | None:
    """None if a figure is malformed or absurd. The limit and the reset may be absent."""
    size, left = math.nan if limit is None else parse_number(limit), parse_number(remaining)
    if not 0 <= left < LARGEST_LIMIT or not (limit is None or max(1, left) <= size < LARGEST_LIMIT):
        return None
    seconds, dated = (math.nan, False) if reset is None else parse_reset(reset, headers)
    earliest = -LONGEST_RESET if dated else 0  # a time may pass while the response is being made
    if reset is not None and not earliest <= seconds <= LONGEST_RESET:
        return None
    period = period if 1 <= period <= LONGEST_RESET else math.nan
    return Reading(printable(name), size, left, seconds, dated, period)


_SUFFIXED = re.compile(r"(x-rate-?limit|ratelimit)-remaining-(.+)")
_PERIOD_IN_NAME = re.compile(r"(?:^|-)(?:(\d{1,4})-?)?(sec|min|hour|day|week|month)[a-z]*$")
_PERIODS = {"sec": 1, "min": 60, "hour": 3600, "day": 86400, "week": 604800, "month": 2678400}


def _suffixed(headers: Mapping[str, str]) -> Iterator[Reading | None]:
    """`x-ratelimit-remaining-tokens`, `-project-tokens`, `-req-minute` and the like."""
    for header, remaining in headers.items():
        if not (match := _SUFFIXED.fullmatch(header)):
            continue
        prefix, name = match.groups()
        limit, reset = (headers.get(f"{prefix}-{figure}-{name}") for figure in ("limit", "reset"))
        named = _PERIOD_IN_NAME.search(name)
        period = int(named[1] or 1) * _PERIODS[named[2]] if named else math.nan
        if not (named or "req" in name or "token" in name):
            continue  # it counts something whose cost we cannot estimate
        if not (reading := _reading(name, limit, remaining, reset, headers, period)):
            continue
        # Azure is known by a reset that is a bare number, or absent.
        azure = not (named or reading.dated) and (reset is None or parse_number(reset) >= 0)
        if "token" in name:
            reading.unit = _token_unit(name, Unit.TOKENS_SUMMED if azure else Unit.TOKENS)
        reading.no_bursts = azure
        reading.steady = _refills_evenly(reading) if named else reset is not None
        yield reading


def _token_unit(name: str, otherwise: Unit) -> Unit:
    if "output" in name:
        return Unit.OUTPUT_TOKENS
    return Unit.INPUT_TOKENS if "input" in name else otherwise


def _refills_evenly(reading: Reading) -> bool:
    """Whether the reset is the time in which a token bucket would regain what has been used."""
    used = 1 - reading.remaining / reading.limit
    return abs(reading.reset - used * reading.period) <= 1 + reading.period / reading.limit


def _anthropic(headers: Mapping[str, str]) -> Iterator[Reading | None]:
    for name in ("requests", "tokens", "input-tokens", "output-tokens"):
        prefix = f"anthropic-ratelimit-{name}"
        if remaining := headers.get(f"{prefix}-remaining"):
            limit = headers.get(f"{prefix}-limit", "")
            if 0 < parse_number(remaining) - parse_number(limit) <= 500:
                remaining = limit  # it was rounded to the nearest thousand
            reset = headers.get(f"{prefix}-reset", "")
            if reading := _reading(name, limit, remaining, reset, headers):
                reading.steady = True
                if name != "requests":
                    reading.unit = _token_unit(name, Unit.INPUT_TOKENS)
                yield reading


def _shopify(headers: Mapping[str, str]) -> Iterator[Reading | None]:
    if figures := headers.get("x-shopify-shop-api-call-limit"):
        used, _, size = map(parse_number, figures.partition("/"))
        if 0 <= used <= size and 1 <= size < LARGEST_LIMIT:
            # The space keeps the name apart from any that a server chooses.
            yield Reading("api calls", size, size - used, period=SHOPIFY_LEAK_PERIOD, steady=True)


def _ietf_policies(headers: Mapping[str, str]) -> Iterator[Reading | None]:
    """Draft 11: `"burst";r=50;t=30`, with `"burst";q=100;w=60` in `ratelimit-policy`."""
    if "ratelimit" not in headers:
        return
    policies = dict(_members(headers.get("ratelimit-policy", "")))
    for name, state in _members(headers["ratelimit"]):
        policy = policies.get(name, {})
        if policy.get("qu") != '"concurrent-requests"':  # that is the limit's own job
            period = parse_number(policy.get("w", ""))
            yield _reading(
                name, policy.get("q"), state.get("r", ""), state.get("t"), headers, period
            )


def _ietf_dictionary(headers: Mapping[str, str]) -> Iterator[Reading | None]:
    """Draft 7: `limit=100, remaining=50, reset=5`."""
    fields = _parameters(headers.get("ratelimit", "").split(","))
    if remaining := fields.get("remaining"):
        yield _reading("requests", fields.get("limit"), remaining, fields.get("reset"), headers)


def _plain(headers: Mapping[str, str]) -> Iterator[Reading | None]:
    """GitHub, Discord, X, Reddit, Docker Hub, the early IETF drafts, and those that copy them."""
    for prefix in ("x-rate-limit", "x-ratelimit", "ratelimit"):
        if not (stated := headers.get(f"{prefix}-remaining")):
            continue
        remaining, *parameters = stated.split(";")  # its window may follow: 76;w=21600
        limit = None
        if (limits := headers.get(f"{prefix}-limit")) is not None:
            # The limit that applies comes first, and a list of policies may follow: 100, 100;w=10
            limit, *of_limit = limits.partition(",")[0].split(";")
            parameters += of_limit
        elif (used := parse_number(headers.get(f"{prefix}-used", ""))) >= 0:
            limit = str(used + parse_number(remaining))
        period = parse_number(_parameters(parameters).get("w", ""))
        reset = headers.get(f"{prefix}-reset-after") or headers.get(f"{prefix}-reset")
        name = headers.get(f"{prefix}-resource") or headers.get(f"{prefix}-bucket") or "requests"
        yield _reading(name, limit, remaining, reset, headers, period)


def _members(field: str) -> Iterator[tuple[str, dict[str, str]]]:
    """The names and parameters of a structured list."""
    for member in re.findall(r'(?:"[^"]*"|[^,"])+', field):
        name, *parameters = member.split(";")
        yield name.strip().strip('"'), _parameters(parameters)


def _parameters(pairs: list[str]) -> dict[str, str]:
    parts = (pair.partition("=") for pair in pairs)
    return {name.strip().lower(): value.strip() for name, _, value in parts}
