"""What the launcher reads from a node's log, because no exit status can tell it.

Whether a server or the scheduler is restarted depends on its status alone: see restart_policy.py.
"""

import re
import time

from kvlaunch.job import Node, Role

_WAITING = b"waiting to start:"
_FAILURE = re.compile(rb"job failed(?: at (worker|server) (\d{1,9}))?:")
_CLOSED = re.compile(rb"\] worker (\d{1,9})(?: \(.*\))? has closed its store")
_GONE_ON_WITHOUT = re.compile(rb"\] worker (\d{1,9}) .*\. Rounds go on without it\.")
_STATUS_PAGE = re.compile(rb"the status page is at (http://[!-~]+ on [!-~]+)")

# The error of a replacement for a worker that had closed its store before it failed.
TOO_LATE = re.compile(r"has closed its store, which is for good|the job is over\.")


class LogEvents:
    """The events in one process's log. The relay's thread calls `scan`; the main thread reads.

    Times are `time.monotonic()` when the line was read. Only a scheduler has any but the first.
    """

    def __init__(self, node: Node) -> None:
        # When it last said that it was waiting for the job to start.
        self.waited_to_start_at: float | None = None
        # When it said that the job had failed, and which node it named as the cause.
        self.failed_at: float | None = None
        self.culprit: Node | None = None
        # The workers that have closed their stores, and had not died before.
        self.closed_workers: set[Node] = set()
        # The status page's address, as "URL on HOST".
        self.status_page: str | None = None
        # The main thread sets this to have all later lines ignored.
        self.closed = False
        self._node = node
        self._dead_workers: set[Node] = set()

    def scan(self, lines: bytes) -> None:
        if self.closed:
            return
        if _WAITING in lines:
            self.waited_to_start_at = time.monotonic()
        if self._node.role is not Role.SCHEDULER:
            return
        self._dead_workers |= _workers(_GONE_ON_WITHOUT, lines)
        self.closed_workers |= _workers(_CLOSED, lines) - self._dead_workers
        if page := _STATUS_PAGE.search(lines):
            self.status_page = page[1].decode()
        for role, rank in _FAILURE.findall(lines):
            self.failed_at = self.failed_at or time.monotonic()
            if role and not self.culprit:
                self.culprit = Node(Role(role.decode()), int(rank))


def _workers(pattern: re.Pattern[bytes], lines: bytes) -> set[Node]:
    return {Node(Role.WORKER, int(rank)) for rank in pattern.findall(lines)}
