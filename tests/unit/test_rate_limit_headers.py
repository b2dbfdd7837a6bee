import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiobulkhead._http.rate_limits.request import Request, key_digest, model_of
from aiobulkhead._outcomes.quota_headers import Unit, readings
from aiobulkhead._outcomes.waits import retry_after

DATE, EPOCH = "Mon, 01 Jan 2001 00:00:00 GMT", 978307200  # far from our own clock


def family(pattern, limit=100, remaining=50, reset=5):
    figures = {"limit": limit, "remaining": remaining, "reset": reset}
    return {pattern.format(name): str(value) for name, value in figures.items()}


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
        ({"x-shopify-shop-api-call-limit": "50/100"}, "api calls", None),
        (family("ratelimit-{}", limit="100, 100;w=10"), "requests", 5),
        ({"ratelimit": "limit=100, remaining=50, reset=5"}, "requests", 5),
        ({"ratelimit": '"a,b"; r=50; t=30', "ratelimit-policy": '"a,b";q=100;w=60'}, "a_b", 30),
    ],
)
def test_each_family_is_read(headers, name, reset):
    assert read(headers) == [(name, 100, 50, reset)]


def test_each_ietf_policy_is_a_quota_even_if_its_size_is_not_stated():
    headers = {"ratelimit": '"hour";r=9;t=30, "day";r=70;t=900', "ratelimit-policy": '"day";q=99'}
    assert read(headers) == [("hour", None, 9, 30), ("day", 99, 70, 900)]


@pytest.mark.parametrize("pattern", [OPENAI, PLAIN, ANTHROPIC, "ratelimit-{}"])
@pytest.mark.parametrize(
    "fault",
    [{"limit": x} for x in (0, -1, "many", "nan", "inf", 1e30)]
    + [{"remaining": x} for x in (-1, "", "nan", 1000)]
    + [{"reset": x} for x in (-5, "", "soon", "nan", "inf", "9999h", 9e7, 2 * EPOCH, "9" * 400)],
    ids=lambda fault: str(fault)[:24],
)
def test_malformed_or_absurd_figure_voids_its_quota(pattern, fault):
    assert read(family(pattern, **fault)) == []


NAMES = [*family(OPENAI), *family(PLAIN), *family(ANTHROPIC), "ratelimit", "ratelimit-policy"]
PIECES = st.sampled_from([*'0159.-;,="/ ', "r=", "t=", "q=", "ms", "h", "e9", "0001-01-01", "\n"])


@given(st.fixed_dictionaries(dict.fromkeys([*NAMES, "date"], st.lists(PIECES).map("".join))))
def test_no_header_raises_or_puts_a_control_character_in_a_name(headers):
    assert all(each.name.isprintable() and each.remaining >= 0 for each in readings(headers))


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
