"""Copies the nodes' output to the console, a line at a time."""

import fcntl
import os
import select
import threading
from collections import deque
from collections.abc import Callable
from typing import IO

from kvlaunch.console import Console

# A longer line is broken, so that output without line ends cannot fill the memory.
_MAX_LINE_BYTES = 1 << 20
_TAIL_LINES = 10
_TAIL_LINE_BYTES = 1000


class Stream:
    """One pipe of one process. `on_output` gets whole lines, each with the prefix."""

    def __init__(self, pipe: IO[bytes], prefix: str, on_output: Callable[[bytes], None]) -> None:
        os.set_blocking(pipe.fileno(), False)
        self.pipe = pipe
        self.tail: deque[bytes] = deque(maxlen=_TAIL_LINES)
        self._prefix = prefix.encode()
        self._on_output = on_output
        self._unfinished = b""

    def read(self) -> bool:
        """Takes all that the pipe holds now. Returns false at its end."""
        try:
            chunk = os.read(self.pipe.fileno(), fcntl.fcntl(self.pipe, fcntl.F_GETPIPE_SZ))
        except BlockingIOError:
            return True
        if not chunk:
            return False
        # This splits at "\r" too, so that progress bars show.
        lines = (self._unfinished + chunk).splitlines(keepends=True)
        self._unfinished = b"" if lines[-1].endswith(b"\n") else lines.pop()
        if len(self._unfinished) > _MAX_LINE_BYTES:
            lines.append(self._unfinished[:_MAX_LINE_BYTES] + b"\n")
            self._unfinished = self._unfinished[_MAX_LINE_BYTES:]
        if lines:
            self._emit(lines)
        return True

    def close(self) -> None:
        if self._unfinished:
            self._emit([self._unfinished + b"\n"])
        self.pipe.close()

    def _emit(self, lines: list[bytes]) -> None:
        self.tail.extend(line[:_TAIL_LINE_BYTES].rstrip() for line in lines[-_TAIL_LINES:])
        self._on_output(self._prefix + self._prefix.join(lines))


class Relay:
    """Reads every stream on one thread. A slow reader holds up the nodes, but never a caller."""

    def __init__(self, console: Console) -> None:
        self.console = console
        self._streams: dict[int, Stream] = {}
        self._poller = select.epoll()
        self._lock = threading.Lock()
        threading.Thread(target=self._copy, daemon=True).start()

    def add(self, stream: Stream) -> None:
        with self._lock:
            self._streams[stream.pipe.fileno()] = stream
            self._poller.register(stream.pipe, select.EPOLLIN)

    def catch_up(self, stream: Stream) -> None:
        with self._lock:
            if not stream.pipe.closed:
                stream.read()

    def close(self, stream: Stream) -> None:
        """Does not wait for end of file: a process outside the job can hold the pipe open."""
        with self._lock:
            if not stream.pipe.closed:
                stream.read()
                self._remove(stream)

    def _copy(self) -> None:
        while True:
            for descriptor, _ in self._poller.poll():
                with self._lock:
                    if (stream := self._streams.get(descriptor)) and not stream.read():
                        self._remove(stream)
            self.console.flush()

    def _remove(self, stream: Stream) -> None:
        self._poller.unregister(stream.pipe)
        del self._streams[stream.pipe.fileno()]
        stream.close()
