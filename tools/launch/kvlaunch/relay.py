"""Copies one stream of one node to the console, a line at a time."""

import fcntl
import os
import select
import threading
from collections import deque
from collections.abc import Callable, Iterator

from kvlaunch.console import Console

# A longer line is broken, so that output without line ends cannot fill the memory.
_MAX_LINE_BYTES = 1 << 20
_TAIL_LINES = 10
_TAIL_LINE_BYTES = 1000


class Relay:
    """Has a thread of its own: a slow reader holds up the node, but never the supervisor."""

    def __init__(
        self,
        pipe: int,
        job_over: int,
        console: Console,
        stream: int,
        prefix: str,
        on_output: Callable[[bytes], None],
    ) -> None:
        """`job_over` becomes readable once nothing of the job can write to `pipe` any more."""
        self.tail: deque[bytes] = deque(maxlen=_TAIL_LINES)
        self._pipe = pipe
        self._job_over = job_over
        self._console = console
        self._stream = stream
        self._prefix = prefix.encode()
        self._on_output = on_output
        self._thread = threading.Thread(target=self._copy, daemon=True)
        self._thread.start()

    def join(self) -> None:
        self._thread.join()

    def _copy(self) -> None:
        unfinished = b""
        for chunk in self._chunks():
            # This splits at "\r" too, so that progress bars show.
            lines = (unfinished + chunk).splitlines(keepends=True)
            unfinished = b"" if lines[-1].endswith(b"\n") else lines.pop()
            if len(unfinished) > _MAX_LINE_BYTES:
                lines.append(unfinished[:_MAX_LINE_BYTES] + b"\n")
                unfinished = unfinished[_MAX_LINE_BYTES:]
            if lines:
                self._emit(lines)
        if unfinished:
            self._emit([unfinished + b"\n"])

    def _chunks(self) -> Iterator[bytes]:
        # End of file may never come: a process outside the job can hold the pipe open.
        poller = select.poll()
        poller.register(self._pipe, select.POLLIN)
        poller.register(self._job_over, select.POLLIN)
        while self._pipe in (ready := dict(poller.poll())):
            chunk = os.read(self._pipe, fcntl.fcntl(self._pipe, fcntl.F_GETPIPE_SZ))
            if chunk:
                yield chunk
            if not chunk or self._job_over in ready:
                return

    def _emit(self, lines: list[bytes]) -> None:
        self.tail.extend(line[:_TAIL_LINE_BYTES].rstrip() for line in lines[-_TAIL_LINES:])
        text = self._prefix + self._prefix.join(lines)
        self._on_output(text)
        self._console.write(self._stream, text)
