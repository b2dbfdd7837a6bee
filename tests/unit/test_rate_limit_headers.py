import asyncio
import math
from random import Random

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiobulkhead import BulkheadFull
from aiobulkhead._http.rate_limits.request import Request, key_digest, model_of
from aiobulkhead._outcomes.quota_headers import Unit, readings
from aiobulkhead._outcomes.waits import retry_after, retry_after_in
from tests.support.quota_servers import client_of
from tests.support.virtual_time import on_virtual_time

DATE, EPOCH = "Mon, 01 Jan 2001 00:00:00 GMT", 978307200  # far from our own clock


def family(pattern, limit=100, remaining=50, reset=5):
    figures = {"limit": limit, "remaining": remaining, "reset": reset}
    return {pattern.format(name): str(value) for name, value in figures.items()}


def without_reset(pattern, limit=100, remaining=50):
    return {pattern.format("limit"): str(limit), pattern.format("remaining"): str(remaining)}


def read(headers):
    return [
        (
            each.name,
            *(None if math.isnan(x) else x for x in (each.limit, each.remaining, each.reset)),
        )
        for each in readings(headers | {"date": DATE})
    ]


OPENAI, PLAIN = "x-ratelimit-{}-tokens", "x-ratelimit-{}"
ANTHROPIC = "anthropic-ratelimit-input-tokens-{}"


@pytest.mark.parametrize(
    ("headers", "name", "reset"),
    [
        (family(OPENAI, reset="41ms"), "tokens", 0.041),
        (family(OPENAI, reset="6m0s"), "tokens", 360),
        (family(OPENAI, reset="1h2m59.5s"), "tokens", 3779.5),
        (family(OPENAI) | family("x-ratelimit-{}-requests", -1, -1), "tokens", 5),
        (family(ANTHROPIC, reset="2001-01-01T00:00:30Z"), "input-tokens", 30),
        (family(ANTHROPIC, reset="2001-01-01t01:00:30.5+01:00"), "input-tokens", 30.5),
        (family(PLAIN, reset=EPOCH + 3600) | {"x-ratelimit-resource": "core"}, "core", 3600),
        (family(PLAIN, reset=1000 * EPOCH + 2500), "requests", 2.5),
        (family(PLAIN, reset="Mon, 01 Jan 2001 00:00:09 GMT"), "requests", 9),
        (family(PLAIN) | {"x-ratelimit-reset-after": "1.5", "x-ratelimit-bucket": "b"}, "b", 1.5),
        (family("x-rate-limit-{}"), "requests", 5),
        (family("x-ratelimit-{}-project-tokens", reset="1s"), "project-tokens", 1),
        (family("x-ratelimit-{}-requests-day", reset=33011.5), "requests-day", 33011.5),
        (family(OPENAI, reset=1000 * EPOCH + 2500), "tokens", 2.5),
        ({"x-shopify-shop-api-call-limit": "50/100"}, "api calls", None),
        (family("ratelimit-{}", limit="100, 100;w=10"), "requests", 5),
        ({"ratelimit": "limit=100, remaining=50, reset=5"}, "requests", 5),
        ({"ratelimit": '"a,b"; r=50; t=30', "ratelimit-policy": '"a,b";q=100;w=60'}, "a_b", 30),
    ],
)
def test_each_family_is_read(headers, name, reset):
    assert read(headers) == [(name, 100, 50, reset)]


@pytest.mark.parametrize(
    ("headers", "name", "period"),
    [
        (without_reset("x-ratelimit-{}-req-minute"), "req-minute", 60),
        (without_reset("x-ratelimit-{}-tokens-month"), "tokens-month", 31 * 86400),
        (without_reset("x-ratelimit-{}-req-10-second"), "req-10-second", 10),
        (without_reset(OPENAI), "tokens", math.nan),
        (without_reset("ratelimit-{}", "100;w=21600", "50;w=21600"), "requests", 21600),
    ],
)
def test_quota_with_no_reset_is_read_with_any_period_that_it_names(headers, name, period):
    assert read(headers) == [(name, 100, 50, None)]
    assert readings(headers)[0].period == pytest.approx(period, nan_ok=True)


def test_quota_that_a_gateway_states_twice_is_read_once():
    headers = family("ratelimit-{}") | without_reset("x-ratelimit-{}-minute")
    assert read(headers) == [("requests", 100, 50, 5)]


def test_each_ietf_policy_is_a_quota_even_if_its_size_is_not_stated():
    headers = {"ratelimit": '"hour";r=9;t=30, "day";r=70;t=900', "ratelimit-policy": '"day";q=99'}
    assert read(headers) == [("hour", None, 9, 30), ("day", 99, 70, 900)]


@pytest.mark.parametrize("pattern", [OPENAI, PLAIN, ANTHROPIC, "ratelimit-{}"])
@pytest.mark.parametrize(
    "fault",
    [{"limit": x} for x in (0, -1, "many", "nan", "inf", 1e30, 1e-320)]
    + [{"remaining": x} for x in (-1, "", "nan", 1000)]
    + [{"reset": x} for x in (-5, "", "soon", "nan", "inf", "9999h", 9e7, 2 * EPOCH, "9" * 400)],
    ids=lambda fault: str(fault)[:24],
)
def test_malformed_or_absurd_figure_voids_its_quota(pattern, fault):
    assert read(family(pattern, **fault)) == []


