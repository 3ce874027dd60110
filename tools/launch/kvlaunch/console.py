"""The launcher's own standard output and error, shared by all nodes."""

import os
import select
import signal
import threading

STDOUT = 1
STDERR = 2


class Console:
    """A write that fails raises SIGPIPE in this process, and that stream's output is dropped."""

    def __init__(self) -> None:
        self.errors: dict[int, OSError] = {}
        # One for both streams, which are often the same file.
        self._lock = threading.Lock()

    def write(self, stream: int, data: bytes) -> None:
        rest = memoryview(data)
        with self._lock:
            while rest and stream not in self.errors:
                try:
                    rest = rest[os.write(stream, rest) :]
                except BlockingIOError:
                    select.select([], [stream], [])
                except OSError as error:
                    self.errors[stream] = error
                    os.kill(os.getpid(), signal.SIGPIPE)

    def say(self, message: str) -> None:
        self.write(STDERR, os.fsencode(f"kvlaunch: {message}\n"))
