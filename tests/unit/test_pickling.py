"""Bulkheads, groups, adapters and decorated functions pickle as their settings."""

import asyncio
import copy
import functools
import gc
import inspect
import logging
import pickle
import ssl
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import httpx
import pytest
import requests
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from aiobulkhead import (
    AIMD,
    PID,
    Auto,
    Bulkhead,
    BulkheadFull,
    BulkheadGroup,
    Fixed,
    Quota,
    _copies,
)
from aiobulkhead import aiohttp as for_aiohttp
from aiobulkhead import httpx as for_httpx
from aiobulkhead import httpx2 as for_httpx2
from aiobulkhead.requests import BulkheadAdapter

HOURLY = [Quota(1, per=3600)]
ADAPTERS = [
    for_httpx.BulkheadTransport,
    for_httpx2.BulkheadTransport,
    for_aiohttp.BulkheadMiddleware,
    BulkheadAdapter,
]
AT_MODULE_LEVEL = Bulkhead("module")


@pytest.fixture(params=[pickle, cloudpickle], ids=lambda module: module.__name__)
def send(request, monkeypatch):
    """Unpickles in a registry that starts empty, as a spawned worker's does."""
    worker = _copies._Registry()

    def send(item):
        data = item if isinstance(item, bytes) else request.param.dumps(item)
        with monkeypatch.context() as patch:
            patch.setattr(_copies, "_registry", worker)
            return pickle.loads(data)

    return send


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def use(bulkhead):
    with bulkhead:
        pass


def double(number):
    """Twice the number."""
    return 2 * number


async def double_later(number):
    return 2 * number


def count_to(number):
    yield from range(number)


async def count_later(number):
    yield number


@AT_MODULE_LEVEL
def decorated(number):
    return AT_MODULE_LEVEL.in_flight, number


def rebound(number):
    return AT_MODULE_LEVEL.in_flight, number


rebound = AT_MODULE_LEVEL(rebound)


# Bulkheads


@pytest.mark.parametrize("policy", [None, Auto(), Fixed(), AIMD(), PID(target_latency=1)])
def test_copy_has_the_settings_and_none_of_the_calls(send, policy):
    original = Bulkhead("db", initial_limit=3, max_limit=9, max_wait=2, policy=policy)
    with original:
        twin = send(original)
    assert twin is not original
    assert (twin.name, twin.limit, twin.max_limit, twin.max_wait) == ("db", 3, 9, 2)
    assert (twin.in_flight, twin.stats().state) == (0, original.stats().state)


@pytest.mark.parametrize("make", [functools.partial(Bulkhead, "db"), BulkheadGroup, *ADAPTERS])
def test_all_copies_in_a_process_are_one_object_and_equal_settings_do_not_merge_two(send, make):
    first, second = make(), make()
    assert pickle.loads(pickle.dumps(first)) is first
    assert send(first) is send(first) is send(send(first)) is not first
    assert send(second) is not send(first)


def test_what_a_task_has_spent_stays_spent_for_the_next_task(send):
    original = Bulkhead("llm", quotas=HOURLY)
    use(send(original))
    gc.collect()
    with pytest.raises(BulkheadFull):
        use(send(original))


def test_only_the_copies_received_last_are_kept_alive(send, monkeypatch):
    monkeypatch.setattr(_copies, "MOST_KEPT", 2)
    busy, *others = [Bulkhead(name) for name in "abcd"]
    kept, copies = weakref.ref(send(busy)), []
    for other in others:
        copies.append(weakref.ref(send(other)))
        send(busy)
    gc.collect()
    assert kept() is not None
    assert [alive() is not None for alive in copies] == [False, False, True]


def test_pickling_does_not_keep_the_original_alive():
    alive = weakref.ref(pickle.loads(pickle.dumps(bulkhead := Bulkhead("db"))))
    del bulkhead
    gc.collect()
    assert alive() is None


def test_threads_that_unpickle_at_once_get_one_object():
    data, start = pickle.dumps(for_httpx.BulkheadTransport()), threading.Barrier(4)
    gc.collect()
    with ThreadPoolExecutor(4) as pool:
        copies = list(pool.map(lambda _: (start.wait(), pickle.loads(data))[1], range(4)))
    assert len(set(copies)) == 1


