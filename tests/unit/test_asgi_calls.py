"""The middleware under bare ASGI calls, for exact times, exact messages and trio."""

import asyncio
import itertools
from collections import Counter

import anyio
import pytest
import trio
import trio.testing

from aiobulkhead import Bulkhead, BulkheadFull, Fixed, Reason
from aiobulkhead._bulkhead import runtime_of
from aiobulkhead._serving.inbox import MOST_BUFFERED
from aiobulkhead.asgi import BulkheadMiddleware
from tests.support.core_helpers import Spy, settle
from tests.support.virtual_time import on_virtual_time

LEFT = {"type": "http.disconnect"}


def part(body=b"", more=False):
    return {"type": "http.request", "body": body, "more_body": more}


def start(status=200, media_type=b"text/plain"):
    headers = iter([(b"Content-Type", media_type)])
    return {"type": "http.response.start", "status": status, "headers": headers}


def chunk(body, more=True):
    return {"type": "http.response.body", "body": body, "more_body": more}


def saying(*messages):
    left = list(messages)

    async def receive():
        return left.pop(0) if left else await anyio.sleep_forever()

    return receive


async def request(middleware, path="/", receive=None, method="GET", **headers):
    """The start of the response, or None if there was none."""
    sent = []

    async def send(message):
        sent.append(message)

    pairs = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
    scope = {"type": "http", "method": method, "path": path, "headers": pairs}
    await middleware(scope, receive or saying(part()), send)
    return sent[0] if sent else None


async def slow(scope, receive, send):
    await anyio.sleep(1)
    await send(start())


def one_slot(app, **options):
    return BulkheadMiddleware(app, initial_limit=1, policy=Fixed(), max_wait=None, **options)


async def queued(middleware, **options):
    """A request that waits until the bulkhead is unpinned."""
    middleware.group.bulkhead("asgi").pin(0)
    task = asyncio.create_task(request(middleware, **options))
    await asyncio.sleep(1)
    return task


@on_virtual_time
@pytest.mark.parametrize(
    ("kind", "kinds"),
    [
        (None, {"GET /users/{}": 2, "POST /users/{}": 1}),
        (lambda scope: scope["method"], {"GET": 2, "POST": 1}),
    ],
)
async def test_the_kind_is_the_route_unless_one_is_given(kind, kinds):
    middleware = BulkheadMiddleware(slow, kind=kind)
    calls = [("/users/1", "GET"), ("/users/22", "GET"), ("/users/3", "POST")]
    requests = asyncio.gather(*(request(middleware, path, method=m) for path, m in calls))
    await settle()
    assert middleware.group["asgi"].stats().kinds == kinds
    await requests


@on_virtual_time
async def test_a_quiet_tenant_is_served_beside_a_flood():
    def tenant(scope):
        return dict(scope["headers"])[b"tenant"]

    middleware = BulkheadMiddleware(
        slow, initial_limit=4, policy=Fixed(), max_wait=2, tenant=tenant
    )
    flood = asyncio.gather(*(request(middleware, tenant="loud") for _ in range(100)))
    await settle()
    assert (await request(middleware, tenant="quiet"))["status"] == 200
    assert Counter(reply["status"] for reply in await flood)[503] > 80


@on_virtual_time
@pytest.mark.parametrize(
    ("status", "media_type", "chunks", "latency"),
    [
        (200, b"Text/Event-Stream; charset=utf-8", [b"", b"a", b"b"], 21),
        (200, b"application/x-ndjson", [b"a", b"b"], 11),
        (200, b"text/event-stream", [b""], 1),
        (200, b"application/json", [b"a"], 1),
        (503, b"text/event-stream", [b"a"], 1),
    ],
)
@pytest.mark.parametrize("length", ["0", "9"])
async def test_a_stream_is_timed_to_its_first_chunk(status, media_type, chunks, latency, length):
    async def app(scope, receive, send):
        await asyncio.sleep(1)
        await send(start(status, media_type))
        for body in chunks:
            await asyncio.sleep(10)
            await send(chunk(body))

    reply = await request(BulkheadMiddleware(app, policy=(spy := Spy())), content_length=length)
    assert [sample[:2] for sample in spy.samples] == [(latency, 1 + 10 * len(chunks))]
    assert list(reply["headers"]) == [(b"Content-Type", media_type)]


@pytest.mark.parametrize("headers", [{"content_length": "5"}, {"content_length": "x"}, {}])
async def test_a_stream_that_answers_an_upload_is_unanswered_until_its_first_chunk(headers):
    async def app(scope, receive, send):
        (ticket,) = runtime_of(middleware.group["asgi"]).limiter.running
        await receive(), await receive()
        await send(start(200, b"text/event-stream"))
        answered.append(ticket.latency is not None)
        await send(chunk(b"abc", more=False))
        answered.append(ticket.latency is not None)

    middleware, answered = BulkheadMiddleware(app), []
    await request(middleware, receive=saying(part(b"ab", True), part(b"cde")), **headers)
    assert answered == [False, True]


