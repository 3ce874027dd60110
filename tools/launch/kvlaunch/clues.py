"""What the launcher learns from a node's log."""

import re
import time

from kvlaunch.job import Node, Role

_FAILURE = re.compile(rb"job failed(?: at (worker|server) (\d{1,9}))?:")
_CLOSED = re.compile(rb"\] worker (\d{1,9})(?: \(.*\))? has closed its store")
_GONE_ON_WITHOUT = re.compile(rb"\] worker (\d{1,9}) .*\. Rounds go on without it\.")
_MISSING_SERVERS = re.compile(rb"waiting to start: missing [^;\n]*server")
_NO_SCHEDULER = re.compile(rb"waiting to start: .* has not answered for ")
_STATUS_PAGE = re.compile(rb"the status page is at (http://[!-~]+ on [!-~]+)")

# The last words of a server that the scheduler has refused for its memory.
TOO_SMALL = re.compile(r"is too small:")
# Those of a replacement for a worker that had closed its store before it failed.
TOO_LATE = re.compile(r"has closed its store, which is for good|the job is over\.")


class Clues:
    """Of one process. Times are `time.monotonic()` when the line was read."""

    def __init__(self, node: Node) -> None:
        self._node = node
        # A scheduler's: that the job has failed, and whom it named as the cause.
        self.failed_at: float | None = None
        self.accused: Node | None = None
        # A scheduler's or a worker's: the last time it said that it waited for the job to start.
        self.unstarted_at: float | None = None
        # A scheduler's: the last time that it did so for lack of a server.
        self.lacked_server_at: float | None = None
        # A scheduler's: the workers that have closed their stores, and have not died before.
        self.closed_workers: set[Node] = set()
        self._dead_workers: set[Node] = set()
        # A scheduler's: "URL on HOST".
        self.status_page: str | None = None
        # A server's: that the scheduler gave up on it.
        self.fenced = False
        self._closed = False

    def close(self) -> None:
        self._closed = True

    def scan(self, lines: bytes) -> None:
        if self._closed:
            return
        if self._node.role is Role.SERVER:
            self.fenced = self.fenced or f"{self._node} was fenced:".encode() in lines
        elif self._node.role is Role.WORKER:
            if _NO_SCHEDULER.search(lines):
                self.unstarted_at = time.monotonic()
        else:
            self._dead_workers |= _workers(_GONE_ON_WITHOUT, lines)
            self.closed_workers |= _workers(_CLOSED, lines) - self._dead_workers
            if _MISSING_SERVERS.search(lines):
                self.lacked_server_at = time.monotonic()
            if page := _STATUS_PAGE.search(lines):
                self.status_page = page[1].decode()
            if b"waiting to start:" in lines:
                self.unstarted_at = time.monotonic()
            for role, rank in _FAILURE.findall(lines):
                self.failed_at = self.failed_at or time.monotonic()
                if role and not self.accused:
                    self.accused = Node(Role(role.decode()), int(rank))


def _workers(pattern: re.Pattern[bytes], lines: bytes) -> set[Node]:
    return {Node(Role.WORKER, int(rank)) for rank in pattern.findall(lines)}