def test_assigned_settings_reach_a_copy_and_a_stale_pickle_does_not_undo_them(send):
    original = Bulkhead("db", max_limit=10)
    original.max_wait = 1
    stale = pickle.dumps(original)
    twin = send(stale)
    original.max_limit, original.min_limit, original.max_limit = 100, 50, 60
    original.max_wait, original.enforce, original.quotas = None, False, HOURLY
    send(original), send(stale), pickle.loads(stale)
    for each in original, twin:
        assert (each.min_limit, each.max_limit, each.max_wait) == (50, 60, None)
        assert (each.enforce, list(each.quotas)) == (False, HOURLY)


def test_a_workers_own_assignment_outlasts_its_next_task(send):
    original = Bulkhead("db")
    original.max_limit = 50
    send(original).max_limit = 5
    assert send(original).max_limit == 5


def test_list_that_is_changed_after_construction_does_not_change_the_copy(send):
    original = Bulkhead("db", quotas=(quotas := [*HOURLY]))
    quotas.clear()
    assert list(send(original).quotas) == HOURLY


class Database(Bulkhead):
    def __init__(self, connections):
        super().__init__("db", max_limit=connections)


class SmallTransport(for_httpx.BulkheadTransport):
    def __init__(self, size):
        super().__init__(max_limit=size)


def test_subclass_is_built_by_its_own_constructor(send):
    assert (type(twin := send(Database(7))), twin.max_limit) == (Database, 7)
    assert (type(twin := send(SmallTransport(7))), twin.group.max_limit) == (SmallTransport, 7)


@pytest.mark.parametrize("make", [functools.partial(Bulkhead, "db"), BulkheadGroup, *ADAPTERS[:3]])
def test_copying_a_configuration_does_not_double_a_limit(make):
    item = make()
    assert copy.copy(item) is copy.deepcopy({"item": item})["item"] is item


# The warning


@pytest.mark.parametrize("make", [functools.partial(Bulkhead, "llm"), BulkheadGroup, *ADAPTERS])
def test_quota_that_is_copied_to_another_process_is_warned_of_once(send, make, caplog):
    original = make(quotas=HOURLY)
    pickle.loads(pickle.dumps(original)), send(make())
    assert warnings_in(caplog) == []
    send(original), send(original)
    (warning,) = warnings_in(caplog)
    assert "1 calls per 3600 s" in warning and "SharedLimit.from_url" in warning


def test_members_of_a_copied_group_share_one_warning(send, caplog):
    group = BulkheadGroup()
    group.bulkhead("a", quotas=HOURLY), group.bulkhead("b", quotas=HOURLY)
    for member in send(group).values():
        use(member)
    assert len(warnings_in(caplog)) == 1


# Groups


def test_member_is_the_member_of_its_groups_copy_whichever_comes_first(send):
    group = BulkheadGroup(max_limit=7)
    first = send(group.bulkhead("a", max_wait=3))
    assert first is send(group)["a"] and (first.max_limit, first.max_wait) == (7, 3)
    assert send(group).bulkhead("b") is send(group.bulkhead("b"))
    assert pickle.loads(pickle.dumps(group["a"])) is group["a"]


def test_member_that_outlives_all_other_references_to_its_group_pickles(send):
    member = BulkheadGroup(max_limit=7).bulkhead("a")
    gc.collect()
    assert send(member).max_limit == 7


def test_group_brings_the_members_that_have_settings_of_their_own(send, caplog):
    group, added = BulkheadGroup(max_size=5), Bulkhead("added", max_waiting=4)
    group.max_limit = 30
    group.add(added).max_limit = 20
    group.bulkhead("plain")
    group.bulkhead("optioned", max_wait=3, classify=functools.partial(double))
    group.bulkhead("assigned").max_limit = 2
    send(group)
    twin = send(group)
    assert {name: member.max_limit for name, member in twin.items()} == {
        "added": 20,
        "optioned": 30,
        "assigned": 2,
    }
    assert twin["added"] is send(added) and twin["optioned"].max_wait == 3
    group.max_limit = 40
    assert {member.max_limit for member in send(group).values()} == {40}
    assert twin.bulkhead("new").max_limit == 40
    assert warnings_in(caplog) == []


def test_options_that_come_too_late_for_a_workers_member_are_warned_of(send, caplog):
    group = BulkheadGroup()
    send(group).bulkhead("a"), send(group).bulkhead("b")
    group.bulkhead("a", max_waiting=1), group.add(Bulkhead("b"))
    send(group), send(group)
    assert len(warnings_in(caplog)) == 2


