"""Gaps between calls, for when one call at a time is still too many.

`Backoff` is the mechanism: a gap that grows while calls fail, up to a bound, and closes when they
succeed. That is all that an outage needs. Against a server whose refusals keep coming back it would
keep forgetting, so two classes add a memory to it. `Pacer` learns the rate that a server allows
one client. `Turns` shares a server's few slots among many clients. None of them reads a clock.
For a server that queues calls and refuses none, see `rests`.
"""

import math
import random


class Backoff:
    """Exponential back-off for a whole stream of calls, and a slow start out of it, as in TCP.

    Ask `wait` before each call, and tell it of each call that is `sent` and how that ended.

    Args:
        first: The gap after one failure.
        longest: The bound on the gap, so a probe always follows.
        growth: Each further failure multiplies the gap by this.
    """

    __slots__ = ("_counted_from", "_credit", "_grown_at", "first", "gap", "growth", "longest")

    def __init__(self, first: float, longest: float, growth: float = 2.0) -> None:
        self.first, self.longest, self.growth = first, longest, growth
        self.gap = 0.0  # 0 while calls go freely
        self._credit = 0  # calls that may skip the gap, earned by successes
        self._counted_from = self._grown_at = -math.inf

    def wait(self, now: float) -> float:
        """Seconds until the next call may go."""
        if self._credit or not self.gap:
            return 0.0
        return max(0.0, self._counted_from + self.gap - now)

    def sent(self, now: float) -> None:
        self._counted_from, self._credit = now, max(0, self._credit - 1)

    def failed(self, sent: float, now: float, at_least: float = 0.0) -> None:
        """The call that went out at `sent` has failed. The gap grows, and counts from now."""
        self._credit = 0
        # A call sent before the gap last grew says nothing of the new gap, so a wave counts once.
        if sent >= self._grown_at:
            self.gap = min(self.longest, max(self.first, at_least, self.gap * self.growth))
            self._counted_from = self._grown_at = now

    def widen(self, seconds: float) -> None:
        """Make the gap at least that long, within its bound."""
        self.gap = min(self.longest, max(self.gap, seconds))

    def succeeded(self) -> None:
        """Halve the gap, and let two calls skip it. While calls succeed, nobody waits for long."""
        self.gap /= 2
        self._credit += 2
        if self.gap < self.first / 4:
            self.reset()

    def reset(self) -> None:
        """Close the gap at once."""
        self.gap, self._credit = 0.0, 0


# Refusals in a row that make a stall. With fewer, stray 503s make them; more are more waste.
STALL = 4
# Seconds between requests in a stall: at first, and at most.
FIRST_BACKOFF, LONGEST_BACKOFF = 0.1, 30.0
# A stall of paced requests backs off by this part of their gap at first, or by these seconds if
# that is less. More overshoots the moment when the server has room; less wastes requests.
RETRY_PART, LONGEST_RETRY = 0.25, 1.5
# Seconds between paced requests, at most. A server that seems slower than this had an outage.
LONGEST_GAP = 60.0
# The nth success in a row shortens the gap by n times this. More is refused more often; less is
# slower to find that the server allows more.
SPEEDUP = 0.0005
# The first estimate includes our own backing off, so each success also takes this part off it
# until the next stall. With none, a small job at three requests a second takes a quarter longer.
FIRST_SPEEDUP = 0.1
LATENCY_MEMORY = 4  # successes over which latency is averaged


