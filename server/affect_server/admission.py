"""Decides at once whether a call is taken on. Each kind of call has a lane, so that one kind cannot crowd out another.

A lane refuses a call when it is full, and also when its recent pace says that the call would miss its deadline. Without
that, a long queue would spend all its time on replies that nobody is waiting for any more.
"""

import contextlib
import math
import random
import time
from collections import deque
from collections.abc import Callable, Iterator

from affect_server import telemetry
from affect_server.errors import AffectError, OverloadedError

MAX_CHARACTERS = 2**19  # to encode; some ten seconds of work on two cores
BUSY = 8  # with fewer calls under way, no deadline is too short to try
MEMORY = 64  # the pace is that of about this many calls
KNOWN = 8  # calls ended, before the pace counts
STALL_S = 3  # with no call done for this long, the models are down rather than slow
MARGIN = 1.4  # for calls that are longer than the usual one
IN_TIME = 0.98  # of a deadline; a caller may hang up a moment before it passes here
RETRY_AFTER_S = (0.05, 5.0)


class Lane:
    def __init__(self, name: str, width: int, capacity: int, clock: Callable[[], float] = time.monotonic) -> None:
        """`width` calls share the work at a time, and the rest of `capacity` wait."""
        self.count = 0
        self._starts: deque[float] = deque(maxlen=width)  # when the latest calls began their work
        self._width, self._capacity = width, capacity
        self._characters = self._ended = 0
        self._clock = clock
        self._updated_at = self._moved_at = clock()
        # Sums that fade: time with a call under way, time that calls spent here, and calls done.
        self._busy_s = self._spent_s = self._done = 0.0
        telemetry.UNDER_WAY.labels(name).set_function(lambda: self.count)
        telemetry.QUEUE_DEPTH.labels(name).set_function(lambda: max(self.count - width, 0))

    @contextlib.contextmanager
    def admitted(self, remaining_s: float | None, characters: int = 0) -> Iterator[None]:
        """Hold a place, or raise `OverloadedError`."""
        self._update()
        characters = min(characters, MAX_CHARACTERS // 2)  # so that the largest call can find room
        if self.count >= self._capacity or self._characters + characters > MAX_CHARACTERS:
            raise self._refusal("the queue is full")
        now, allowed_s = self._updated_at, remaining_s or math.inf
        expected_s = self._wait_s() + self._work_s()
        hopeless = MARGIN * expected_s > allowed_s
        if hopeless and self.count >= BUSY and self._ended >= KNOWN:
            raise self._refusal(f"the call would take about {expected_s:.2f} s, too long for its deadline")
        if not self.count:
            self._moved_at = now
        if self.count < self._width:
            self._starts.append(now)
        self.count += 1
        self._characters += characters
        worked = True
        try:
            yield
        except AffectError:
            worked = False
            raise
        finally:
            self._update()
            self.count -= 1
            self._characters -= characters
            if worked:
                if self.count >= self._width:
                    self._starts.append(self._updated_at)
                self._moved_at = self._updated_at
                kept = 1 - 1 / MEMORY
                self._busy_s, self._spent_s = kept * self._busy_s, kept * self._spent_s
                # A call that expires against the forecast is not done, or each such miss would let more calls in.
                missed = not hopeless and self._updated_at - now > IN_TIME * allowed_s
                self._done = kept * (self._done + (not missed))
                self._ended += 1

    def _update(self) -> None:
        now = self._clock()
        elapsed, self._updated_at = max(min(now, self._moved_at + STALL_S) - self._updated_at, 0), now
        self._busy_s += elapsed * bool(self.count)
        self._spent_s += elapsed * self.count

    def _each_s(self) -> float:
        return self._busy_s / max(self._done, 1)

    def _work_s(self) -> float:
        """More company than usual may cost nothing, since calls share steps."""
        usual = self._spent_s / self._busy_s if self._busy_s else 0
        return self._each_s() * min(self.count + 1, usual, self._width)

    def _wait_s(self) -> float:
        """Past the width, each call adds its time. But calls that began together free no place until they all end."""
        rounds, place = divmod(self.count, self._width)
        if not rounds:
            return 0
        freed_at = self._starts[place] + rounds * self._work_s()
        return max(self._each_s() * (self.count + 1 - self._width), freed_at - self._updated_at)

    def _refusal(self, cause: str) -> OverloadedError:
        # Until a quarter of the calls are done, and spread out, so that the refused do not all return together.
        pause_s = min(max(self._each_s() * self.count / 4, RETRY_AFTER_S[0]), RETRY_AFTER_S[1])
        return OverloadedError(f"{cause}, with {self.count} calls under way", pause_s * random.uniform(0.5, 1.5))
