"""The wait queue by itself: who is first, who is displaced, and what a parked line costs."""

from types import SimpleNamespace

import pytest

from aiobulkhead import Priority
from aiobulkhead._engine.holders import Holders
from aiobulkhead._engine.queue import WaitQueue
from aiobulkhead._engine.ticket import Ticket

LOW, NORMAL, HIGH = Priority.LOW, Priority.NORMAL, Priority.HIGH


def ticket(priority=NORMAL, tenant=None, kind=None, line=None, patient=False):
    made = Ticket(None, priority, kind, tenant)
    made.needs(line, None, None)
    if patient:
        made.be_patient()
    return made


def holding(tenants="", kinds=""):
    slots = SimpleNamespace(tenants=Holders(), kinds=Holders())
    slots.in_flight = max(len(tenants), len(kinds))
    for holders, names in (slots.tenants, tenants), (slots.kinds, kinds):
        for name in names:
            holders.add(name)
    return slots


def queued(options):
    queue, tickets = WaitQueue(), [ticket(**each) for each in options]
    for each in tickets:
        queue.push(each)
    return queue, tickets


def drain(queue, tickets, slots):
    order = []
    while (first := queue.first(slots)) is not None:
        queue.remove(first, served=True)
        order.append(tickets.index(first))
    return order


def each(label, values):
    return [{label: value} for value in values]


@pytest.mark.parametrize(
    ("waiters", "held", "order"),
    [
        ([{}, {}, {}], {}, [0, 1, 2]),
        (each("priority", [LOW, NORMAL, HIGH, NORMAL]), {}, [2, 1, 3, 0]),
        (each("tenant", "aabb"), {}, [0, 2, 1, 3]),
        (each("tenant", "aabb"), {"tenants": "a"}, [2, 3, 0, 1]),
        (each("kind", "xxy"), {"kinds": "xxy"}, [2, 0, 1]),
        (each("line", "ppq"), {}, [0, 2, 1]),
        ([{"tenant": "a", "priority": HIGH}, {"tenant": "b"}], {"tenants": "aaa"}, [0, 1]),
        ([{"tenant": "a", "line": "p"}, {"tenant": "b", "line": "q"}], {"tenants": "a"}, [1, 0]),
    ],
)
def test_order_of_service(waiters, held, order):
    queue, tickets = queued(waiters)
    assert drain(queue, tickets, holding(**held)) == order
    assert (queue.size, list(queue)) == (0, [])


@pytest.mark.parametrize(
    ("waiters", "newcomer", "displaced"),
    [
        ([{}, {}], {}, None),
        ([{}, {}], {"priority": HIGH}, 1),
        (each("priority", [LOW, NORMAL]), {"priority": HIGH}, 0),
        ([{}, {"patient": True}], {"priority": HIGH}, 0),
        (each("tenant", "aab"), {"tenant": "c"}, 1),
        (each("tenant", "aab"), {"tenant": "b"}, None),
        (each("tenant", "aaa"), {"tenant": "b", "priority": LOW}, None),
    ],
)
def test_who_leaves_a_full_queue(waiters, newcomer, displaced):
    queue, tickets = queued(waiters)
    assert queue.to_displace(ticket(**newcomer)) is (
        None if displaced is None else tickets[displaced]
    )


@pytest.mark.parametrize(
    ("waiters", "newcomer", "ahead"),
    [
        ([], {}, 0),
        ([{}] * 3, {}, 3),
        ([{}] * 3, {"priority": HIGH}, 0),
        ([{}] * 3, {"priority": LOW}, 3),
        (each("tenant", "aaaaa"), {"tenant": "b"}, 1),
    ],
)
def test_waiters_ahead_of_a_newcomer(waiters, newcomer, ahead):
    assert queued(waiters)[0].ahead_of(ticket(**newcomer)) == ahead


@pytest.mark.parametrize(
    "wake",
    [
        lambda queue, tickets: queue.line_of(tickets[0]).wake(),
        lambda queue, tickets: queue.wake_all(),
        lambda queue, tickets: queue.push(ticket(line="p")),
        lambda queue, tickets: queue.remove(tickets[1]),
    ],
    ids=["its constraint", "all", "a newcomer", "a departure"],
)
def test_parked_line_is_passed_over_until_it_is_woken(wake):
    queue, tickets = queued(each("line", "ppq"))
    queue.line_of(tickets[0]).park()
    assert (drain(queue, tickets, holding()), queue.size, queue.parked) == ([2], 2, 2)
    wake(queue, tickets)
    assert (queue.first(holding()), queue.parked) == (tickets[0], 0)


def test_kind_set_apart_can_be_parked_without_the_others():
    queue, tickets = queued(each("kind", "xxy"))
    queue.separate_kind(tickets[0]).park()
    assert (drain(queue, tickets, holding()), queue.parked) == ([2], 2)