class Pacer:
    """Keeps requests to the rate of a server that refuses some and does not say what it allows.

    A *stall* is a run of refusals, during which requests back off. A *cycle* lasts from the end of
    one stall to the end of the next. The server's allowance was spent at both ends, so the requests
    that it accepted in between are its rate. If a stall takes up most of a cycle, the pacer keeps
    to that rate. It then speeds up, ever faster as in CUBIC, until it stalls or is not needed.
    """

    def __init__(self) -> None:
        self.gap = 0.0  # seconds between requests, once the server's rate is known
        self._backoff = Backoff(FIRST_BACKOFF, LONGEST_BACKOFF)
        self._stalled = False
        self._first_estimate = False  # whether `gap` has yet to be tested by a stall
        self._refusals = 0  # in a row
        self._successes = 0  # in this cycle
        self._latency = 0.0
        # When the first and the last pause began, of those after which nothing has been served.
        self._pauses: tuple[float, float] | None = None
        self._cycle_began = self._last_sent = self._last_success = self._closed_until = -math.inf

    def wait(self, now: float) -> float:
        """Seconds until the next request may go."""
        paced = self.gap and not self._stalled
        spacing = self._last_sent + self.gap - now if paced else self._backoff.wait(now)
        return max(0.0, spacing, self._closed_until - now)

    def sent(self, now: float) -> None:
        self._last_sent = now
        self._backoff.sent(now)

    def refused(self, sent: float, asked: float | None, now: float) -> None:
        """The request that went out at `sent` was refused. `asked` is its Retry-After."""
        self._refusals += 1
        if asked and not self.gap:
            self._stalled = True  # the caller's own pause does the backing off
            self._pauses = self._pauses[0] if self._pauses else now, now
        elif self.gap or self._backoff.gap or self._refusals >= STALL:
            self._stalled = True
            self._closed_until = max(self._closed_until, now + (asked or 0))
            self._backoff.failed(sent, now, min(RETRY_PART * self.gap, LONGEST_RETRY))

    def accepted(self, sent: float, now: float) -> None:
        self._latency += (now - sent - self._latency) / (LATENCY_MEMORY if self._latency else 1)
        # While requests were being served, a cap on concurrency may explain the refusals.
        # One that was already on its way when a pause began does not end the stall either.
        first_pause, last_pause = self._pauses or (-math.inf, -math.inf)
        if self._stalled and (self.gap or sent > max(self._last_success, first_pause)):
            self._end_cycle(sent)
        if sent > first_pause:  # those that followed it may have been refused before it returned
            self._pauses = (last_pause, last_pause) if last_pause >= sent else None
        self._refusals, self._last_success = 0, now
        self._successes += 1
        if self.gap:
            self._speed_up()
        else:
            self._backoff.succeeded()
            self._stalled = self._stalled and self._backoff.gap > 0

    def _speed_up(self) -> None:
        part = SPEEDUP * self._successes + (FIRST_SPEEDUP if self._first_estimate else 0)
        self.gap *= 1 - min(0.5, part)
        if self.gap < self._latency / 2:  # a limit on concurrency can do the rest
            self.gap = 0.0
            self._backoff.reset()

    def _end_cycle(self, at: float) -> None:
        cycle, stall = at - self._cycle_began, at - self._last_success
        interval = cycle / max(1, self._successes)
        if self.gap:
            # The cycle may hold idle time, so it only bounds the gap. After the quick speed-up of
            # a first estimate, the stall shows how far that overshot.
            most = stall + self._latency if self._first_estimate else 2 * self.gap
            self.gap, self._first_estimate = min(interval, most, LONGEST_GAP), False
        elif stall > cycle / 2 and self._latency < interval < LONGEST_GAP:
            self.gap, self._first_estimate = interval, True
        if self.gap:
            self._backoff.gap /= 4  # so the next stall starts at half of where this one ended
        self._stalled, self._cycle_began, self._successes = False, at, 0


# The bound on a gap between turns: these seconds, or this many calls' times if that is longer.
# More leaves a recovered server unused for longer; less is refused more in a large fleet.
LONGEST_PAUSE, LONGEST_PAUSE_IN_CALLS = 30.0, 30
# A failure adds about this many calls' times to the gap, and these seconds at least. More idles the
# server; less is refused more. It varies by half, or clients that failed together stay in step.
STEP_IN_CALLS, SHORTEST_STEP = 1.5, 0.05
# In an outage a failure multiplies the gap by at least this. More is slower to see the recovery;
# less sends more probes. Outside one, it would starve a client that has had a run of bad luck.
OUTAGE_GROWTH = 1.3
OUTAGE = 25  # refusals in a row that are an outage; fewer can be bad luck among many clients
TIMED_OUT = 3  # calls' times after which an overload was a timeout, not a refusal
# Each success takes this part off the gap. More is refused more; less idles the server.
SHRINK = 0.007
LONGEST_TURN = 20  # calls; longer is less fair, and shorter leaves slots idle between turns
# A turn that is cut short moves the next one's length this part of the way to its own, and each
# success adds these calls. They shorten turns to one call at a server that allows no bursts.
TURN_CUT, TURN_GROWTH = 0.3, 0.05
CALL_MEMORY = 8  # successes over which a call's time is averaged


