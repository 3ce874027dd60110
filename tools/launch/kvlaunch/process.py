"""One node's process."""

import errno
import os
import re
import signal
import subprocess
from dataclasses import dataclass
from functools import partial

from kvlaunch import process_tree
from kvlaunch.console import STDERR, STDOUT
from kvlaunch.errors import CANNOT_RUN, LaunchError
from kvlaunch.job import Node, Role
from kvlaunch.relay import Relay, Stream

_ACCUSATION = re.compile(rb"job failed at (worker|server) (\d{1,9}):")

_REMEDIES = {
    errno.ENOEXEC: "Start a script with a #! line, or put its interpreter in front.",
    errno.ENOENT: "Check that the interpreter on its #! line exists.",
    errno.EMFILE: "Raise `ulimit -n`, or run fewer nodes.",
    errno.EAGAIN: "Raise `ulimit -u`, or run fewer nodes.",
}


@dataclass(frozen=True)
class Task:
    node: Node
    command: list[str]
    environment: dict[str, str]


class Process:
    def __init__(self, task: Task, relay: Relay) -> None:
        """Starts the task."""
        self.node = task.node
        # Whom this process named as the cause of the job's failure.
        self.accused: Node | None = None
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

    def mark_exited(self, wait_status: int) -> None:
        self._popen.returncode = os.waitstatus_to_exitcode(wait_status)

    def close_output(self) -> None:
        for stream in self._streams:
            self._relay.close(stream)

    def last_lines(self) -> list[str]:
        return [os.fsdecode(line) for stream in self._streams for line in stream.tail]

    def _on_errors(self, text: bytes) -> None:
        self._relay.console.write(STDERR, text)
        if not self.accused and (match := _ACCUSATION.search(text)):
            self.accused = Node(Role(match[1].decode()), int(match[2]))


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
            env=task.environment,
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
