"""Tells a crash loop from the odd death in a long job."""

from collections import deque

_HOUR = 3600.0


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
