"""Runs a job's processes to their end, and leaves none behind."""

import os
import signal
import threading
import time
from collections.abc import Callable

from kvlaunch import culprit, process_tree
from kvlaunch.console import Console
from kvlaunch.errors import LaunchError
from kvlaunch.guard import run_guarded
from kvlaunch.job import Role
from kvlaunch.process import Process, Task
from kvlaunch.relay import Relay

# How long processes get to exit by themselves, and then again after SIGTERM.
_GRACE_SECONDS = 2.0


def supervise(tasks: list[Task]) -> int:
    """Returns the job's exit status."""
    return run_guarded(lambda signals: _Supervisor(signals).run(tasks))


class _Supervisor:
    def __init__(self, signals: set[signal.Signals]) -> None:
        self._signals = signals
        self._console = Console()
        self._relay = Relay(self._console)
        self._running: dict[int, Process] = {}
        self._exited: list[Process] = []
        self._has_children = False
        self._interruption: int | None = None
        self._start_error: LaunchError | None = None
        self._survivors: list[int] = []
        self._status: int | None = None

    def run(self, tasks: list[Task]) -> int:
        self._start(tasks)
        if not self._start_error:
            self._wait(lambda: self._interrupted() or self._failed() or self._workers_done())
            self._wait(lambda: self._interrupted() or not self._has_children, _GRACE_SECONDS)
        self._stop()

        # Writing blocks for as long as our reader likes, and signals must still be heard.
        threading.Thread(target=self._conclude, daemon=True).start()
        self._wait(lambda: self._interrupted() or self._status is not None)
        self._wait(lambda: self._status is not None, _GRACE_SECONDS)
        return self._status if self._status is not None else 128 + (self._interruption or 0)

    def _start(self, tasks: list[Task]) -> None:
        try:
            for task in tasks:
                process = Process(task, self._relay)
                self._running[process.pid] = process
                self._take_signal(0)
                if self._interrupted():
                    return
        except LaunchError as error:
            self._start_error = error

    def _stop(self) -> None:
        self._reap()
        for process in self._running.values():
            process.stopped = True
        if self._has_children:
            living = process_tree.descendants()
            process_tree.send(living, signal.SIGTERM)
            # A frozen process acts on SIGTERM only once it runs again.
            process_tree.send(living, signal.SIGCONT)
            self._wait(lambda: not self._has_children, _GRACE_SECONDS)
        if self._has_children:
            self._survivors = process_tree.kill_descendants()
            self._reap()
        for process in [*self._exited, *self._running.values()]:
            process.close_output()

    def _conclude(self) -> None:
        status = 1
        try:
            # Before the report, which tells of output that could not be written.
            self._console.flush()
            status = self._report()
            self._console.flush()
        finally:
            self._status = status
            os.kill(os.getpid(), signal.SIGCHLD)  # Wakes _wait.

    def _report(self) -> int:
        say = self._console.say
        for pid in self._survivors:
            say(f"process {pid} outlived SIGKILL. It is another user's, or stuck in the kernel.")
        if self._start_error:
            say(str(self._start_error))
            return self._start_error.status
        if self._failed():
            process = culprit.find_culprit(self._exited)
            say(culprit.describe(process))
            if self._interruption in (None, signal.SIGPIPE):
                return culprit.exit_status(process)
        for error in list(self._console.errors.values()):
            if not isinstance(error, BrokenPipeError):
                say(f"cannot write the job's output: {error.strerror}. Send it somewhere else.")
                return 1
        if self._interruption:
            return 128 + self._interruption
        return 128 + signal.SIGPIPE if self._console.errors else 0

    def _interrupted(self) -> bool:
        return self._interruption is not None

    def _failed(self) -> bool:
        return any(process.code != 0 and not process.stopped for process in self._exited)

    def _workers_done(self) -> bool:
        return all(process.node.role is not Role.WORKER for process in self._running.values())

    def _wait(self, done: Callable[[], bool], seconds: float = float("inf")) -> None:
        deadline = time.monotonic() + seconds
        self._reap()
        while not done() and (left := deadline - time.monotonic()) > 0:
            self._take_signal(min(left, 3600))

    def _take_signal(self, seconds: float) -> None:
        received = signal.sigtimedwait(self._signals, seconds)
        if received and received.si_signo in self._signals - {signal.SIGCHLD}:
            self._interruption = self._interruption or received.si_signo
        self._reap()

    def _reap(self) -> None:
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                pid, wait_status = child
                # The rest are orphans that we adopted.
                if process := self._running.pop(pid, None):
                    process.mark_exited(wait_status)
                    self._exited.append(process)
            self._has_children = True
        except ChildProcessError:
            self._has_children = False
