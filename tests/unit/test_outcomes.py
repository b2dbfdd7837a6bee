import asyncio
from contextlib import suppress

import aiohttp
import anthropic
import gevent
import httpx
import httpx2
import openai
import psycopg
import psycopg_pool
import pytest
import redis
import sqlalchemy.exc
import trio
import urllib3

from aiobulkhead import Bulkhead, BulkheadFull, Outcome, is_refusal
from tests.support.core_helpers import Spy, assert_whole, call
from tests.support.virtual_time import on_virtual_time

REQUEST = httpx2.Request("GET", "https://api.example.com")


async def outcome_of(exc, **options):
    bulkhead = Bulkhead("dep", policy=(spy := Spy()), **options)
    with pytest.raises(type(exc)) as raised:
        async with bulkhead:
            raise exc
    assert raised.value is exc
    await assert_whole(bulkhead)
    return spy.outcomes[0] if len(spy.samples) > bulkhead.limit else Outcome.IGNORE


def raised_from(exc, cause):
    exc.__cause__ = cause
    return exc


def status_errors(status):
    for http in (httpx, httpx2):
        request = http.Request("GET", "https://api.example.com")
        yield http.HTTPStatusError("", request=request, response=http.Response(status))
    for sdk in (openai, anthropic):
        yield sdk.APIStatusError("", response=httpx2.Response(status, request=REQUEST), body=None)
    yield aiohttp.ClientResponseError(None, (), status=status)


@pytest.mark.parametrize(
    ("statuses", "outcome"),
    [((429, 503, 504, 529), "overload"), ((500, 502), "failure"), ((302, 400, 404), "success")],
)
async def test_exception_that_carries_a_status_follows_the_table(statuses, outcome):
    for status in statuses:
        assert [await outcome_of(exc) for exc in status_errors(status)] == [outcome] * 5


class Hostile(Exception):
    @property
    def response(self):
        raise RuntimeError("no response was received")


class HostileTimeout(Hostile):
    pass


class RetryError(Exception):
    """As tenacity's, which is raised from the last attempt's error."""


REFUSAL = BulkheadFull("other", 1)
DEFAULTS = {
    Outcome.OVERLOAD: [
        TimeoutError(),
        httpx.ReadTimeout(""),
        httpx.ConnectTimeout(""),
        httpx2.WriteTimeout(""),
        aiohttp.ServerTimeoutError(),
        aiohttp.ConnectionTimeoutError(),
        openai.APITimeoutError(REQUEST),
        anthropic.APITimeoutError(REQUEST),
        redis.TimeoutError(),
        sqlalchemy.exc.TimeoutError(),
        psycopg_pool.PoolTimeout(),
        HostileTimeout(),
        gevent.Timeout(),
        trio.TooSlowError(),
        sqlalchemy.exc.InternalError("COMMIT", {}, psycopg.errors.TransactionTimeout()),
        raised_from(RetryError(), TimeoutError()),
        ExceptionGroup("", [KeyError(), TimeoutError(), REFUSAL]),
    ],
    Outcome.FAILURE: [
        KeyError(),
        ConnectionResetError(),
        httpx.ConnectError(""),
        aiohttp.ServerDisconnectedError(),
        openai.APIConnectionError(request=REQUEST),
        redis.ConnectionError(),
        sqlalchemy.exc.OperationalError("SELECT 1", {}, OSError()),
        Hostile(),
        urllib3.exceptions.TimeoutStateError(),
        sqlalchemy.exc.InternalError("", {}, psycopg.errors.IdleInTransactionSessionTimeout()),
        raised_from(ValueError(), TimeoutError()),
        raised_from(CYCLE := RetryError(), CYCLE),
    ],
    Outcome.IGNORE: [
        REFUSAL,
        raised_from(openai.APITimeoutError(REQUEST), REFUSAL),
        ExceptionGroup("", [REFUSAL]),
        asyncio.CancelledError(),
        GeneratorExit(),
        gevent.GreenletExit(),
    ],
}


@pytest.mark.parametrize(
    ("exc", "outcome"),
    [pytest.param(e, o, id=type(e).__name__) for o, errors in DEFAULTS.items() for e in errors],
)
async def test_real_exceptions_get_the_right_outcome(exc, outcome):
    assert await outcome_of(exc) is outcome


@pytest.mark.parametrize("kinds", [LookupError, (LookupError,), [OSError, LookupError]])
async def test_overload_on_adds_to_the_usual_ones(kinds):
    outcomes = [
        await outcome_of(e(), overload_on=kinds) for e in (KeyError, TimeoutError, EOFError)
    ]
    assert outcomes == ["overload", "overload", "failure"]


async def test_classify_overrules_the_default_unless_it_returns_none():
    def classify(exc):
        return Outcome.SUCCESS if isinstance(exc, KeyError) else None

    assert await outcome_of(KeyError(), classify=classify) is Outcome.SUCCESS
    assert await outcome_of(TimeoutError(), classify=classify) is Outcome.OVERLOAD


@pytest.mark.parametrize("classify", [lambda exc: 1 / 0, lambda exc: True])
async def test_broken_classify_is_logged_and_the_callers_exception_gets_out(classify, caplog):
    assert await outcome_of(TimeoutError(), classify=classify) is Outcome.OVERLOAD
    assert "classify failed" in caplog.text


@pytest.mark.parametrize(
    ("usual_calls", "deadline", "overloads"), [(20, 0.15, 0), (20, 2, 150), (0, 2, 0)]
)
@on_virtual_time
async def test_cancellation_is_overload_only_when_the_call_ran_far_longer_than_usual(
    usual_calls, deadline, overloads
):
    bulkhead = Bulkhead("dep", policy=(spy := Spy()))
    for _ in range(usual_calls):
        await call(bulkhead, 0.1)
    for _ in range(150):  # more than the window, which then holds no success
        with suppress(TimeoutError):
            async with asyncio.timeout(deadline):
                await call(bulkhead, 60)
    assert spy.outcomes[usual_calls:] == [Outcome.OVERLOAD] * overloads


def test_is_refusal_follows_causes_and_groups():
    wrapped = raised_from(OSError(), raised_from(KeyError(), REFUSAL))
    assert is_refusal(REFUSAL)
    assert is_refusal(raised_from(ValueError(), ExceptionGroup("", [EOFError(), wrapped])))
    assert not is_refusal(ExceptionGroup("", [raised_from(OSError(), TimeoutError())]))


def test_bug_in_the_handler_of_a_refusal_is_not_a_refusal():
    bug = KeyError()
    bug.__context__ = REFUSAL
    assert not is_refusal(bug)


def test_is_refusal_survives_a_cycle_of_causes():
    first = KeyError()
    assert not is_refusal(raised_from(first, raised_from(OSError(), first)))
