"""What each event does to the world, and when."""

import math
from collections.abc import Iterator
from random import Random
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .world import World

Script = Iterator[float]  # changes the world, and yields the seconds until its next change
STEPS = 20  # in a gradual change


def _for_a_third(world: "World", target: object, **changes: float) -> Script:
    before = {name: getattr(target, name) for name in changes}
    yield world.third
    vars(target).update(changes)
    yield world.third
    vars(target).update(before)


def _overload(world: "World") -> float:
    """The multiple of the usual traffic that is 1.5 to 3.5 times the capacity."""
    return (1.5 + 2 * world.incident.severity) / world.incident.load


def nothing(world: "World") -> Script:
    yield 0


def longer_route(world: "World") -> Script:
    detour = world.incident.work * (1 + 5 * world.incident.severity)
    return _for_a_third(world, world, detour=detour, detoured=1)


def slow_replica(world: "World") -> Script:
    detour = world.incident.work * (5 + 15 * world.incident.severity)
    return _for_a_third(world, world, detour=detour, detoured=0.25)


def wandering_latency(world: "World") -> Script:
    incident, rng, level = world.incident, Random(world.incident.seed + 1), 0.0
    yield world.third
    world.detoured = 1
    while True:
        level = 0.9 * level + rng.gauss(0, 0.2 + 0.2 * incident.severity)
        world.detour = incident.work * math.exp(level)
        yield 3 * incident.work


def growth(world: "World") -> Script:
    world.traffic = 1 / (3 + 7 * world.incident.severity)
    yield world.third
    world.traffic = 1


def bursts(world: "World") -> Script:
    world.burst = 2 + round(world.incident.workers * world.incident.severity / 4)
    world.traffic = 0.5
    yield 0


def cache_goes_cold(world: "World") -> Script:
    world.cache_hits = 0.5 + 0.4 * world.incident.severity
    return _for_a_third(world, world, cache_hits=0)


def stray_429s(world: "World") -> Script:
    return _for_a_third(world, world, strays=0.02 + 0.15 * world.incident.severity)


def surge(world: "World") -> Script:
    return _for_a_third(world, world, traffic=_overload(world))


def ramp(world: "World") -> Script:
    yield world.third
    for step in range(1, STEPS + 1):
        world.traffic = _overload(world) ** (step / STEPS)
        yield 1.5 * world.third / STEPS
    world.traffic = 1


def deploy_in_a_surge(world: "World") -> Script:
    yield world.third
    world.traffic = _overload(world)
    for index in range(len(world.processes)):
        yield world.third / 2 / len(world.processes)
        world.processes[index] = world.new_process()
    yield world.third / 2
    world.traffic = 1


def overloaded_from_the_start(world: "World") -> Script:
    world.traffic = _overload(world)
    yield 2 * world.third
    world.traffic = 1


def slowdown(world: "World") -> Script:
    return _for_a_third(world, world.server, health=1 / (3 + 4 * world.incident.severity))


def creeping_slowdown(world: "World") -> Script:
    yield world.third
    for step in range(1, STEPS + 1):
        world.server.health = (3 + 4 * world.incident.severity) ** (-step / STEPS)
        yield 1.5 * world.third / STEPS
    world.server.health = 1


def lost_workers(world: "World") -> Script:
    left = math.ceil(world.incident.workers / (3 + 4 * world.incident.severity))
    return _for_a_third(world, world.server, workers=left)


def noisy_neighbour(world: "World") -> Script:
    """Another client, which has no limiter, takes 50 to 80% of the capacity."""
    incident, rng = world.incident, Random(world.incident.seed + 1)
    yield world.third
    until = world.agenda.now + world.third
    while world.agenda.now < until:
        yield rng.expovariate(incident.capacity * (0.5 + 0.3 * incident.severity))
        if not world.server.refuses:
            world.server.submit(world.draw_work(rng), None)


def hang(world: "World") -> Script:
    yield world.third
    world.hung = 1
    yield world.third * (0.2 + 0.8 * world.incident.severity)
    world.hung = 0


def some_calls_hang(world: "World") -> Script:
    return _for_a_third(world, world, hung=0.05 + 0.3 * world.incident.severity)


def stalls(world: "World") -> Script:
    yield world.third
    for _ in range(3):
        world.server.health = 0
        yield world.incident.work * (3 + 12 * world.incident.severity)
        world.server.health = 1
        yield world.third / 3


def restart(world: "World") -> Script:
    """It refuses connections for a while, and comes back with cold caches."""
    yield world.third
    world.go_down()
    yield world.third * (0.1 + 0.3 * world.incident.severity)
    world.down = False
    for tenths in range(2, 11):
        world.server.health = tenths / 10
        yield world.third / 16


SCRIPTS = {
    script.__name__.replace("_", " "): script
    for script in (
        *(nothing, longer_route, slow_replica, wandering_latency, growth, bursts),
        *(cache_goes_cold, stray_429s, surge, ramp, deploy_in_a_surge, overloaded_from_the_start),
        *(slowdown, creeping_slowdown, lost_workers, noisy_neighbour, hang, some_calls_hang),
        *(stalls, restart),
    )
}