NAMES = [*family(OPENAI), *family(PLAIN), *family(ANTHROPIC), "ratelimit", "ratelimit-policy"]
NAMES += [*family("x-ratelimit-{}-req-minute"), "x-ratelimit-used", "x-ratelimit-bucket"]
NAMES += ["x-shopify-shop-api-call-limit", "date", "age", "retry-after", "retry-after-ms"]
PIECES = st.sampled_from([*'0159.-;,="/ ', "r=", "t=", "q=", "ms", "h", "e9", "0001-01-01", "\n"])
FIGURES = [
    "0",
    "1",
    "2",
    "50",
    "100",
    "0.5",
    "1e-320",
    "1e14",
    "nan",
    "inf",
    "-1",
    "9" * 400,
    "1ns",
]
FIGURES += [
    "0/1",
    "1/1e-320",
    "1;w=1e-320",
    "76;w=21600",
    '"a";r=0;t=0',
    '"a";q=1;w=1',
    "0s",
    "20h",
]
DATES = [DATE, DATE.replace("01 ", "9" * 400 + " ", 1), DATE.replace("2001", "9" * 20)]
DATES += [DATE.replace("GMT", "+" + "9" * 30), "0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59"]


@settings(derandomize=True)
@given(st.fixed_dictionaries(dict.fromkeys(NAMES, st.lists(PIECES).map("".join))))
def test_no_header_raises_or_puts_a_control_character_in_a_name(headers):
    assert all(each.name.isprintable() and each.remaining >= 0 for each in readings(headers))
    assert 0 < (retry_after(headers) or 1) <= 300


@pytest.mark.parametrize("seed", range(8))
@on_virtual_time
async def test_no_series_of_replies_makes_a_request_raise_or_wait_without_bound(seed):
    rng = Random(seed)
    names, values = rng.sample(NAMES, 16), rng.sample(FIGURES + DATES, 10) + ["0", "1", "100"] * 3

    async def handler(request):
        await asyncio.sleep(rng.choice([0, 0.01, 2]))
        headers = {name: rng.choice(values) for name in names if rng.random() < 0.9}
        return httpx.Response(rng.choice([200, 200, 200, 304, 403, 429, 503]), headers=headers)

    client, _ = client_of(handler, max_wait=3)

    async def call():
        for _ in range(40):
            url, body = f"/{rng.choice('abcde')}/{rng.randrange(3)}", "word" * rng.randrange(50)
            try:
                await client.post(url, content=body, headers={"api-key": rng.choice("kl")})
            except BulkheadFull as refusal:
                assert 0 <= (refusal.retry_after or 0) <= 3661

    await asyncio.gather(*(call() for _ in range(5)))


SPENT = {"limit": 100, "remaining": 0}


@pytest.mark.parametrize(
    ("headers", "body", "wait"),
    [
        (family("x-rate-limit-{}", **SPENT, reset=EPOCH + 90), "", 90),
        (family(PLAIN, **SPENT, reset=1000 * EPOCH + 2500), "", 2.5),
        ({"x-ratelimit-remaining": "0.0", "x-ratelimit-reset": "44"}, "", 44),
        ({"ratelimit": '"day";r=5;t=200, "burst";r=0;t=30'}, "", 30),
        ({"ratelimit": "limit=100, remaining=0, reset=5", "retry-after": "7"}, "", 7),
        (family("x-ratelimit-{}-requests", **SPENT, reset="1m0s"), "", 0.6),  # one request's refill
        (without_reset("x-ratelimit-{}-req-minute", **SPENT), "", 60),
        (family(PLAIN, **SPENT, reset=86400), "", 300),
        (family(PLAIN), "", None),
        ({}, '{"error": {"details": [{"retryDelay": "20.5s"}]}}', 20.5),
        ({}, "429 RESOURCE_EXHAUSTED. {'details': [{'retryDelay': '20s'}]}", 20),
        ({"retry-after": DATES[1]}, "", None),
    ],
)
def test_map_and_the_adapters_read_the_same_wait(headers, body, wait):
    request = httpx.Request("GET", "http://api.test")
    response = httpx.Response(429, headers=headers | {"Date": DATE}, text=body)
    error = httpx.HTTPStatusError("429", request=request, response=response)
    assert retry_after(response.headers, response.content) == retry_after_in(error) == wait


def test_retry_after_as_a_date_is_read_against_the_responses_date():
    assert retry_after({"Retry-After": "Mon, 01 Jan 2001 00:00:07 GMT", "Date": DATE}) == 7
    assert retry_after({"Retry-After": DATE, "Date": "Mon, 01 Jan 2001 00:00:07 GMT"}) is None


def test_keys_are_told_apart_but_signatures_of_one_key_are_not():
    signed = "AWS4-HMAC-SHA256 Credential={}/s3, SignedHeaders=host, Signature={}"
    a, also_a, b = (
        key_digest("/", {"authorization": signed.format(*parts)}) for parts in ("a1", "a2", "b1")
    )
    assert a == also_a != b
    assert key_digest("/?api_key=a&page=1", {}) == key_digest("/?page=2&api_key=a", {})
    assert key_digest("/?api_key=a", {}) != key_digest("/?api_key=b", {})


def test_model_is_the_bodys_or_azures_deployment():
    assert model_of("/v1/chat", b'{"text": "\\"model\\": \\"x\\"", "model": "gpt\\n"}') == "gpt_n"
    assert model_of("/openai/deployments/east/chat", b'{"model": "gpt"}') == "east"


def test_an_image_weighs_far_less_than_its_bytes():
    request = Request(b'{"url": "data:image/png;base64,%b"}' % (b"A" * 10**6))
    assert 1000 <= request.weight(Unit.INPUT_TOKENS) < 1100
