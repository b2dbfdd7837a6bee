"""The interceptors on a real grpc.aio server and channel, over loopback. Messages are bytes."""

import asyncio
import json
import logging
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from types import SimpleNamespace

import grpc
import pytest
from grpc import StatusCode, aio

from aiobulkhead import Bulkhead, BulkheadFull, BulkheadGroup, Priority, Quota, is_refusal
from aiobulkhead._grpc import streams
from aiobulkhead.grpc import ServerInterceptor, client_interceptors
from tests.support.core_helpers import Spy

SHAPES = "unary_unary", "unary_stream", "stream_unary", "stream_stream"
# How a handler is written: `async def` that returns or yields, one that writes, or a plain `def`.
STYLES = "native", "context", "thread"
PUSHBACK = "grpc-retry-pushback-ms"

every_shape = pytest.mark.parametrize("shape", SHAPES)
every_style = pytest.mark.parametrize("style", STYLES)
both_sides = pytest.mark.parametrize("side", ["client", "server"])


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)


class Service:
    """A request is a script of words, which its handler follows. "say" sends one of a stream."""

    def __init__(self):
        self.gate, self.started, self.time_left = threading.Event(), 0, None
        self.holding = False
        self.closed = Bulkhead("secret-dependency")
        self.closed.pin(0)

    def follow(self, requests, context):
        """Yields messages to send, seconds to sleep, and arguments to abort with."""
        self.started += 1
        self.time_left = context.time_remaining()
        for word, _, value in (w.partition("=") for w in b" ".join(requests).decode().split()):
            if word == "say":
                yield b"said"
            elif word == "sleep":
                yield float(value)
            elif word == "hold":
                self.holding = True
                while not self.gate.is_set():
                    yield 0.002
            elif word == "abort":
                yield StatusCode[value], "mine"
            elif word == "code":
                context.set_code(StatusCode[value])
            elif word == "too-large":
                context.set_details("Received message larger than max (9 vs. 1)")
            elif word == "pushback":
                yield StatusCode.RESOURCE_EXHAUSTED, "busy", ((PUSHBACK, value),)
            elif word == "bug":
                raise KeyError("a bug")
            elif word == "depend":
                try:
                    with self.closed:
                        pass
                except BulkheadFull as full:
                    if value == "answer":
                        context.set_code(StatusCode.UNAVAILABLE)
                    elif value == "mixed":
                        raise ExceptionGroup("tasks", [full, KeyError()]) from None
                    else:
                        raise RuntimeError("secret") from full

    def handler(self, shape, style):
        many_in, many_out = shape.startswith("stream"), shape.endswith("stream")

        async def generator(request, context):
            if many_in and style == "context":
                requests = []
                while (message := await context.read()) is not aio.EOF:
                    requests.append(message)
            else:
                requests = [message async for message in request] if many_in else [request]
            for step in self.follow(requests, context):
                if isinstance(step, bytes):
                    yield step
                else:
                    await (asyncio.sleep(step) if isinstance(step, float) else context.abort(*step))

        async def coroutine(request, context):
            async for message in generator(request, context):
                if many_out:
                    await context.write(message)
            return None if many_out else b"said"

        def plain_generator(request, context):
            for step in self.follow([*request] if many_in else [request], context):
                if isinstance(step, bytes):
                    yield step
                else:
                    time.sleep(step) if isinstance(step, float) else context.abort(*step)

        def function(request, context):
            [*plain_generator(request, context)]
            return b"said"

        if style == "thread":
            behavior = plain_generator if many_out else function
        else:
            behavior = generator if many_out and style == "native" else coroutine
        return getattr(grpc, f"{shape}_rpc_method_handler")(behavior)

    def start(self, shape, script="say", method=None, **options):
        requests = iter([script.encode()]) if shape.startswith("stream") else script.encode()
        return getattr(self.channel, shape)(method or f"/t.Test/{shape}")(requests, **options)

    async def call(self, shape, script="say", **options):
        return await self.replies(shape, self.start(shape, script, **options))

    async def replies(self, shape, call):
        return [message async for message in call] if shape.endswith("stream") else [await call]

    async def failure(self, shape, script="say", **options):
        with pytest.raises(aio.AioRpcError) as caught:
            await self.call(shape, script, **options)
        return caught.value

    async def refusal(self, shape):
        """The error of a call that ends before its handler runs. A stream writes nothing.

        If a write crosses the server's status, grpc.aio's client reports INTERNAL in its place.
        """
        request = None if shape.startswith("stream") else b"say"
        call = getattr(self.channel, shape)(f"/t.Test/{shape}")(request)
        with pytest.raises(aio.AioRpcError) as caught:
            async with asyncio.timeout(60):
                await self.replies(shape, call)
        return caught.value

    @asynccontextmanager
    async def full(self, **options):
        started = self.started
        holder = self.start("unary_unary", "hold", **options)
        await until(lambda: self.started > started)
        yield
        self.gate.set()
        await holder
        await self.idle()

    async def idle(self):
        await until(lambda: not self.bulkhead.in_flight and not self.bulkhead.waiting)


