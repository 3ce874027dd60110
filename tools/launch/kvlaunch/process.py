"""One node's process."""

import errno
import os
import signal
import subprocess
import time
from collections.abc import Collection
from functools import partial

from kvlaunch import process_tree
from kvlaunch.clues import Clues
from kvlaunch.console import STDERR, STDOUT
from kvlaunch.errors import CANNOT_RUN, LaunchError
from kvlaunch.relay import Relay, Stream
from kvlaunch.task import Task

# Inherited, so it tells whose a daemon is after that has left both its parent and its group.
_NODE_VARIABLE = "KVLAUNCH_NODE"

_REMEDIES = {
    errno.ENOEXEC: "Start a script with a #! line, or put its interpreter in front.",
    errno.ENOENT: "Check that the interpreter on its #! line exists.",
    errno.EMFILE: "Raise `ulimit -n`, or run fewer nodes.",
    errno.EAGAIN: "Raise `ulimit -u`, or run fewer nodes.",
}


class Process:
    def __init__(self, task: Task, relay: Relay) -> None:
        """Starts the task."""
        self.node = task.node
        self.task = task
        self.clues = Clues(task.node)
        self.started_at = time.monotonic()
        self.exited_at: float | None = None
        # Whether it was still running when the launcher stopped the job.
        self.stopped = False
        self._popen = _spawn(task)
        assert self._popen.stdout and self._popen.stderr
        self._relay = relay
        prefix = f"[{self.node}] "
        self._streams = [
            Stream(self._popen.stdout, prefix, partial(relay.console.write, STDOUT)),
            Stream(self._popen.stderr, prefix, self._on_errors),
        ]
        for stream in self._streams:
            relay.add(stream)

    @property
    def pid(self) -> int:
        return self._popen.pid

    @property
    def code(self) -> int | None:
        """None while it runs, and -N if signal N killed it."""
        return self._popen.returncode

    @property
    def fatal_signal(self) -> int | None:
        return -self.code if self.code and self.code < 0 else None

    def fate(self) -> str:
        if number := self.fatal_signal:
            return f"was killed by signal {number} ({signal.strsignal(number)})"
        return f"{'was fenced and ' if self.clues.fenced else ''}exited with status {self.code}"

    def mark_exited(self, wait_status: int) -> None:
        self._popen.returncode = os.waitstatus_to_exitcode(wait_status)
        self.exited_at = time.monotonic()

    def kill_leftovers(self, other_nodes: Collection[int]) -> None:
        """Ends what it started, which could hold its ports against a replacement."""
        process_tree.kill_family(self.pid, f"{_NODE_VARIABLE}={self.node}", other_nodes)

    def catch_up(self) -> None:
        """Brings `clues` up to date."""
        for stream in self._streams:
            self._relay.catch_up(stream)

    def close_output(self) -> None:
        for stream in self._streams:
            self._relay.close(stream)

    def last_lines(self) -> list[str]:
        return [os.fsdecode(line) for stream in self._streams for line in stream.tail]

    def _on_errors(self, text: bytes) -> None:
        self._relay.console.write(STDERR, text)
        self.clues.scan(text)


def _spawn(task: Task) -> subprocess.Popen[bytes]:
    supervisor = os.getpid()

    def prepare() -> None:
        # A script's `kill 0` then reaches neither the launcher nor the other nodes. Not a session:
        # Linux schedules each as a group, and a node that yields would not yield to another.
        os.setpgid(0, 0)
        # The last resort, for when both halves of the launcher are killed at once.
        process_tree.signal_when_orphaned(signal.SIGKILL, supervisor)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])

    try:
        return subprocess.Popen(
            task.command,
            env=task.environment | {_NODE_VARIABLE: str(task.node)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            preexec_fn=prepare,
        )
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, "Check that it runs without kvlaunch.")
        raise LaunchError(
            f"cannot start '{task.command[0]}' as {task.node}: {error.strerror}. {remedy}",
            CANNOT_RUN,
        ) from error
