"""The launcher's own standard output and error, shared by all nodes."""

import os
import queue
import select
import signal
import threading
from pathlib import Path

from kvlaunch.errors import LaunchError

STDOUT = 1
STDERR = 2


def open_log(path: Path) -> int:
    try:
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    except OSError as error:
        raise LaunchError(
            f"cannot write to '{path}': {error.strerror}. Give --log-file another path."
        ) from error


class Console:
    """Writes in order, from a thread of its own, so that a slow reader blocks only `flush`.

    A write that fails raises SIGPIPE in this process, and that stream's output is dropped.
    """

    def __init__(self, log: int | None = None) -> None:
        """The file `log` gets a copy of both streams."""
        self._log = log
        self.errors: dict[int, OSError] = {}
        # Both streams share one queue, since they are often the same file.
        self._backlog: queue.Queue[tuple[int, bytes]] = queue.Queue()
        threading.Thread(target=self._write_backlog, daemon=True).start()

    def write(self, stream: int, data: bytes) -> None:
        self._backlog.put((stream, data))
        if self._log is not None:
            self._backlog.put((self._log, data))

    def say(self, message: str) -> None:
        self.write(STDERR, os.fsencode(f"kvlaunch: {message}\n"))

    def flush(self) -> None:
        self._backlog.join()

    def _write_backlog(self) -> None:
        while True:
            self._write_whole(*self._backlog.get())
            self._backlog.task_done()

    def _write_whole(self, stream: int, data: bytes) -> None:
        rest = memoryview(data)
        while rest and stream not in self.errors:
            try:
                rest = rest[os.write(stream, rest) :]
            except BlockingIOError:
                select.select([], [stream], [])
            except OSError as error:
                self.errors[stream] = error
                os.kill(os.getpid(), signal.SIGPIPE)