@asynccontextmanager
async def running(side, style="native", **options):
    """A service with a limit of 1 on one side, which must be free again at the end."""
    service = Service()
    service.spy = Spy()
    options = {"initial_limit": 1, "policy": service.spy, **options}
    on_server = [ServerInterceptor(**options)] if side == "server" else []
    on_client = client_interceptors(**options) if side == "client" else []
    name = "grpc-server" if on_server else "grpc"
    service.bulkhead = (on_server or on_client)[0].group.bulkhead(name)
    handlers = {shape: service.handler(shape, style) for shape in SHAPES}
    with ThreadPoolExecutor(2) as threads:
        server = aio.server(threads, interceptors=on_server)
        for name in ("t.Test", "grpc.health.v1.Health"):
            server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])
        service.target = target = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        await server.start()
        try:
            async with aio.insecure_channel(target, interceptors=on_client) as service.channel:
                yield service
                await service.idle()
        finally:
            service.gate.set()
            await server.stop(None)
            await asyncio.to_thread(threads.shutdown)


def errors_in(caplog):
    return [record for record in caplog.records if record.levelno >= logging.ERROR]


SETUPS = [("client", "native"), *(("server", style) for style in STYLES)]
every_setup = pytest.mark.parametrize(("side", "style"), SETUPS)


@every_shape
@every_setup
async def test_the_excess_is_resource_exhausted_and_never_runs(side, style, shape, caplog):
    async with running(side, style, max_wait=0) as service:
        async with service.full():
            error = await service.refusal(shape)
        assert (error.code(), service.started) == (StatusCode.RESOURCE_EXHAUSTED, 1)
        assert await service.call(shape) == [b"said"]
    assert is_refusal(error) == (side == "client")
    if side == "server":
        assert "bulkhead" not in error.details() and PUSHBACK not in error.trailing_metadata()
    assert (service.spy.outcomes, errors_in(caplog)) == (["success"] * 2, [])


@every_shape
@every_setup
async def test_the_status_gives_the_outcome_and_reaches_the_caller_unchanged(side, style, shape):
    cases = {
        "abort=UNAVAILABLE": (StatusCode.UNAVAILABLE, "overload"),
        "say abort=RESOURCE_EXHAUSTED": (StatusCode.RESOURCE_EXHAUSTED, "overload"),
        "code=INTERNAL": (StatusCode.INTERNAL, "failure"),
        "too-large code=RESOURCE_EXHAUSTED": (StatusCode.RESOURCE_EXHAUSTED, "failure"),
        "say bug": (StatusCode.UNKNOWN, "failure"),
    }
    if style == "thread" and shape.endswith("stream"):
        del cases["say abort=RESOURCE_EXHAUSTED"]  # on which grpc itself can hang
    async with running(side, style, max_wait=None) as service:
        codes = [(await service.failure(shape, script)).code() for script in cases]
    assert list(zip(codes, service.spy.outcomes, strict=True)) == list(cases.values())


