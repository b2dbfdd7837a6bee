"""Listening to an ASGI client while its request is queued, the only way to learn that it left."""

from collections import deque
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

import anyio

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]

# Bytes of a queued request's body after which no more is asked for. A client that leaves with
# more than this to send goes unnoticed; a larger figure is held for every waiter.
MOST_BUFFERED = 256 * 1024
MESSAGE_COST = 256  # bytes counted for each message, so that tiny ones are bounded too


class Inbox:
    """Keeps what it hears for the app.

    A `receive` is never cancelled before the request is over: some would lose a message.
    """

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._heard: deque[Message | Exception] = deque()
        self._listening: anyio.Event | None = None
        self.queued = True
        self.client_left = False

    async def listen(self, on_leaving: Callable[[], None]) -> None:
        """Receive once, and then on for as long as the request is queued and there is room."""
        self._listening, room = anyio.Event(), MOST_BUFFERED
        try:
            while True:
                self._heard.append(message := await self._receive())
                if message["type"] == "http.disconnect":
                    self.client_left = True
                    on_leaving()
                room -= MESSAGE_COST + len(message.get("body", b""))
                if self.client_left or not self.queued or room <= 0:
                    return
        except Exception as exc:  # an outer middleware's, such as a bound on the body
            self._heard.append(exc)
        finally:
            self._listening.set()

    async def receive(self) -> Message:
        if not self._heard and self._listening is not None:
            await self._listening.wait()
        if not self._heard:
            return await self._receive()
        if isinstance(heard := self._heard.popleft(), Exception):
            raise heard
        return heard
