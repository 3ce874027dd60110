"""One node's process."""

import errno
import os
import re
import signal
import subprocess
from dataclasses import dataclass

from kvlaunch import process_tree
from kvlaunch.console import STDERR, STDOUT, Console
from kvlaunch.errors import CANNOT_RUN, LaunchError
from kvlaunch.job import Node, Role
from kvlaunch.relay import Relay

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
    def __init__(self, task: Task, console: Console, job_over: int) -> None:
        """Starts the task. For `job_over`, see Relay."""
        self.node = task.node
        # Whom this process named as the cause of the job's failure.
        self.accused: Node | None = None
        # Whether it was still running when the launcher stopped the job.
        self.stopped = False
        self._popen = _spawn(task)
        assert self._popen.stdout and self._popen.stderr
        self._relays = [
            Relay(pipe.fileno(), job_over, console, stream, f"[{self.node}] ", on_output)
            for pipe, stream, on_output in (
                (self._popen.stdout, STDOUT, lambda _: None),
                (self._popen.stderr, STDERR, self._note_accusation),
            )
        ]

    @property
    def pid(self) -> int:
        return self._popen.pid

    @property
    def code(self) -> int | None:
        """None while it runs, and -N if signal N killed it."""
        return self._popen.returncode

    def mark_exited(self, wait_status: int) -> None:
        self._popen.returncode = os.waitstatus_to_exitcode(wait_status)

    def drain(self) -> None:
        for relay in self._relays:
            relay.join()

    def last_lines(self) -> list[str]:
        return [os.fsdecode(line) for relay in self._relays for line in relay.tail]

    def _note_accusation(self, text: bytes) -> None:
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
