"""Behaviour of our dependencies that sets the oldest versions we declare."""

import asyncio

import anyio


async def test_a_lock_released_as_its_waiter_is_cancelled_can_be_taken():
    # httpcore guards each connection with this lock. In older anyio, requests could hang on it
    # for good after a cancellation, each with its slot.
    lock = anyio.Lock()
    await lock.acquire()
    waiter = asyncio.create_task(lock.acquire())
    await asyncio.sleep(0)
    waiter.cancel()
    lock.release()
    async with asyncio.timeout(1), lock:
        assert lock.locked()
    assert waiter.cancelled()
