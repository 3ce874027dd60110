"""Tells a crash loop from the odd death in a long job, and slows it down."""

from collections import deque

_HOUR = 3600.0
# A run that has lasted this long was no part of a crash loop.
HEALTHY_SECONDS = 30.0


class RestartLimit:
    """Of one node: allows `most` restarts within any hour."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._recent: deque[float] = deque()

    def take(self, now: float) -> bool:
        """Counts a restart, if one is allowed."""
        while self._recent and now - self._recent[0] >= _HOUR:
            self._recent.popleft()
        if len(self._recent) >= self._most:
            return False
        self._recent.append(now)
        return True


class Backoff:
    """The delays before restarts: none at first, and then `step` seconds, doubling up to `cap`."""

    def __init__(self, step: float, cap: float) -> None:
        self._step = step
        self._cap = cap
        self._next = 0.0

    def delay_after(self, run_seconds: float) -> float:
        delay = 0.0 if run_seconds >= HEALTHY_SECONDS else self._next
        self._next = min(max(2 * delay, self._step), self._cap)
        return delay


def in_seconds(delay: float) -> str:
    """The end of a sentence that announces a restart."""
    return f" in {delay:g} s." if delay else "."