@every_shape
@every_style
async def test_a_dependencys_refusal_is_resource_exhausted_and_no_sample(style, shape, caplog):
    async with running("server", style, max_wait=None) as service:
        for script in ("depend", "say depend"):
            error = await service.failure(shape, script)
            assert error.code() == StatusCode.RESOURCE_EXHAUSTED
            assert "secret" not in str(error) and PUSHBACK not in error.trailing_metadata()
        assert (await service.failure(shape, "depend=answer")).code() == StatusCode.UNAVAILABLE
    assert service.spy.outcomes == errors_in(caplog) == []
    assert f"'/t.Test/{shape}' failed because its dependency 'secret-dependency'" in caplog.text


async def test_a_bug_beside_a_refusal_is_logged(caplog):
    async with running("server") as service:
        error = await service.failure("unary_unary", "depend=mixed")
    assert error.code() == StatusCode.RESOURCE_EXHAUSTED
    assert [record.exc_info[0] for record in errors_in(caplog)] == [ExceptionGroup]


async def test_the_clients_refusal_is_a_whole_grpc_error_and_a_whole_bulkhead_full():
    async with running("client", quotas=[Quota(1, per=3600)]) as service:
        await service.call("unary_unary")
        call = service.start("unary_unary", timeout=600)
        assert await call.code() == StatusCode.RESOURCE_EXHAUSTED
        error = pickle.loads(pickle.dumps(await service.failure("unary_unary", timeout=600)))
    assert isinstance(error, BulkheadFull) and (error.name, error.reason) == ("grpc", "quota")
    assert "bulkhead 'grpc'" in error.details() and "RESOURCE_EXHAUSTED" in str(error)
    assert int(error.trailing_metadata()[PUSHBACK]) == pytest.approx(
        error.retry_after * 1000, abs=1
    )


async def test_the_servers_quota_sets_the_pushback_at_once_if_the_deadline_is_too_near():
    async with running("server", quotas=[Quota(1, per=3600)], max_wait=None) as service:
        await service.call("unary_unary")
        error = await service.failure("unary_unary", timeout=600)
    assert 3_500_000 < int(error.trailing_metadata()[PUSHBACK]) <= 3_600_000


@every_style
@pytest.mark.parametrize(("seconds", "sent"), [(0, "0"), (0.25, "250"), (1e12, "2147483647")])
async def test_a_server_given_retry_after_sends_it_with_every_refusal(style, seconds, sent):
    async with running("server", style, retry_after=seconds) as service:
        errors = [await service.failure("unary_unary", "depend")]
        service.bulkhead.pin(0)
        errors += [await service.refusal(shape) for shape in SHAPES]
    assert [error.trailing_metadata()[PUSHBACK] for error in errors] == [sent] * 5


async def test_a_server_that_knows_no_wait_leaves_the_client_its_own_back_off():
    arrivals = []

    def key(details):
        arrivals.append(time.monotonic())
        return "grpc-server"

    policy = {
        "maxAttempts": 3,
        "initialBackoff": "0.1s",
        "maxBackoff": "1s",
        "backoffMultiplier": 2,
        "retryableStatusCodes": ["RESOURCE_EXHAUSTED"],
    }
    config = json.dumps({"methodConfig": [{"name": [{}], "retryPolicy": policy}]})
    async with running("server", key=key) as service:
        service.bulkhead.pin(0)
        async with aio.insecure_channel(service.target, [("grpc.service_config", config)]) as retry:
            code = await retry.unary_unary("/t.Test/unary_unary")(b"say").code()
    assert (code, len(arrivals)) == (StatusCode.RESOURCE_EXHAUSTED, 3)
    assert arrivals[-1] - arrivals[0] > 0.2  # 0.1 s and 0.2 s, less 20% of jitter