# Adapters


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("group_first", [True, False])
def test_adapters_group_is_one_object_however_it_arrives(send, adapter, group_first):
    original = adapter(max_limit=7)
    original.group.bulkhead("slow.example", max_wait=3)
    if group_first:
        send(original.group)
    twin = send(original)
    assert twin.group is send(original.group) is not original.group
    assert (twin.group["slow.example"].max_wait, twin.group.bulkhead("new").limit) == (3, 7)
    assert twin.group.max_wait is original.group.max_wait  # which means the request's own timeout


def ok(request):
    return httpx.Response(200)


def by_path(request):
    return request.url.path


def test_copied_transport_serves_requests_and_its_pickle_does_not_grow_with_hosts(send):
    original = for_httpx.BulkheadTransport(httpx.MockTransport(ok), key=by_path)
    size = len(pickle.dumps(original))
    httpx.Client(transport=original).get("http://a.example/old")
    assert len(pickle.dumps(original)) == size
    httpx.Client(transport=send(original)).get("http://a.example/new")
    assert list(send(original).group) == ["/new"]


def test_session_is_sent_with_one_adapter_and_its_assigned_retries(send):
    session, adapter = requests.Session(), BulkheadAdapter(max_limit=7)
    adapter.max_retries = requests.adapters.Retry(4)
    session.mount("https://", adapter)
    twin = send(session).get_adapter("https://a.example")
    assert twin is send(adapter) and (twin.max_retries.total, twin.group.max_limit) == (4, 7)
    assert send(copy.deepcopy(adapter)).group is not twin.group


@pytest.mark.parametrize(
    "options",
    [{"verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}, {"transport": httpx.HTTPTransport()}],
)
def test_transport_with_a_part_that_cannot_be_pickled_says_what_to_give(options):
    with pytest.raises(TypeError, match=r"cannot pickle a BulkheadTransport with .* give"):
        pickle.dumps(for_httpx.BulkheadTransport(**options))


# Functions


@pytest.mark.parametrize("function", [double, functools.partial(double), (2).__mul__])
def test_function_that_keeps_its_name_is_sent_with_its_bulkhead(send, function):
    bulkhead = Bulkhead("llm", quotas=HOURLY)
    assert send(bulkhead(function))(4) == 8
    with pytest.raises(BulkheadFull):
        use(send(bulkhead))


def test_function_of_every_sort_stays_of_that_sort(send):
    bulkhead = Bulkhead("llm")
    for function, is_of_sort in (
        (double, inspect.isfunction),
        (double_later, inspect.iscoroutinefunction),
        (count_to, inspect.isgeneratorfunction),
        (count_later, inspect.isasyncgenfunction),
    ):
        for limited in bulkhead(function), send(bulkhead(function)):
            assert is_of_sort(limited) and inspect.unwrap(limited) is function
            assert (limited.__name__, limited.__doc__) == (function.__name__, function.__doc__)
            assert inspect.signature(limited) == inspect.signature(function)
    assert asyncio.run(send(bulkhead(double_later))(4)) == 8


@pytest.mark.parametrize("function", [decorated, rebound])
def test_function_decorated_at_module_level_is_sent_by_name(send, function):
    assert send(function) is function and function(4) == (1, 4)


def test_function_under_two_bulkheads_is_sent_with_both(send):
    outer, inner = Bulkhead("outer"), Bulkhead("inner", quotas=HOURLY)
    limited = send(outer(inner(double)))
    assert limited(4) == 8 and send(outer).stats().admitted == send(inner).stats().admitted == 1


def test_closures_are_sent_by_cloudpickle(send):
    bulkhead = Bulkhead("llm")

    @bulkhead
    def ask():
        with bulkhead:
            return bulkhead

    assert send(cloudpickle.dumps(ask))() is send(bulkhead)
    assert send(bulkhead).stats().admitted == 2


async def homepage(request):
    return PlainTextResponse("hello")


async def test_picklable_function_still_works_as_a_route_and_as_a_method():
    app = Starlette(routes=[Route("/", Bulkhead("web")(homepage))])
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
        assert (await client.get("http://app/")).text == "hello"

    class Number(int):
        twice = Bulkhead("db")(double)

    assert Number(4).twice() == 8