@on_virtual_time
@pytest.mark.parametrize("size", [0, 1, 100_000])
async def test_a_queued_body_is_buffered_only_so_far_and_keeps_its_order(size):
    numbers, heard = itertools.count(), []

    async def endless():
        return {**part(b"x" * size, more=True), "number": next(numbers)}

    async def app(scope, receive, send):
        heard.extend([(await receive())["number"] for _ in range(2000)])
        await send(start())

    task = await queued(middleware := one_slot(app), receive=endless)
    buffered = next(numbers)
    assert 0 < buffered * max(size, 200) <= MOST_BUFFERED + size
    middleware.group["asgi"].unpin()
    await task
    assert heard == [number for number in range(2001) if number != buffered]


@on_virtual_time
async def test_a_receive_that_is_under_way_at_admission_is_not_cancelled():
    messages = [part(b"late"), LEFT]

    async def lossy():
        message = messages.pop(0)
        await asyncio.sleep(5)
        return message

    async def app(scope, receive, send):
        assert [await receive(), await receive()] == [part(b"late"), LEFT]
        await send(start())

    task = await queued(middleware := one_slot(app), receive=lossy)
    middleware.group["asgi"].unpin()
    assert (await task)["status"] == 200


@on_virtual_time
async def test_an_error_from_receive_while_queued_reaches_the_app_and_then_the_server_unwrapped():
    async def too_large():
        raise OverflowError

    task = await queued(middleware := one_slot(lambda _, receive, __: receive()), receive=too_large)
    middleware.group["asgi"].unpin()
    with pytest.raises(OverflowError):
        await task


@on_virtual_time
@pytest.mark.parametrize("turns", range(2))
async def test_a_client_that_leaves_as_its_turn_comes_runs_nothing_and_loses_no_slot(turns):
    messages, ran = asyncio.Queue(), []
    task = await queued(middleware := one_slot(lambda *_: ran.append(1)), receive=messages.get)
    bulkhead = middleware.group["asgi"]
    bulkhead.unpin()
    for _ in range(turns):
        await asyncio.sleep(0)
    messages.put_nowait(LEFT)
    assert (await task, ran, bulkhead.in_flight, bulkhead.stats().samples) == (None, [], 0, 0)


@on_virtual_time
async def test_a_request_cancelled_in_the_queue_leaves_it():
    task = await queued(middleware := one_slot(slow))
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() and middleware.group["asgi"].waiting == 0


@pytest.mark.parametrize(("known", "sent"), [(41.2, b"42"), (0.01, b"1"), (None, b"7")])
async def test_a_dependencys_quota_says_when_to_retry(known, sent):
    async def app(scope, receive, send):
        raise RuntimeError from BulkheadFull("llm", 1, Reason.QUOTA, known)

    reply = await request(BulkheadMiddleware(app, retry_after=7))
    assert dict(reply["headers"])[b"retry-after"] == sent


@on_virtual_time
async def test_warnings_about_dependencies_are_bounded_and_come_again(caplog):
    async def app(scope, receive, send):
        raise BulkheadFull(scope["path"], 1)

    middleware = BulkheadMiddleware(app)
    for _ in range(2):
        for host in range(50):
            await request(middleware, f"/{host}\n")
        await asyncio.sleep(60)
    assert len(caplog.messages) == 20 and not any("\n" in line for line in caplog.messages)


def test_on_trio_it_serves_queues_refuses_and_drops_those_who_left():
    closed, replies = Bulkhead("closed"), {}
    closed.pin(0)

    async def app(scope, receive, send):
        if scope["type"] == "lifespan":
            return await receive()
        if scope["path"] == "/dependent":
            async with closed:
                pass
        await slow(scope, receive, send)

    async def ask(path, *messages):
        reply = await request(middleware, path, saying(*messages))
        replies[path] = reply and reply["status"]

    async def main():
        async with trio.open_nursery() as lifespan:
            lifespan.start_soon(middleware, {"type": "lifespan"}, trio.sleep_forever, None)
            async with trio.open_nursery() as requests:
                for arguments in (["/a"], ["/left", LEFT], ["/b"], ["/dependent"], ["/excess"]):
                    requests.start_soon(ask, *arguments)
                    await trio.testing.wait_all_tasks_blocked()
            lifespan.cancel_scope.cancel()

    middleware = one_slot(app, max_waiting=2, kind=lambda scope: None)
    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0.001))
    assert replies == {"/a": 200, "/left": None, "/b": 200, "/dependent": 503, "/excess": 503}
    assert middleware.group["asgi"].in_flight == 0