@every_setup
async def test_a_deadline_bounds_the_wait(side, style, caplog):
    async with running(side, style, max_wait=3600) as service, service.full():
        error = await service.failure("unary_unary", timeout=0.03)
        await until(lambda: not service.bulkhead.waiting)
    assert service.started == 1 and is_refusal(error) == (side == "client")
    assert errors_in(caplog) == []


async def test_the_client_waits_by_default_and_the_wait_comes_out_of_the_deadline():
    async with running("client") as service:
        async with service.full():
            call = service.start("unary_unary", timeout=9)  # sent to three figures
            await until(lambda: service.bulkhead.waiting)
            await asyncio.sleep(0.2)
        await call
    assert service.time_left < 8.9


async def test_a_missed_deadline_is_overload_unless_the_wait_or_a_long_stream_used_it_up():
    async with running("client") as service:
        await service.failure("unary_unary", "hold", timeout=0.05)
        assert service.spy.outcomes == ["overload"]
        service.bulkhead.pin(0)
        asyncio.get_running_loop().call_later(0.3, service.bulkhead.unpin)
        await service.failure("unary_unary", "hold", timeout=0.4)
        assert service.spy.outcomes == ["overload"]
        service.bulkhead.unpin()
        call = service.start("unary_stream", "say hold", timeout=1)
        if await call.read():
            assert await call.code() == StatusCode.DEADLINE_EXCEEDED
    assert service.spy.outcomes == ["overload", "success"]


@every_shape
async def test_pushback_pauses_the_client(shape):
    async with running("client") as service:
        began = time.monotonic()
        await service.failure(shape, "pushback=80")
        await service.call(shape)
        assert time.monotonic() - began >= 0.08
        await service.failure(shape, "pushback=200000")
        refusal = await service.failure(shape, timeout=100)
    assert (refusal.reason, service.started) == ("paused", 3)


@pytest.mark.parametrize(
    ("value", "respect"), [("-1", True), ("soon", True), ("", True), ("200000", False)]
)
async def test_pushback_that_names_no_wait_or_is_not_respected_pauses_nothing(value, respect):
    async with running("client", respect_retry_after=respect, max_wait=0) as service:
        await service.failure("unary_unary", f"pushback={value}")
        assert await service.call("unary_unary") == [b"said"]


@every_shape
async def test_a_clients_slot_is_free_by_the_time_that_its_call_returns(shape):
    async with running("client", max_wait=0) as service:
        for _ in range(10):
            await service.call(shape)
            assert service.bulkhead.in_flight == 0


@pytest.mark.parametrize("shape", ["unary_stream", "stream_stream"])
@every_setup
async def test_a_stream_holds_its_slot_and_is_timed_to_its_first_message(side, style, shape):
    async with running(side, style) as service:
        call = service.start(shape, "sleep=0.03 say hold say")
        await call.read()
        await asyncio.sleep(0.05)
        assert service.bulkhead.in_flight == 1
        service.gate.set()
        assert [await call.read(), await call.read()] == [b"said", aio.EOF]
    ((latency, held, _),) = service.spy.samples
    assert 0.029 <= latency <= held - 0.049


async def test_a_late_reader_is_not_latency():
    async with running("client") as service:
        call = service.start("unary_stream", "say say")
        await until(lambda: service.started)
        await service.channel.channel_ready()
        await asyncio.sleep(0.3)
        assert [message async for message in call] == [b"said"] * 2
    ((latency, held, _),) = service.spy.samples
    assert latency < held - 0.05


