"""Decides, from its exit status alone, whether and when a node that has failed is restarted.

kvlaunch, `Cluster`, Spark and Ray all follow this policy. kvlaunch is packed with a copy of this
file, through a link in its sources, so the file may import only the standard library.

A status is a process's exit status, -N if signal N killed it, or None if it was lost with its host.
"""

import signal
from collections import deque

MAX_RESTARTS = 3
MAX_DELAY_SECONDS = 30
# A run that has lasted this long was no part of a crash loop.
HEALTHY_SECONDS = 30.0
# The status with which a server says that a restart would not help, as when a plug-in is missing.
BAD_SET_UP = 2

# The last two are a shell's, for a program that it cannot run or find.
_PERMANENT_FAILURES = (BAD_SET_UP, 126, 127)
_FIRST_DELAY_SECONDS = 0.25
_HOUR = 3600.0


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


class RestartPolicy:
    """The restarts of one node. Times are `time.monotonic()`."""

    def __init__(
        self, role: str, max_restarts: int = MAX_RESTARTS, max_delay: float = MAX_DELAY_SECONDS
    ) -> None:
        self.has_restarted = False
        self._role = role
        self._max_restarts = max_restarts
        self._backoff = Backoff(_FIRST_DELAY_SECONDS, max_delay)
        self._counted: deque[float] = deque()

    def is_recoverable(self, status: int | None) -> bool:
        """Whether a failure with this status calls for a restart. If not, it fails the job."""
        if self._max_restarts == 0:
            return False
        # A wrapper script exits with 128 + N when signal N kills its child.
        if status is None or status < 0 or status - 128 in signal.valid_signals():
            return True
        if self._role == "server":
            # A fenced server exits with whatever status its program gives an error. A job that has
            # survived a server's death does not need the replacement, however that fails.
            return self.has_restarted or status not in _PERMANENT_FAILURES
        # The scheduler's own status is the job's outcome.
        return self._role == "worker"

    def take_restart(
        self, status: int | None, started_at: float, exited_at: float, out_of_memory: bool = False
    ) -> float | None:
        """Counts a restart and returns the delay before it, or None if the hour's are used up."""
        # SIGKILL comes from outside, so it says nothing about a program that had enough memory.
        if status != -signal.SIGKILL or out_of_memory:
            while self._counted and exited_at - self._counted[0] >= _HOUR:
                self._counted.popleft()
            if len(self._counted) >= self._max_restarts:
                return None
            self._counted.append(exited_at)
        self.has_restarted = True
        return self._backoff.delay_after(exited_at - started_at)


def in_seconds(delay: float) -> str:
    """Ends a sentence that announces a restart."""
    return f" in {delay:g} s." if delay else "."