class Turns:
    """Gaps for a client that makes one call at a time, among others that it cannot see.

    After an outage, the gap closes as any back-off does. A server that refuses again and again
    is short of slots instead. Even gaps would leave half of those idle, since each call would have
    to find one anew, and no gaps would let the first clients keep them for good. So a client that
    gets in keeps its slot for a *turn* of several calls, and then stays away for a gap.
    """

    def __init__(self) -> None:
        self._backoff = Backoff(SHORTEST_STEP, LONGEST_PAUSE)
        self._between_turns = False
        self._outage = False
        self._failures = 0  # in a row
        self._turn = math.inf  # calls in a turn; no bound until one has been cut short
        self._served = 0  # calls in this turn
        self._won = 0  # turns in a row without a refusal
        self._call_time = 0.0

    @property
    def holding(self) -> bool:
        """Whether it leaves gaps at present."""
        return self._between_turns or self._turn < math.inf

    def wait(self, now: float) -> float:
        """Seconds until the next call may go."""
        return self._backoff.wait(now) if self._between_turns else 0.0

    def sent(self, now: float) -> None:
        self._backoff.sent(now)

    def failed(self, sent: float, now: float, overload: bool) -> None:
        """`overload` says that the server was reached, and refused the call or let it time out."""
        refused = overload and not now - sent > TIMED_OUT * self._call_time > 0
        backoff = self._backoff
        in_turn = backoff.gap > 0 and not (self._between_turns or self._outage)
        self._failures += 1
        self._outage = not refused or self._failures >= OUTAGE
        if in_turn and refused:  # the gap was long enough, and the turn too long
            turn, served = min(self._turn, LONGEST_TURN), min(self._served, LONGEST_TURN)
            self._turn = max(1, turn + TURN_CUT * (served - turn))
            backoff.sent(now)
        else:
            backoff.growth = OUTAGE_GROWTH if self._outage else 1
            backoff.longest = max(LONGEST_PAUSE, LONGEST_PAUSE_IN_CALLS * self._call_time)
            step = max(SHORTEST_STEP, STEP_IN_CALLS * self._call_time) + now - sent
            backoff.failed(sent, now, at_least=backoff.gap + step * random.uniform(0.5, 1.5))
        self._between_turns, self._won = True, 0

    def succeeded(self, sent: float, now: float) -> None:
        self._call_time += (now - sent - self._call_time) / (CALL_MEMORY if self._call_time else 1)
        self._failures = 0
        if self._outage:
            self._backoff.succeeded()
            self._between_turns, self._turn = False, math.inf
            self._outage = self._backoff.gap > 0
        elif self._backoff.gap:
            self._take_turn(now)

    def reset(self) -> None:
        """Close the gap at once."""
        self._backoff.reset()
        self._between_turns, self._outage, self._turn = False, False, math.inf
        self._failures = 0

    def _take_turn(self, now: float) -> None:
        backoff = self._backoff
        if self._between_turns:  # it begins; each one in a row is more proof that there is room
            backoff.gap *= 1 - min(0.5, SHRINK * self._won)
            self._served, self._won = 0, self._won + 1
        backoff.gap *= 1 - SHRINK
        backoff.sent(now)
        self._served += 1
        if self._turn < LONGEST_TURN:
            self._turn += TURN_GROWTH
        self._between_turns = self._served + 1 > self._turn
        if backoff.gap < self._call_time / 4:
            self.reset()