@every_setup
async def test_a_slow_upload_is_not_latency(side, style):
    async with running(side, style) as service:
        call = service.channel.stream_unary("/t.Test/stream_unary")()
        await call.write(b"say")
        await until(lambda: service.bulkhead.in_flight)
        await asyncio.sleep(0.05)
        await call.write(b"say")
        await call.done_writing()
        assert await call == b"said"
    ((latency, held, _),) = service.spy.samples
    assert latency <= held - 0.049


async def test_requests_are_pulled_only_as_they_are_sent_and_their_error_cancels_the_call():
    async def requests(broken):
        message = bytearray(b"say")
        yield message
        message[:] = b"sleep=0"
        yield message
        if broken:
            raise KeyError

    async with running("client") as service:
        method = service.channel.stream_stream("/t.Test/stream_stream", request_serializer=bytes)
        assert [message async for message in method(requests(False))] == [b"said"]
        assert await method(requests(True)).code() == StatusCode.CANCELLED


@every_shape
@every_setup
@pytest.mark.parametrize("script", ["hold", "say hold"])
async def test_a_cancelled_call_frees_its_slot(side, style, shape, script):
    async with running(side, style) as service:
        call = service.start(shape, script)
        if "say" in script and shape.endswith("stream"):
            await anext(aiter(call))  # or grpc's own thread could be left waiting to send it
        caller = asyncio.create_task(service.replies(shape, call))
        await asyncio.sleep(0)
        await until(lambda: service.holding)
        # With no interceptor, grpc can miss the cancellation of a reader's task.
        (caller if side == "client" else call).cancel()
        await asyncio.wait([caller])
        if style == "thread":  # its thread runs on
            await asyncio.sleep(0.02)
            assert service.bulkhead.in_flight == 1
            service.gate.set()
        await service.idle()
    assert caller.cancelled() and set(service.spy.outcomes) <= {"success"}


@pytest.mark.parametrize("taken", [0, 1])
async def test_a_plain_generator_that_grpc_leaves_suspended_frees_its_slot(taken):
    """On a real server grpc would leave its thread blocked, and the tests could not exit."""

    async def find_handler(details):
        return grpc.unary_stream_rpc_method_handler(lambda request, context: iter([b"a", b"b"]))

    async def serve():
        handler = await interceptor.intercept_service(find_handler, SimpleNamespace(method="/t/m"))
        responses = handler.unary_stream(b"", None)
        assert [next(responses) for _ in range(taken)] == [b"a"] * taken
        assert interceptor.group["grpc-server"].in_flight == 1
        return responses

    interceptor = ServerInterceptor()
    responses = await asyncio.create_task(serve())
    await asyncio.sleep(0)
    assert (interceptor.group["grpc-server"].in_flight, [*responses]) == (0, [])


@every_shape
@pytest.mark.parametrize("turns", range(4))
async def test_a_call_cancelled_as_it_starts_frees_its_slot(shape, turns, caplog):
    async with running("client") as service:
        call = service.start(shape, "hold")
        for _ in range(turns):
            await asyncio.sleep(0)
        assert call.cancel()
    assert (service.spy.outcomes, errors_in(caplog)) == ([], [])


@every_setup
async def test_a_call_cancelled_in_the_queue_leaves_it(side, style):
    async with running(side, style, max_wait=None) as service, service.full():
        call = service.start("stream_stream")
        await until(lambda: service.bulkhead.waiting)
        call.cancel()
        await until(lambda: not service.bulkhead.waiting)
    assert service.started == 1


@pytest.mark.parametrize("how", ["unread", "break", "stream_unary", "stream_stream"])
async def test_a_dropped_stream_frees_its_slot(how, monkeypatch):
    monkeypatch.setattr(streams, "ABANDONED", 0.05)
    async with running("client") as service:
        if how in SHAPES:
            call = getattr(service.channel, how)(f"/t.Test/{how}")()
            await call.write(b"say")
        else:
            call = service.start("unary_stream", "say say hold")
        if how == "break":
            async for _ in call:
                break
        await until(lambda: service.bulkhead.stats().admitted)
        del call
        assert await service.call("unary_unary") == [b"said"]
    # An unread call can be collected before its first message, and then it says nothing.
    successes = {"unread": (1, 2), "break": (2,)}.get(how, (1,))
    assert service.spy.outcomes in [["success"] * count for count in successes]


