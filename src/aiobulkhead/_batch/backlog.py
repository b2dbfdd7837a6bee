"""The jobs that could start, and which of them goes first."""

import heapq
from collections import OrderedDict
from collections.abc import Hashable, Mapping

from .jobs import Job


class Backlog:
    """Gives out jobs in the order of their items or, if `fair`, spread over their destinations.

    A fair backlog cannot see which destination has room, since that may be a quota inside the
    function. But the jobs of one that has none stay active for longer, so it picks the destination
    with the fewest active jobs, and destinations that tie take turns.
    """

    def __init__(self, fair: bool) -> None:
        self._fair = fair
        self._heaps: OrderedDict[Hashable, list[Job]] = OrderedDict()  # served longest ago first

    def __bool__(self) -> bool:
        return bool(self._heaps)

    def push(self, job: Job) -> None:
        heapq.heappush(self._heaps.setdefault(job.destination if self._fair else None, []), job)

    def pop(self, active: Mapping[Hashable, int]) -> Job:
        """`active` counts the active jobs of each destination that has any."""
        chosen = next(iter(self._heaps))
        for destination in self._heaps:
            if destination not in active:  # so this looks at no more than `active` holds
                chosen = destination
                break
            if active[destination] < active[chosen]:
                chosen = destination
        job = heapq.heappop(heap := self._heaps.pop(chosen))
        if heap:
            self._heaps[chosen] = heap
        return job