@every_shape
async def test_a_call_that_waits_on_the_server_is_not_abandoned(shape, monkeypatch):
    monkeypatch.setattr(streams, "ABANDONED", 0.005)
    async with running("client") as service:
        call = service.start(shape, "hold")
        await until(lambda: service.started)
        await asyncio.sleep(0.02)
        assert service.bulkhead.in_flight == 1
        call.cancel()


@every_shape
async def test_closing_the_channel_frees_the_slots(shape):
    async with running("client") as service:
        call = service.start(shape, "say hold")
        await until(lambda: service.started)
        await service.channel.close()
        await service.idle()
        assert set(service.spy.outcomes) <= {"success"}
        call.cancel()


async def test_a_stream_that_nobody_reads_gives_up_its_slot_and_still_works(monkeypatch):
    monkeypatch.setattr(streams, "ABANDONED", 0.02)
    async with running("client") as service:
        call = service.start("unary_stream", "say hold say say")
        await call.read()
        reader = asyncio.create_task(call.read())
        await asyncio.sleep(0.06)
        assert service.bulkhead.in_flight == 1  # it is only quiet
        service.gate.set()
        await reader
        await service.idle()
        assert [await call.read(), await call.read()] == [b"said", aio.EOF]
    assert service.spy.outcomes == ["success"]


@both_sides
async def test_the_method_is_the_kind_and_tenants_and_priorities_order_the_queue(side):
    def caller(details):
        return dict(iter(details.metadata if side == "client" else details.invocation_metadata))

    options = {
        "tenant": lambda details: caller(details)["tenant"],
        "priority": lambda details: Priority[caller(details)["tenant"].upper()],
    }
    async with running(side, max_wait=None, **options) as service:
        async with service.full(metadata=[("tenant", "normal")]):
            stats = service.bulkhead.stats()
            low = service.start("unary_unary", "code=INTERNAL", metadata=[("tenant", "low")])
            await until(lambda: service.bulkhead.waiting == 1)
            high = service.start("unary_unary", metadata=[("tenant", "high")])
            await until(lambda: service.bulkhead.waiting == 2)
        await low.code(), await high
    assert (stats.kinds, stats.tenants) == ({"/t.Test/unary_unary": 1}, {"normal": 1})
    assert service.spy.outcomes == ["success", "success", "failure"]


@both_sides
async def test_a_key_of_none_bypasses_the_limit(side):
    async with running(side, key=lambda details: None) as service:
        service.bulkhead.pin(0)
        assert [await service.call(shape) for shape in SHAPES] == [[b"said"]] * 4


async def test_health_checks_and_unknown_methods_pass_a_closed_server():
    async with running("server") as service:
        service.bulkhead.pin(0)
        assert await service.call("unary_unary", method="/grpc.health.v1.Health/unary_unary")
        error = await service.failure("unary_unary", method="/t.Test/missing")
    assert error.code() == StatusCode.UNIMPLEMENTED


@pytest.mark.parametrize(
    ("make", "options"),
    [
        *(
            (make, options)
            for make in (client_interceptors, ServerInterceptor)
            for options in (
                {"group": "grpc"},
                {"max_limit": 5, "group": BulkheadGroup()},
                {"tenant": "x-tenant"},
                {"max_wait": -1},
                {"max_limt": 5},
            )
        ),
        (client_interceptors, {"respect_retry_after": 1}),
        (ServerInterceptor, {"retry_after": -1}),
        (ServerInterceptor, {"exempt": ["Health"]}),
    ],
)
def test_a_bad_setting_is_refused_by_name(make, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        make(**options)
